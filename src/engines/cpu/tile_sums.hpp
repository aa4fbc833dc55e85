// The FP32 sums of one tile of a matmul.
#pragma once

#include "engines/cpu/route.hpp"

namespace blockscale::cpu {

struct Tile {
  int64_t batch;
  int64_t first_row;
  int rows;
  int64_t first_column;
  int columns;
  int64_t first_k;
  int64_t depth;
};

// With the problem's global scales and bias. They lie in one of the thread's two buffers, until its
// next call for that one.
Sums sum_tile(const MatmulProblem& problem, const Kernels& kernels, const Route& route,
              const Tile& tile, int buffer);

}  // namespace blockscale::cpu
