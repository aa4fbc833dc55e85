// The 128x4 tiles in which cuBLAS, cuDNN and torchao keep scales.
#pragma once

#include "format/type_table.hpp"

namespace blockscale {

constexpr int64_t kSwizzleRows = 128;
constexpr int64_t kSwizzleColumns = 4;

// In a matrix that is `tiles` tiles wide.
BLOCKSCALE_INLINE constexpr int64_t swizzled_offset(int64_t row, int64_t column, int64_t tiles) {
  const int64_t tile = row / kSwizzleRows * tiles + column / kSwizzleColumns;
  const int64_t place = row % 32 * 4 + row % kSwizzleRows / 32;
  return (tile * kSwizzleRows + place) * kSwizzleColumns + column % kSwizzleColumns;
}

}  // namespace blockscale
