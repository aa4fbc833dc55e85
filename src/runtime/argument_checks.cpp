#include "runtime/argument_checks.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/failure.hpp"

namespace blockscale {
namespace {

struct Extent {
  intptr_t begin;
  intptr_t end;

  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
};

struct Binding {
  const Slot* slot;
  intptr_t address;
  Extent extent;
};

// The bits that a tensor covers when addresses are taken modulo `pitch` bits.
int64_t width_within(const Slot& slot, int64_t pitch) {
  const int bits = bit_width(slot.type);
  int64_t width = bits;
  for (size_t axis = 0; axis < slot.dims.size(); ++axis) {
    const int64_t step = std::abs(slot.strides[axis]) * bits;
    if (step % pitch != 0) width += step * (slot.dims[axis] - 1);
  }
  return width;
}

// Whether two tensors take different parts of every row of one array, as its halves do.
bool interleave(const Binding& a, const Binding& b) {
  return std::ranges::any_of(a.slot->strides, [&](int64_t stride) {
    const int64_t pitch = std::abs(stride) * bit_width(a.slot->type);
    if (pitch == 0) return false;
    const int64_t gap = ((b.extent.begin - a.extent.begin) * 8 % pitch + pitch) % pitch;
    return width_within(*a.slot, pitch) <= gap && gap + width_within(*b.slot, pitch) <= pitch;
  });
}

// A pointwise node may overwrite an input that has its layout and that nothing reads later.
bool updates_in_place(const Binding& output, const Binding& input) {
  const Slot& out = *output.slot;
  const Slot& in = *input.slot;
  if (out.dims != in.dims) return false;
  for (size_t axis = 0; axis < in.dims.size(); ++axis) {
    if (in.dims[axis] > 1 && out.strides[axis] != in.strides[axis]) return false;
  }
  return !in.is_output && output.address == input.address && out.type == in.type &&
         in.has_only_pointwise_uses && in.last_use <= out.first_use;
}

void check_alignment(const Binding& binding) {
  const Slot& slot = *binding.slot;
  const int element_bytes = std::max(1, bit_width(slot.type) / 8);
  const int alignment = std::max(slot.alignment, element_bytes);
  if (binding.address % alignment == 0) return;
  fail(ErrorCode::INVALID_VALUE, describe(slot), " is at an address ", binding.address % alignment,
       " bytes past a multiple of ", alignment,
       binding.address % element_bytes == 0 ? ", its alignment; lower that with set_alignment"
                                            : "; a GPU needs each element aligned to its size");
}

}  // namespace

std::string describe(const Slot& slot) {
  return concat("tensor '", slot.name, "' (uid ", slot.uid, ")");
}

void check_arguments(const Plan::State& plan, std::span<void* const> pointers, void* workspace) {
  const size_t count = plan.arguments.size();
  if (pointers.size() != count)
    fail_invalid("the plan takes ", count, " buffers but got ", pointers.size());
  if (workspace == nullptr && plan.workspace_bytes > 0) {
    fail_invalid("the workspace is null; the plan needs ", plan.workspace_bytes, " bytes");
  }
  const auto binding_at = [&](size_t at) {
    const auto address = reinterpret_cast<intptr_t>(pointers[at]);
    return Binding{&plan.program.slots[plan.argument_slots[at]],
                   address,
                   {address + plan.arguments[at].begin, address + plan.arguments[at].end}};
  };
  const auto workspace_begin = reinterpret_cast<intptr_t>(workspace);
  for (size_t at = 0; at < count; ++at) {
    const Binding binding = binding_at(at);
    if (binding.address == 0) fail_invalid(describe(*binding.slot), " has a null buffer");
    if (plan.device.kind != DeviceKind::CPU) check_alignment(binding);
    if (plan.workspace_bytes > 0 &&
        binding.extent.overlaps({workspace_begin, workspace_begin + plan.workspace_bytes})) {
      fail_invalid(describe(*binding.slot), " overlaps the workspace of ", plan.workspace_bytes,
                   " bytes");
    }
    for (size_t other_at = 0; binding.slot->is_output && other_at < count; ++other_at) {
      const Binding other = binding_at(other_at);
      if (other_at == at || !binding.extent.overlaps(other.extent)) continue;
      if (updates_in_place(binding, other) || interleave(binding, other)) continue;
      fail_invalid(describe(*binding.slot), " is an output, and its memory overlaps that of ",
                   describe(*other.slot));
    }
  }
}

}  // namespace blockscale
