// What the tuned kernels need of a problem's layout.
#pragma once

#include <cstdlib>
#include <numeric>

#include "engines/cuda/schedule.hpp"
#include "problem/forms.hpp"
#include "problem/problem.hpp"
#include "problem/widening.hpp"

namespace blockscale::cuda {

// Whether the view is contiguous along `axis`, in lines of `count` that can each move at once.
inline bool has_lines(const Shape& shape, const View& view, int axis, int count) {
  const int bits = bit_width(view.type);
  const int64_t alignment = std::gcd(count * bits / 8, 16);
  for (int other = 0; other < shape.rank; ++other) {
    if (other != axis && view.stride[other] * bits % (8 * alignment) != 0) return false;
  }
  return view.slot >= 0 && view.stride[axis] == 1 && view.alignment >= alignment;
}

// The same along each row, with no stride that runs backwards. The default asks for 16 bytes.
inline bool has_aligned_rows(const View& view, const Shape& shape, int count = 128) {
  for (int axis = 0; axis < shape.rank - 1; ++axis) {
    if (view.stride[axis] < 0) return false;
  }
  return has_lines(shape, view, shape.rank - 1, count) &&
         (shape.rows() == 1 || view.stride[shape.rank - 2] > 0);
}

// Whether cuBLASLt and the copy engine can use a matrix of `shape` where it lies. The copy engine
// and the fast kernels want pitches and contiguous extents in multiples of 8 elements.
inline bool is_vendor_layout(const View& view, const Shape& shape, bool is_row_major,
                             int alignment) {
  const int fast = shape.rank - (is_row_major ? 1 : 2);
  const int slow = shape.rank - (is_row_major ? 2 : 1);
  // cuBLASLt judges all lines by the pitch.
  const int64_t each =
      std::max<int64_t>(alignment, std::gcd(std::max(view.stride[slow], shape.dims[fast]), 8));
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (view.block[axis] != 1 || view.stride[axis] < 0 || view.stride[axis] >= int64_t{1} << 38)
      return false;
    if (axis != fast && view.stride[axis] % each != 0) return false;
  }
  return view.slot >= 0 && view.alignment >= 16 && view.stride[fast] == 1 &&
         shape.dims[fast] % alignment == 0 &&
         (shape.dims[slow] == 1 || view.stride[slow] >= shape.dims[fast]);
}

// Whether results can be stored eight at a time.
inline bool has_result_chunks(const MatmulProblem& problem) {
  return has_lines(problem.shape, problem.c, problem.shape.rank - 1, 8);
}

// Whether a route's first pass over a can quantize it on the way.
inline bool can_quantize_input(const MatmulProblem& problem) {
  const View& values = problem.a_source.values;
  return is_wide_float(values.type) &&
         has_aligned_rows(values, operand_shape(problem, problem.a, problem.m()));
}

// Whether a route can write the quantized result in pieces.
inline bool can_quantize_output(const MatmulProblem& problem) {
  const View& codes = problem.c_target.codes;
  return problem.shape.rank <= 3 && visit_element_type(codes.type, []<DataType>() {}) &&
         has_aligned_rows(codes, problem.shape, kResultPiece) &&
         has_scale_rows(problem.c_target.scales, problem.result_shape());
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
