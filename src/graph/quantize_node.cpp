#include <cmath>

#include "base/failure.hpp"
#include "format/type_table.hpp"
#include "graph/nodes.hpp"
#include "graph/strides.hpp"

namespace blockscale::graph {
namespace {

using Quantize = BlockScaleQuantizeAttributes;

int32_t checked_block_size(const Quantize& node) {
  const std::optional<int32_t> size = node.get_block_size();
  if (!size) fail_unset(describe_node(node), " has no block_size");
  if (*size <= 0) {
    fail_invalid(describe_node(node), " has block_size ", *size, "; it must be positive");
  }
  return *size;
}

void check_types(const Quantize& node) {
  const TensorAttributes& y = *node.get_y();
  const TensorAttributes& scale = *node.get_scale();
  if (type_info(y.get_data_type()).lowest >= 0) {
    fail_invalid(describe(y), " has type ", y.get_data_type(), "; quantized elements need a sign");
  }
  const DataType type = scale.get_data_type();
  if (type != DataType::FP8_E8M0 && type != DataType::FP8_E4M3 && !is_wide_float(type)) {
    fail_invalid(describe(scale), " has type ", type,
                 "; expected fp8_e8m0, fp8_e4m3, float, half or bfloat16");
  }
  const ScaleRule rule = node.get_scale_rule();
  if (!from_string<ScaleRule>(to_string(rule))) {
    fail_invalid(describe_node(node), " has scale rule ", rule);
  }
  if (rule != ScaleRule::RCEIL && type != DataType::FP8_E8M0) {
    fail_invalid(describe_node(node), " has scale rule ", rule,
                 ", which needs fp8_e8m0 scales, but ", describe(scale), " has type ", type);
  }
}

void infer_global_scale(const Quantize& node, int axis) {
  const TensorPtr& computed = node.get_computed_global_scale();
  if (computed && node.get_global_scale()) {
    fail_invalid(describe_node(node), " has both global_scale and computed_global_scale");
  }
  if (!computed && !node.get_global_scale()) return;
  TensorAttributes& global = computed ? *computed : *node.get_global_scale();
  if (global.get_dim().empty()) global.set_dim({1});
  if (global.get_stride().empty()) global.set_stride(row_major_strides(global.get_dim()));

  const TensorAttributes& x = *node.get_x();
  check_global_scale(global, x);
  if (node.get_scale()->get_data_type() != DataType::FP8_E4M3) {
    fail_invalid(describe(global), " is a global scale, which needs fp8_e4m3 block scales, but ",
                 describe(*node.get_scale()), " has type ", node.get_scale()->get_data_type());
  }
  const size_t from_end = x.get_dim().size() - axis;
  const Dims& dims = global.get_dim();
  if (from_end <= dims.size() && dims[dims.size() - from_end] != 1) {
    fail_invalid(describe(global), " has dims ", dims, "; expected extent 1 along axis ", axis,
                 " of ", describe(x), ", where the blocks run");
  }
  const auto value = static_cast<float>(global.get_value().value_or(1));
  if (!std::isfinite(value) || value <= 0) {
    fail_invalid(describe(global), " has value ", value, "; a global scale is finite and positive");
  }
}

}  // namespace

int blocked_axis(const Quantize& node) {
  return checked_axis(describe_node(node), node.get_axis(), *node.get_x());
}

Dims block_extents(const Quantize& node) {
  Dims block(node.get_x()->get_dim().size(), 1);
  block[blocked_axis(node)] = checked_block_size(node);
  return block;
}

void infer(const Quantize& node) {
  const TensorAttributes& x = *node.get_x();
  TensorAttributes& y = *node.get_y();
  TensorAttributes& scale = *node.get_scale();
  const int32_t block_size = checked_block_size(node);
  const int axis = blocked_axis(node);
  if (x.get_dim()[axis] % block_size != 0) {
    fail_invalid(describe(x), " has extent ", x.get_dim()[axis], " along axis ", axis,
                 ", which is not divisible by block_size ", block_size);
  }
  const Dims block = block_extents(node);
  const Dims scale_dims = graph::scale_dims(x.get_dim(), block, node.get_scale_layout());
  infer_dims(y, x.get_dim(), describe(x));
  infer_dims(scale, scale_dims, concat(describe(x), " and block_size ", block_size));

  const auto transposed = [&](const Dims& dims) {
    return strides_with_packed_axis(x.get_stride(), x.get_dim(), dims, node.get_axis());
  };
  if (y.get_stride().empty()) {
    y.set_stride(node.get_transpose() ? transposed(x.get_dim()) : x.get_stride());
  }
  if (scale.get_stride().empty() && node.get_scale_layout() != ScaleLayout::PLAIN)
    scale.set_stride(row_major_strides(scale_dims));
  if (scale.get_stride().empty()) {
    scale.set_stride(node.get_transpose()
                         ? transposed(scale_dims)
                         : strides_in_order(scale_dims, stride_order(x.get_stride())));
  }
  // An output with no type is reported by its own validation, which follows.
  if (y.get_data_type() == DataType::NOT_SET || scale.get_data_type() == DataType::NOT_SET) return;
  check_types(node);
  check_scale_layout(describe_node(node), node.get_scale_layout(), scale, block);
  infer_global_scale(node, axis);
}

}  // namespace blockscale::graph
