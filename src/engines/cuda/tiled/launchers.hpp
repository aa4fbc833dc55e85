// The host's way into the two tile kernels.
#pragma once

#include <cuda.h>

#include "engines/cuda/kernels/launchers.hpp"
#include "engines/cuda/schedule.hpp"
#include "engines/cuda/tiled/split.hpp"

namespace blockscale::cuda::tiled {

// Neighbouring thread blocks take the parts of one tile.
struct Output {
  uint32_t blocks;
  uint32_t parts;
  int part_depth;
  int64_t part_stride;  // From one part's sums in c to the next's; 0 in a cluster.
  int64_t pitch;
  int64_t step;
  int columns;
  int bits;  // Of c's codes, as in launch().
  bool is_cluster;
  bool is_aligned;
  bool is_quantized;
};

// In both, what every thread reads comes first, in few lines of the constant cache.
struct DirectProduct {
  std::array<Sheet, 2> sheets;
  uint32_t down;  // Tiles of a batch.
  uint32_t across;
  bool is_grouped;
  Output output;
  MatmulProblem problem;
};

// An operand's map has a matrix for each batch of each term.
struct Source {
  int batches;
  uint32_t terms;  // Four bits for each product say which.
  // The flags of UnfitRows, or null if the operand stays where it lies.
  const uint8_t* unfit;
  int pieces;
  int piece_depth;
};

struct WidenedProduct {
  std::array<CUtensorMap, 2> maps;
  std::array<Sheet, 2> sheets;
  std::array<Source, 2> sources;
  Schedule schedule;  // For the order of tiles alone.
  int slice_depth;
  int products;
  Output output;
  MatmulProblem problem;
};

void prepare_direct_product();
void prepare_widened_product();
void launch(const DirectProduct& product, const Queue& queue);
void launch(const WidenedProduct& product, const Queue& queue);

}  // namespace blockscale::cuda::tiled
