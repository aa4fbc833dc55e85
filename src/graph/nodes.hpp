// Each node's own rules. infer() checks the settings against valid inputs, then fills in the
// outputs' dims and strides where they are not set. All of these throw Failure.
#pragma once

#include "graph/model.hpp"

namespace blockscale::graph {

void infer(const BlockScaleDequantizeAttributes& node);
void infer(const BlockScaleQuantizeAttributes& node);
void infer(const MatmulAttributes& node);
void infer(const PointwiseAttributes& node);
void infer(const SliceAttributes& node);

// The block's extent along each axis of x.
Dims block_extents(const BlockScaleDequantizeAttributes& node);
Dims block_extents(const BlockScaleQuantizeAttributes& node);

constexpr size_t kMostSwizzledRank = 5;

// The blocked axis, if such blocks can have swizzled scales.
std::optional<int> swizzled_axis(const Dims& block);
Dims scale_dims(const Dims& dims, const Dims& block, ScaleLayout layout);
void check_scale_layout(const std::string& node, ScaleLayout layout, const TensorAttributes& scale,
                        const Dims& block);

int blocked_axis(const BlockScaleQuantizeAttributes& node);
int sliced_axis(const SliceAttributes& node);

// A node's axis of x, which is the last if it is not set.
int checked_axis(const std::string& node, std::optional<int64_t> axis, const TensorAttributes& x);

// Sets an output's dims, or checks those that the user set. `source` says where `dims` come from.
void infer_dims(TensorAttributes& output, const Dims& dims, const std::string& source);

// Checks that a global scale is FLOAT and broadcasts against x.
void check_global_scale(const TensorAttributes& global, const TensorAttributes& x);

}  // namespace blockscale::graph
