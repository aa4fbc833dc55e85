// The settings of the nodes. Setters chain; a tensor that is not set reads as null.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "blockscale/graph/tensor_attributes.hpp"
#include "blockscale/types.hpp"

// Declares a field with its set_ and get_ methods.
#define BLOCKSCALE_ATTRIBUTE(Type, field)              \
 public:                                               \
  Self& set_##field(Type value) {                      \
    field##_ = std::move(value);                       \
    return static_cast<Self&>(*this);                  \
  }                                                    \
  const Type& get_##field() const { return field##_; } \
                                                       \
 private:                                              \
  Type field##_ {}

namespace blockscale::graph {

template <class Derived>
class NodeAttributes {
 protected:
  using Self = Derived;

  BLOCKSCALE_ATTRIBUTE(std::string, name);
  BLOCKSCALE_ATTRIBUTE(DataType, compute_data_type);
};

// y = x * (scale * global_scale).
class BlockScaleDequantizeAttributes : public NodeAttributes<BlockScaleDequantizeAttributes> {
  BLOCKSCALE_ATTRIBUTE(TensorPtr, x);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, scale);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, y);
  // Optional FLOAT input that broadcasts against x.
  BLOCKSCALE_ATTRIBUTE(TensorPtr, global_scale);
  // Optional UINT8 input from fold_weights(). It changes no value, and has no JSON form.
  BLOCKSCALE_ATTRIBUTE(TensorPtr, fold_table);
  BLOCKSCALE_ATTRIBUTE(ScaleLayout, scale_layout);
  // Kept for porting; true is an error.
  BLOCKSCALE_ATTRIBUTE(bool, is_negative_scale);
  // One entry applies to the axis that the scale's shape shows to be blocked. Longer lists align
  // with the trailing axes.
  BLOCKSCALE_ATTRIBUTE(std::vector<int32_t>, block_size);

 public:
  // Grows the list with ones as needed.
  Self& set_block_size(int32_t value, int32_t index = 0) {
    if (index < 0) return *this;
    const auto at = static_cast<size_t>(index);
    while (block_size_.size() <= at) block_size_.push_back(1);
    block_size_[at] = value;
    return *this;
  }
  Self& set_block_size(const int32_t* values, int32_t length = 1) {
    if (values != nullptr && length >= 1) block_size_.assign(values, values + length);
    return *this;
  }
  Self& set_block_size(std::initializer_list<int32_t> values) {
    block_size_ = values;
    return *this;
  }
};

class BlockScaleQuantizeAttributes : public NodeAttributes<BlockScaleQuantizeAttributes> {
  BLOCKSCALE_ATTRIBUTE(TensorPtr, x);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, y);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, scale);
  BLOCKSCALE_ATTRIBUTE(std::optional<int32_t>, block_size);
  // The last axis if not set.
  BLOCKSCALE_ATTRIBUTE(std::optional<int64_t>, axis);
  // Infer strides in which `axis` is contiguous. Dims never change.
  BLOCKSCALE_ATTRIBUTE(bool, transpose);
  BLOCKSCALE_ATTRIBUTE(ScaleRule, scale_rule);
  BLOCKSCALE_ATTRIBUTE(ScaleLayout, scale_layout);
  // For FP8_E4M3 scales, at most one of these two FLOAT tensors. Each broadcasts against x and has
  // extent 1 along `axis`. The first is an input; the second is an output, found from x.
  BLOCKSCALE_ATTRIBUTE(TensorPtr, global_scale);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, computed_global_scale);
};

// c = a @ b. Layouts come from the strides alone.
class MatmulAttributes : public NodeAttributes<MatmulAttributes> {
  BLOCKSCALE_ATTRIBUTE(TensorPtr, a);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, b);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, c);
  // Forbids routes that accumulate in less than FP32.
  BLOCKSCALE_ATTRIBUTE(bool, exact);
  // Optional INT32 [E] input, for a [1, M, K] and b [E, K, N]. The rows of a from entry e - 1 up to
  // entry e meet b[e]. c is [1, M, N], and zero from the last entry on.
  BLOCKSCALE_ATTRIBUTE(TensorPtr, group_offsets);
  // Optional input beside group_offsets, which broadcasts to [E, 1, N] and is added to the sums.
  BLOCKSCALE_ATTRIBUTE(TensorPtr, group_bias);
};

class PointwiseAttributes : public NodeAttributes<PointwiseAttributes> {
  BLOCKSCALE_ATTRIBUTE(PointwiseMode, mode);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, input_0);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, input_1);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, input_2);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, output_0);
  BLOCKSCALE_ATTRIBUTE(std::optional<float>, relu_lower_clip);
  BLOCKSCALE_ATTRIBUTE(std::optional<float>, relu_upper_clip);
  BLOCKSCALE_ATTRIBUTE(std::optional<float>, relu_lower_clip_slope);
  BLOCKSCALE_ATTRIBUTE(std::optional<float>, swish_beta);
  BLOCKSCALE_ATTRIBUTE(std::optional<float>, elu_alpha);
  BLOCKSCALE_ATTRIBUTE(std::optional<float>, softplus_beta);
  BLOCKSCALE_ATTRIBUTE(std::optional<int64_t>, axis);
};

// y = x[start:end:step] along one axis. Two slices of a matmul's result are the sides of a gate.
class SliceAttributes : public NodeAttributes<SliceAttributes> {
  BLOCKSCALE_ATTRIBUTE(TensorPtr, x);
  BLOCKSCALE_ATTRIBUTE(TensorPtr, y);
  // If not set: the last axis, its extent, and 1.
  BLOCKSCALE_ATTRIBUTE(std::optional<int64_t>, axis);
  BLOCKSCALE_ATTRIBUTE(std::optional<int64_t>, end);
  BLOCKSCALE_ATTRIBUTE(std::optional<int64_t>, step);
  BLOCKSCALE_ATTRIBUTE(int64_t, start);
};

using Block_scale_dequantize_attributes = BlockScaleDequantizeAttributes;
using Block_scale_quantize_attributes = BlockScaleQuantizeAttributes;
using Matmul_attributes = MatmulAttributes;
using Pointwise_attributes = PointwiseAttributes;

}  // namespace blockscale::graph

#undef BLOCKSCALE_ATTRIBUTE
