// What the vector decoders take: a named format in whole blocks along contiguous rows.
#pragma once

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {

// With these E8M0 bytes, every value that is not zero lies between 2^-62 and 2^62.
constexpr int kLeastTameScale = 127 - 45;
constexpr int kLargestTameScale = 127 + 45;

// `shape` is the operand's own.
inline bool can_decode(const Operand& operand, const Shape& shape) {
  const auto& [data, scale, global] = operand;
  const int last = shape.rank - 1;
  const bool is_mx = visit_element_type(data.type, []<DataType>() {}) &&
                     scale.type == DataType::FP8_E8M0 && scale.block[last] == kBlock &&
                     !global.is_present();
  const bool is_nvfp4 = data.type == DataType::FP4_E2M1 && scale.type == DataType::FP8_E4M3 &&
                        scale.block[last] == kBlock / 2 && global.stride[last] == 0;
  for (int axis = 0; axis < last; ++axis) {
    if (data.stride[axis] * bit_width(data.type) % 8 != 0) return false;
  }
  return (is_mx || is_nvfp4) && data.slot >= 0 && scale.slot >= 0 && data.stride[last] == 1 &&
         shape.columns() % kBlock == 0 &&
         (scale.stride[last] == 1 || shape.columns() == scale.block[last]);
}

}  // namespace blockscale::cpu
