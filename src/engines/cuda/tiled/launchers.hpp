// The host's way into the two tile kernels.
#pragma once

#include <cuda.h>

#include "engines/cuda/kernels/launchers.hpp"
#include "engines/cuda/schedule.hpp"
#include "engines/cuda/tiled/split.hpp"

namespace blockscale::cuda::tiled {

// A view of results, in few lines of the constant cache.
struct Results {
  uint8_t* base;
  int64_t batch_step;
  int64_t pitch;
  int64_t step;
  DataType type;

  static Results of(const View& view, const Shape& shape) {
    return {view.base, view.stride[0], view.stride[shape.rank - 2], view.stride[shape.rank - 1],
            view.type};
  }
};

// Neighbouring thread blocks take the parts of one tile.
struct Output {
  uint32_t blocks;
  uint32_t parts;
  int part_depth;
  int64_t part_stride;  // From one part's sums in c to the next's; 0 in a cluster.
  int columns;
  int bits;  // Of c's codes, as in launch().
  bool is_cluster;
  bool is_aligned;
  bool is_quantized;
  bool has_batch_step;  // Else the problem's c gives each batch's origin.
  ScaleRule rule;
  Results results;  // c, or the codes of a quantized result.
  Results scales;
};

// In both, what every thread reads comes first, in few lines of the constant cache.
struct DirectProduct {
  Sheets sheets;
  uint32_t down;  // Tiles of a batch.
  uint32_t across;
  bool is_grouped;
  Output output;
  MatmulProblem problem;
};

// An operand's map has a matrix for each batch of each term.
struct Source {
  int batches;
  int last_box_lines;
  uint32_t terms;     // Four bits for each product say which.
  const float* late;  // Null without row factors.
  int64_t late_batch_step;
  int64_t late_row_step;
};

struct WidenedProduct {
  // For each operand: whole boxes, and the last. The copy engine is slow to fill in missing rows.
  std::array<std::array<CUtensorMap, 2>, 2> maps;
  Sheets sheets;
  std::array<Source, 2> sources;
  UnfitRows unfit;
  Schedule schedule;  // For the order of tiles alone.
  int resident_blocks;
  int tile_columns;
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
