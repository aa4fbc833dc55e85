// Attributes of nodes and tensors, as problems hold them.
#pragma once

#include <algorithm>

#include "graph/model.hpp"
#include "problem/pointwise_op.hpp"
#include "problem/view.hpp"

namespace blockscale {

inline Shape shape_of(const graph::TensorPtr& tensor) {
  Shape shape{static_cast<int>(tensor->get_dim().size())};
  std::ranges::copy(tensor->get_dim(), shape.dims.begin());
  return shape;
}

template <class BlockScale>
bool is_swizzled(const BlockScale& node) {
  return node.get_scale_layout() == ScaleLayout::SWIZZLED;
}

// For a tensor that has a value, rounded to its type.
inline float constant_of(const graph::TensorAttributes& tensor) {
  const TypeInfo info = type_info(tensor.get_data_type());
  const auto single = static_cast<float>(tensor.get_value().value_or(0));
  return info.encoding == Encoding::kUnsupported ? single : decode(info, encode(info, single));
}

inline PointwiseOp op_of(const graph::PointwiseAttributes& node) {
  PointwiseOp op{node.get_mode()};
  op.lower_clip = node.get_relu_lower_clip().value_or(op.lower_clip);
  op.upper_clip = node.get_relu_upper_clip().value_or(op.upper_clip);
  op.slope = node.get_relu_lower_clip_slope().value_or(op.slope);
  for (const auto& value : {node.get_swish_beta(), node.get_elu_alpha(), node.get_softplus_beta()})
    op.coefficient = value.value_or(op.coefficient);
  return op;
}

}  // namespace blockscale
