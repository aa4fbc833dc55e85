// The forms of operands and views that the engines' fast routes look for.
#pragma once

#include <cstdlib>

#include "problem/view.hpp"

namespace blockscale {

// K is the last axis of `shape`.
inline bool is_mx(const Operand& operand, const Shape& shape) {
  const auto& [data, scale, global] = operand;
  return visit_element_type(data.type, []<DataType>() {}) && scale.slot >= 0 &&
         scale.type == DataType::FP8_E8M0 && scale.block[shape.rank - 1] == 32 &&
         !global.is_present();
}

inline bool is_nvfp4(const Operand& operand, const Shape& shape) {
  const auto& [data, scale, global] = operand;
  return data.type == DataType::FP4_E2M1 && scale.type == DataType::FP8_E4M3 &&
         scale.block[shape.rank - 1] == 16 && global.stride[shape.rank - 1] == 0;
}

// Whether each row's scales are neighbours.
inline bool has_scale_rows(const View& scale, const Shape& shape) {
  const int last = shape.rank - 1;
  return scale.slot >= 0 && (scale.stride[last] == 1 || shape.columns() <= scale.block[last]);
}

// Whether a view steps less from row to row than along one.
inline bool runs_across(const View& view, const Shape& shape) {
  const int64_t down = std::abs(view.stride[shape.rank - 2]);
  return shape.rows() > 1 && down != 0 && down < std::abs(view.stride[shape.rank - 1]);
}

}  // namespace blockscale
