// Which rows belong to which group of a grouped matmul.
#pragma once

#include <algorithm>
#include <vector>

#include "problem/problem.hpp"

namespace blockscale {

BLOCKSCALE_INLINE int32_t stored_group_end(const MatmulProblem& problem, int64_t group) {
  const View& ends = problem.group_ends;
  return static_cast<int32_t>(load_code(ends.base, group * ends.stride[0], 32));
}

// A GPU cannot refuse an end that falls or passes the last row, and takes the nearest that does
// not.
BLOCKSCALE_INLINE int64_t clamped_group_end(int64_t stored, int64_t previous_end, int64_t rows) {
  return std::clamp(stored, previous_end, rows);
}

// For a problem in host memory: 0, then each group's end. Throws if they are out of order.
std::vector<int64_t> checked_group_bounds(const MatmulProblem& problem);

}  // namespace blockscale
