// What the tuned matmul kernels need of a problem's layout.
#pragma once

#include <cstdlib>
#include <numeric>

#include "problem/problem.hpp"

namespace blockscale::cuda {

// Whether each row is contiguous, and starts on a multiple of 16 bytes, or else at least where
// `count` elements can move at once.
inline bool has_aligned_rows(const View& view, const Shape& shape, int count = 128) {
  const int bits = bit_width(view.type);
  const int64_t alignment = std::gcd(count * bits / 8, 16);
  for (int axis = 0; axis < shape.rank - 1; ++axis) {
    if (view.stride[axis] < 0 || view.stride[axis] * bits % (8 * alignment) != 0) return false;
  }
  return view.slot >= 0 && view.alignment >= alignment && view.stride[shape.rank - 1] == 1 &&
         (shape.rows() == 1 || view.stride[shape.rank - 2] > 0);
}

// Whether each row's scales are neighbours.
inline bool has_scale_rows(const View& scale, const Shape& shape) {
  const int last = shape.rank - 1;
  return scale.slot >= 0 && (scale.stride[last] == 1 || shape.columns() <= scale.block[last]);
}

// Whether a route's first pass over a can quantize it on the way.
inline bool can_quantize_input(const MatmulProblem& problem) {
  const View& values = problem.a_source.values;
  return is_wide_float(values.type) &&
         has_aligned_rows(values, operand_shape(problem, problem.a, problem.m()));
}

// A thread reads the epilogue's scale and bias once for all of its rows, and steps through the last
// operand's memory in 32 bits.
inline bool suits_kernel_epilogue(const MatmulProblem& problem) {
  const int rows = problem.shape.rank - 2;
  const Epilogue& epilogue = problem.epilogue;
  return problem.shape.rank <= 3 && std::abs(epilogue.last.stride[rows]) < int64_t{1} << 29 &&
         (problem.m() == 1 ||
          (epilogue.scale.stride[rows] == 0 && epilogue.bias.stride[rows] == 0));
}

// Whether the epilogue's last operand is added, and can be read as words, each with two of a row's
// results.
inline bool has_last_in_words(const MatmulProblem& problem) {
  const View& last = problem.epilogue.last;
  return bit_width(last.type) == 16 && !problem.epilogue.last_multiplies &&
         !problem.epilogue.is_gated() && problem.n() % 2 == 0 &&
         has_aligned_rows(last, problem.shape, 2);
}

}  // namespace blockscale::cuda
