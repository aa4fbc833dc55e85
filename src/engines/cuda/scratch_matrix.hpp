#pragma once

#include "base/sizes.hpp"
#include "engines/cuda/kernels/tiles.hpp"

namespace blockscale::cuda {

// Lays `shape` out densely in scratch memory, each line padded to whole chunks, and their
// count to a multiple of `line_multiple`.
struct ScratchMatrix {
  View view;
  int64_t elements = 1;
  int64_t offset = 0;

  ScratchMatrix() = default;
  ScratchMatrix(const Shape& shape, DataType type, bool is_row_major, int copies,
                RegionPlanner& scratch, int line_multiple = kChunk) {
    view.type = type;
    view.alignment = RegionPlanner::kAlignment;
    for (int at = shape.rank - 1; at >= 0; --at) {
      const bool is_batch = at < shape.rank - 2;
      const int axis = is_batch || is_row_major ? at : 2 * shape.rank - 3 - at;
      view.stride[axis] = is_batch && shape.dims[axis] == 1 ? 0 : elements;
      // Long lines start with a line of the cache.
      const bool is_long_line = at == shape.rank - 1 && shape.dims[axis] > int64_t{8} * kTile;
      const int multiple = at == shape.rank - 1 ? kChunk : line_multiple;
      elements *= round_up(shape.dims[axis], is_batch ? 1 : (is_long_line ? kTile : multiple));
    }
    offset = scratch.reserve(saturating_multiply(elements, copies * bit_width(type) / 8));
  }

  View bound(uint8_t* scratch) const {
    View result = view;
    result.base = scratch + offset;
    return result;
  }
};

}  // namespace blockscale::cuda
