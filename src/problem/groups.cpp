#include "problem/groups.hpp"

#include "base/failure.hpp"

namespace blockscale {

std::vector<int64_t> checked_group_bounds(const MatmulProblem& problem) {
  std::vector<int64_t> bounds{0};
  for (int64_t group = 0; group < problem.shape.batches(); ++group) {
    const int64_t end = stored_group_end(problem, group);
    if (end != clamped_group_end(end, bounds.back(), problem.m())) {
      fail_invalid("offsets[", group, "] is ", end, "; expected an end row from ", bounds.back(),
                   " to ", problem.m());
    }
    bounds.push_back(end);
  }
  return bounds;
}

}  // namespace blockscale
