#pragma once

#include "problem/problem.hpp"

namespace blockscale::cuda {

constexpr int kRowAlignment = 16;

// Whether each row is contiguous along K, and starts on a multiple of 16 bytes.
inline bool has_aligned_rows(const View& view, const Shape& shape) {
  for (int axis = 0; axis < shape.rank - 1; ++axis) {
    if (view.stride[axis] < 0 ||
        view.stride[axis] * bit_width(view.type) % (8 * kRowAlignment) != 0)
      return false;
  }
  return view.slot >= 0 && view.alignment >= kRowAlignment && view.stride[shape.rank - 1] == 1 &&
         (shape.rows() == 1 || view.stride[shape.rank - 2] > 0);
}

// Whether a route's first pass over a can quantize it on the way.
inline bool can_quantize_input(const MatmulProblem& problem) {
  const View& values = problem.a_source.values;
  return is_wide_float(values.type) &&
         has_aligned_rows(values, operand_shape(problem, problem.a, problem.m()));
}

}  // namespace blockscale::cuda
