// What the vector decoders take: a named format in whole blocks along contiguous rows.
#pragma once

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {

// With these E8M0 bytes, every value that is not zero lies between 2^-62 and 2^62.
constexpr int kLeastTameScale = 127 - 45;
constexpr int kLargestTameScale = 127 + 45;

// `shape` is the operand's own.
inline bool has_decodable_codes(const View& data, const Shape& shape) {
  const int last = shape.rank - 1;
  for (int axis = 0; axis < last; ++axis) {
    if (data.stride[axis] * bit_width(data.type) % 8 != 0) return false;
  }
  return data.slot >= 0 && data.stride[last] == 1 && data.block[last] == 1 &&
         shape.columns() % kBlock == 0;
}

inline bool can_decode(const Operand& operand, const Shape& shape) {
  return (is_mx(operand, shape) || is_nvfp4(operand, shape)) &&
         has_scale_rows(operand.scale, shape) && has_decodable_codes(operand.data, shape);
}

}  // namespace blockscale::cpu
