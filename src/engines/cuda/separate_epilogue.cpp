#include "engines/cuda/separate_epilogue.hpp"

#include <algorithm>
#include <vector>

#include "engines/cuda/kernels/launchers.hpp"

namespace blockscale::cuda {

Answer plan_with_separate_epilogue(const MatmulProblem& problem,
                                   const std::function<Answer(const MatmulProblem&)>& plan_sums) {
  MatmulProblem bare = problem;
  int slots = 0;
  for (const View* view : bare.views()) slots = std::max(slots, view->slot + 1);
  View sums{.slot = slots, .type = DataType::FLOAT, .alignment = RegionPlanner::kAlignment};
  int64_t elements = 1;
  for (int axis = problem.shape.rank - 1; axis >= (problem.is_grouped() ? 1 : 0); --axis) {
    sums.stride[axis] = elements;
    elements *= problem.shape.dims[axis];
  }
  bare.c = sums;
  bare.epilogue = {};
  bare.c_target = {};

  Answer answer = plan_sums(bare);
  Step* step = std::get_if<Step>(&answer);
  if (step == nullptr) return answer;
  RegionPlanner scratch;
  scratch.reserve(step->scratch_bytes);
  const int64_t offset = scratch.reserve(saturating_multiply(elements, 4));
  step->route += ", then the epilogue";
  step->scratch_bytes = scratch.size();
  step->run = [problem, sums, offset, run_sums = step->run](const Call& call) {
    std::vector<void*> buffers(call.buffers, call.buffers + sums.slot);
    View bound = sums;
    bound.base = call.scratch + offset;
    buffers.push_back(bound.base);
    run_sums({buffers.data(), call.scratch, call.stream, call.tallies});
    launch_epilogue(bind_buffers(problem, call.buffers), bound,
                    static_cast<cudaStream_t>(call.stream));
  };
  return answer;
}

}  // namespace blockscale::cuda
