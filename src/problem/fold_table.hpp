// What the fold learns about the rows of an operand, and where that lies in one buffer. Prepared
// weights keep such a table; docs/fold.md explains the terms.
#pragma once

#include <array>
#include <cstdint>

#include "base/sizes.hpp"

namespace blockscale {

constexpr int kFoldBlock = 32;  // Elements that share a scale, and the depth of one FP8 product.
constexpr int kFoldLevels = 8;  // Magnitudes at which the proof counts elements.

// The worst case over all rows of the weights. Each entry is a maximum that starts at zero.
struct WeightSummary {
  std::array<uint32_t, kFoldLevels> below_level;
  uint32_t lossy;
  uint32_t loudness;  // Binades by which a block's scale passes its row's.
};

// Byte offsets. Rows are numbered through all batches, and vary fastest.
struct FoldTableLayout {
  // Kernels read shifts in tiles that may run this far past the last row.
  static constexpr int64_t kOverrunRows = 256;

  int64_t row_pitch = 0;
  int64_t summary = 0;        // WeightSummary.
  int64_t loud_anywhere = 0;  // A bit a block: some row keeps it.
  int64_t row_info = 0;       // 16 bits a row.
  int64_t kept = 0;           // [32 blocks][row]: a bit a block.
  int64_t shifts = 0;         // [4 blocks][row]: a byte a block.
  int64_t bytes = 0;

  FoldTableLayout() = default;
  FoldTableLayout(int64_t rows, int64_t k) : row_pitch(round_up(rows, 4)) {
    const int64_t blocks = k / kFoldBlock;
    RegionPlanner table;
    summary = table.reserve(sizeof(WeightSummary));
    loud_anywhere = table.reserve(4 * ceil_div(blocks, 32));
    row_info = table.reserve(2 * row_pitch);
    kept = table.reserve(4 * ceil_div(blocks, 32) * row_pitch);
    shifts = table.reserve(4 * (ceil_div(blocks, 4) * row_pitch + kOverrunRows));
    bytes = table.size();
  }
};

}  // namespace blockscale
