#include "match/swizzle.hpp"

#include <algorithm>

#include "format/swizzle.hpp"
#include "graph/nodes.hpp"
#include "graph/strides.hpp"
#include "match/attributes.hpp"

namespace blockscale {
namespace {

using graph::TensorPtr;

template <class BlockScale>
int axis_of(const BlockScale& node) {
  return graph::swizzled_axis(block_extents(node)).value_or(0);
}

TensorPtr plain_twin(const graph::TensorAttributes& scale, int axis) {
  const graph::Dims& dims = scale.get_dim();
  auto plain = std::make_shared<graph::TensorAttributes>(scale);
  plain->set_is_virtual(true).set_stride(
      graph::strides_with_packed_axis(graph::row_major_strides(dims), dims, dims, axis));
  return plain;
}

// From the swizzled tensor to the plain one.
PointwiseProblem copy_of(const TensorPtr& swizzled, const TensorPtr& plain, int axis,
                         ProgramBuilder& program) {
  const Shape shape = shape_of(plain);
  PointwiseProblem copy{
      shape, {program.view_of(swizzled, shape.rank)}, program.view_of(plain, shape.rank)};
  const int first = shape.rank - 2;
  const int row_axis = axis == first ? first + 1 : first;
  const int64_t down = copy.out.stride[row_axis];
  const int64_t across = copy.out.stride[axis];
  const int64_t tiles = shape.dims[axis] / kSwizzleColumns;

  // Rows by 128, 32 and 1, then columns by 4 and 1.
  copy.shape.rank += 3;
  const auto set = [&](PerAxis& values, std::initializer_list<int64_t> five) {
    std::ranges::copy(five, values.begin() + first);
  };
  set(copy.shape.dims, {shape.dims[row_axis] / kSwizzleRows, 4, 32, tiles, kSwizzleColumns});
  set(copy.out.stride, {kSwizzleRows * down, 32 * down, down, kSwizzleColumns * across, across});
  const auto at = [&](int64_t row, int64_t column) { return swizzled_offset(row, column, tiles); };
  set(copy.in[0].stride, {at(kSwizzleRows, 0), at(32, 0), at(1, 0), at(0, kSwizzleColumns), 1});
  copy.in[0].type = copy.out.type = DataType::UINT8;
  return copy;
}

}  // namespace

TensorPtr read_swizzled(const graph::BlockScaleDequantizeAttributes& node,
                        ProgramBuilder& program) {
  TensorPtr plain = plain_twin(*node.get_scale(), axis_of(node));
  program.add_pointwise(copy_of(node.get_scale(), plain, axis_of(node), program));
  return plain;
}

TensorPtr stage_swizzled(const graph::BlockScaleQuantizeAttributes& node, ProgramBuilder& program) {
  TensorPtr plain = plain_twin(*node.get_scale(), axis_of(node));
  if (plain->get_volume() * node.get_block_size().value_or(1) == node.get_x()->get_volume())
    return plain;
  PointwiseProblem zeros{shape_of(plain), {View{.type = DataType::FLOAT, .constant = 0}}};
  zeros.out = program.view_of(plain, zeros.shape.rank);
  zeros.out.type = DataType::UINT8;
  program.add_pointwise(zeros);
  return plain;
}

void write_swizzled(const graph::BlockScaleQuantizeAttributes& node, const TensorPtr& plain,
                    ProgramBuilder& program) {
  PointwiseProblem copy = copy_of(node.get_scale(), plain, axis_of(node), program);
  std::swap(copy.in[0], copy.out);
  program.add_pointwise(copy);
}

}  // namespace blockscale
