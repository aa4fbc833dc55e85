// What an engine is asked to do: plain values, free of graphs and of devices.
#pragma once

#include <array>
#include <string_view>
#include <variant>

#include "problem/epilogue.hpp"
#include "problem/pointwise_op.hpp"
#include "problem/view.hpp"

namespace blockscale {

struct DequantizeProblem {
  static constexpr std::string_view kName = "dequantize";
  Shape shape;
  Operand x;
  View y;

  std::array<View*, 4> views() { return {&y, &x.data, &x.scale, &x.global}; }
  bool operator==(const DequantizeProblem&) const = default;
};

// Blocks run along the last axis, which they divide. The global scale is constant over a block.
struct QuantizeProblem {
  static constexpr std::string_view kName = "quantize";
  Shape shape;
  View x;
  View global;
  View y;
  View scale;
  ScaleRule rule = ScaleRule::RCEIL;

  BLOCKSCALE_INLINE int64_t block_size() const { return scale.block[shape.rank - 1]; }
  std::array<View*, 4> views() { return {&y, &x, &global, &scale}; }
  bool operator==(const QuantizeProblem&) const = default;
};

// Each FLOAT of `global` comes from the elements of x that it broadcasts over.
struct GlobalScaleProblem {
  static constexpr std::string_view kName = "global scale";
  Shape shape;
  View x;
  View global;
  DataType element = DataType::NOT_SET;

  // The index space of `global` alone. Its last axis has extent 1.
  BLOCKSCALE_INLINE Shape groups() const {
    Shape result = shape;
    for (int axis = 0; axis < shape.rank; ++axis) {
      if (global.stride[axis] == 0) result.dims[axis] = 1;
    }
    return result;
  }
  std::array<View*, 2> views() { return {&x, &global}; }
  bool operator==(const GlobalScaleProblem&) const = default;
};

struct PointwiseProblem {
  static constexpr std::string_view kName = "pointwise";
  Shape shape;
  std::array<View, 3> in;
  View out;
  PointwiseOp op;

  std::array<View*, 4> views() {
    return {&out, &std::get<0>(in), &std::get<1>(in), &std::get<2>(in)};
  }
  bool operator==(const PointwiseProblem&) const = default;
};

// What fold_weights() made of an operand that is blocked along K. Engines are free to ignore it.
struct FoldTable {
  View view;
  int64_t rows = 0;  // Of the whole tensor.

  bool operator==(const FoldTable&) const = default;
};

// The values that an earlier problem quantizes into an operand, in MX blocks along K, for a matmul
// alone. An engine may do that itself, and then says so in its step.
struct OperandSource {
  View values;
  ScaleRule rule = ScaleRule::RCEIL;
  size_t problem = 0;

  bool operator==(const OperandSource&) const = default;
};

// The MX blocks along N that the next problem makes of a matmul's results, which nothing else
// reads. An engine may write them in place of c, and then says so in its step.
struct ResultTarget {
  View codes;
  View scales;
  ScaleRule rule = ScaleRule::RCEIL;

  BLOCKSCALE_INLINE bool is_present() const { return codes.is_present(); }
  bool operator==(const ResultTarget&) const = default;
};

// c[m, n] = sum over k of a[m, k] * b[n, k]. With K last in both operands, one piece of code serves
// either. `shape` is that of the sums; the operands share its batch axes.
struct MatmulProblem {
  static constexpr std::string_view kName = "matmul";
  Shape shape;
  int64_t k = 0;
  Operand a;
  Operand b;
  View c;
  FoldTable b_table;
  // The caller did not ask for exact sums, and no result keeps more bits of them than BF16 has.
  bool allows_fp8_sums = false;
  // A grouped problem has one batch axis, along which a and c are constant. Batch g takes only the
  // rows from group_ends[g - 1] to group_ends[g], and adds bias[g, n]. Later rows become zero.
  View group_ends;
  View bias;
  Epilogue epilogue;  // It covers those later rows too.
  OperandSource a_source;
  ResultTarget c_target;

  BLOCKSCALE_INLINE int64_t m() const { return shape.rows(); }
  BLOCKSCALE_INLINE int64_t n() const { return shape.columns(); }
  BLOCKSCALE_INLINE bool is_grouped() const { return group_ends.is_present(); }
  BLOCKSCALE_INLINE Shape result_shape() const {
    Shape result = shape;
    result.dims[shape.rank - 1] = epilogue.results(n());
    return result;
  }
  // Those with an element for each sum or result.
  std::array<View*, 4> result_views() {
    return {&c, &epilogue.scale, &epilogue.bias, &epilogue.last};
  }
  std::array<View*, 16> views() {
    return {&c,
            &epilogue.scale,
            &epilogue.bias,
            &epilogue.last,
            &c_target.codes,
            &c_target.scales,
            &a.data,
            &a.scale,
            &a.global,
            &a_source.values,
            &b.data,
            &b.scale,
            &b.global,
            &b_table.view,
            &group_ends,
            &bias};
  }
  bool operator==(const MatmulProblem&) const = default;
};

// An operand's own index space: its rows and K, under the batch axes along which it varies.
inline Shape operand_shape(const MatmulProblem& problem, const Operand& operand, int64_t rows) {
  Shape shape = problem.shape;
  shape.dims[shape.rank - 2] = rows;
  shape.dims[shape.rank - 1] = problem.k;
  for (int axis = 0; axis < shape.rank - 2; ++axis) {
    if (is_constant_along(operand, axis)) shape.dims[axis] = 1;
  }
  return shape;
}

// The same products with a and b in each other's place. Not for groups or a gate.
inline MatmulProblem with_operands_swapped(MatmulProblem problem) {
  const int rows = problem.shape.rank - 2;
  std::swap(problem.a, problem.b);
  problem.b_table = {};
  problem.a_source = {};
  problem.c_target = {};
  std::swap(problem.shape.dims[rows], problem.shape.dims[rows + 1]);
  for (View* view : problem.result_views()) std::swap(view->stride[rows], view->stride[rows + 1]);
  return problem;
}

using Problem = std::variant<DequantizeProblem, QuantizeProblem, GlobalScaleProblem,
                             PointwiseProblem, MatmulProblem>;

// A copy whose views point into one call's buffers.
template <class SomeProblem>
SomeProblem bind_buffers(SomeProblem problem, void* const* buffers) {
  for (View* view : problem.views()) {
    if (view->slot >= 0) view->base = static_cast<uint8_t*>(buffers[view->slot]) + view->offset;
  }
  return problem;
}

}  // namespace blockscale
