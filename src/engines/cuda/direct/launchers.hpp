// The host's way into the direct route's kernel.
#pragma once

#include "engines/cuda/kernels/launchers.hpp"
#include "engines/cuda/kernels/sheet.hpp"

namespace blockscale::cuda::direct {

// What every thread reads comes first, in few lines of the constant cache.
struct Product {
  std::array<Sheet, 2> sheets;
  uint32_t down;  // Tiles of a batch.
  uint32_t across;
  uint32_t parts;
  int part_depth;
  int64_t part_stride;  // From one part's sums in c to the next's.
  int64_t c_pitch;
  int64_t c_step;
  int bits;  // Of c's codes, as in launch().
  bool is_grouped;
  bool has_aligned_results;
  bool quantizes_output;
  MatmulProblem problem;
};

void prepare_product();
void launch(const Product& product, int64_t tiles, const Queue& queue);

}  // namespace blockscale::cuda::direct
