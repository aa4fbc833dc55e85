// Doing the weights' share of a matmul once. See docs/fold.md.
#pragma once

#include <cstdint>

#include "blockscale/error.hpp"
#include "blockscale/handle.hpp"
#include "blockscale/types.hpp"

namespace blockscale {

// Dense, row-major weights with an E8M0 scale for each 32 elements of a row. A stack of matrices
// counts as all of its rows.
struct WeightShape {
  DataType element = DataType::NOT_SET;
  int64_t rows = 0;
  int64_t k = 0;
};

// The bytes of the weights' fold table; 0 where the device would not use one, or cannot be used at
// all. fold_weights() then says which.
BLOCKSCALE_API int64_t fold_table_size(const Handle& handle, const WeightShape& shape);

// Fills `table`, and rewrites `data` and `scales` in place without changing any value. Give all
// three to a dequantize node. They must not change afterwards, and the table must not be stored: it
// belongs to this release of the library. `data` and `table` are aligned to 16 bytes.
BLOCKSCALE_API Error fold_weights(const Handle& handle, const WeightShape& shape, void* data,
                                  void* scales, void* table);

}  // namespace blockscale
