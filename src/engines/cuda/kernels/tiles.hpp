// How the general kernels cut up a problem.
#pragma once

#include <algorithm>

#include "problem/problem.hpp"

namespace blockscale::cuda {

// A thread handles this many consecutive columns at a time, which fill whole bytes in every type.
constexpr int kChunk = 8;
// Matmuls work in square tiles of this many rows.
constexpr int kTile = 64;

// Of c. With groups, as many as there can be.
inline int64_t most_tiles(const MatmulProblem& problem) {
  const int64_t down = ceil_div(problem.m(), kTile);
  const int64_t batches = problem.shape.batches();
  return ceil_div(problem.n(), kTile) *
         (problem.is_grouped() ? down + std::min(problem.m(), batches) : down * batches);
}

// The kernels on sheets count rows, K and thread blocks in 32 bits.
inline bool has_countable_tiles(const MatmulProblem& problem) {
  const auto operand_tiles = [&](const Operand& operand, int64_t rows) {
    return operand_shape(problem, operand, rows).batches() * ceil_div(rows, kTile) *
           ceil_div(problem.k, kTile);
  };
  // A tile's results take two blocks to finish.
  return std::max({problem.m(), problem.n(), problem.k, 2 * most_tiles(problem),
                   operand_tiles(problem.a, problem.m()), operand_tiles(problem.b, problem.n())}) <
         int64_t{1} << 30;
}

}  // namespace blockscale::cuda
