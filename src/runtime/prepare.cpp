#include "blockscale/prepare.hpp"

#include "base/failure.hpp"
#include "engines/cuda/cuda_engine.hpp"
#include "problem/fold_table.hpp"
#include "runtime/device_scope.hpp"

namespace blockscale {

namespace {

bool uses_table(const Device& device, const WeightShape& shape) {
  const auto [element, rows, k] = shape;
  return device.kind == DeviceKind::CUDA && rows > 0 && k > 0 && k % kFoldBlock == 0 &&
         cuda::uses_fold_table(device.index, element, rows, k);
}

}  // namespace

int64_t fold_table_size(const Handle& handle, const WeightShape& shape) {
  bool is_used = false;
  const Error error = guarded([&] { is_used = uses_table(handle.get_device(), shape); });
  return is_used && error.is_good() ? FoldTableLayout(shape.rows, shape.k).bytes : 0;
}

Error fold_weights(const Handle& handle, const WeightShape& shape, void* data, void* scales,
                   void* table) {
  return guarded([&] {
    require_usable(handle.get_device());
    if (!uses_table(handle.get_device(), shape)) {
      fail_invalid(to_string(handle.get_device()), " uses no fold table for ", shape.rows, " x ",
                   shape.k, " weights of type ", shape.element);
    }
    const DeviceScope scope(handle.get_device());
    const auto check = [&](const char* name, const void* pointer, uintptr_t alignment) {
      if (pointer == nullptr || !cuda::runtime().can_reach(pointer) ||
          reinterpret_cast<uintptr_t>(pointer) % alignment != 0) {
        fail_invalid(name, " is at ", pointer, "; expected memory of ",
                     to_string(handle.get_device()), ", aligned to ", alignment, " bytes");
      }
    };
    check("data", data, 16);
    check("scales", scales, 1);
    check("table", table, 16);
    cuda::fold_weights(shape.element, shape.rows, shape.k, data, scales, table,
                       handle.get_stream());
  });
}

}  // namespace blockscale
