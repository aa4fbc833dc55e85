#include "match/program_builder.hpp"

#include <algorithm>

#include "graph/strides.hpp"
#include "match/attributes.hpp"
#include "problem/simplify.hpp"

namespace blockscale {
namespace {

using graph::TensorPtr;

// Whether each element is read only for the result in its own place, and before that is written.
template <class SomeProblem>
bool reads_in_step(SomeProblem& problem, const View* view) {
  if constexpr (std::is_same_v<SomeProblem, MatmulProblem>)
    return std::ranges::count(problem.result_views(), view) > 0;
  return std::is_same_v<SomeProblem, PointwiseProblem>;
}

}  // namespace

int ProgramBuilder::slot_of(const TensorPtr& tensor) {
  const auto [found, is_new] = slots_.emplace(tensor, static_cast<int>(program_.slots.size()));
  if (!is_new) return found->second;
  Slot slot{tensor->get_uid(), tensor->get_name(), edges_.storage_type(tensor), tensor->get_dim(),
            tensor->get_stride()};
  slot.is_output = edges_.producer(tensor) != nullptr;
  slot.is_in_workspace = tensor->get_is_virtual();
  slot.first_use = slot.last_use = program_.problems.size();
  const int64_t alignment = tensor->get_alignment();
  slot.alignment = static_cast<int>(std::min(alignment & -alignment, RegionPlanner::kAlignment));
  if (slot.is_in_workspace) {
    slot.strides = graph::strides_in_order(slot.dims, graph::stride_order(slot.strides));
    slot.alignment = RegionPlanner::kAlignment;
  }
  program_.slots.push_back(std::move(slot));
  return found->second;
}

View ProgramBuilder::view_of(const TensorPtr& tensor, int rank) {
  View view;
  if (!tensor) return view;
  if (tensor->get_value()) {
    view.type = DataType::FLOAT;
    view.constant = constant_of(*tensor);
    return view;
  }
  view.slot = slot_of(tensor);
  const Slot& slot = program_.slots[view.slot];
  view.type = slot.type;
  view.alignment = slot.alignment;
  const size_t skipped = rank - slot.dims.size();
  for (size_t axis = 0; axis < slot.dims.size(); ++axis) {
    view.stride[skipped + axis] = slot.dims[axis] == 1 ? 0 : slot.strides[axis];
  }
  return view;
}

size_t ProgramBuilder::add(const Problem& problem) {
  const size_t place = program_.problems.size();
  const auto note_uses = [&](auto& each) {
    for (const View* view : each.views()) {
      if (view->slot < 0) continue;
      Slot& slot = program_.slots[view->slot];
      slot.last_use = place;
      slot.has_only_pointwise_uses &= reads_in_step(each, view);
    }
  };
  std::visit(note_uses, program_.problems.emplace_back(problem));
  return place;
}

void ProgramBuilder::add_pointwise(PointwiseProblem problem) {
  simplify_elementwise(problem.shape, problem.views(), fastest_axis(problem.shape, problem.out),
                       problem.out);
  add(problem);
}

}  // namespace blockscale
