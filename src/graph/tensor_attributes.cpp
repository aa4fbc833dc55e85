#include "blockscale/graph/tensor_attributes.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/failure.hpp"
#include "base/sizes.hpp"
#include "graph/model.hpp"

namespace blockscale::graph {
namespace {

void check_limits(const TensorAttributes& tensor) {
  const Dims& dims = tensor.get_dim();
  const Dims& strides = tensor.get_stride();
  if (dims.size() > kMaxRank) {
    fail_invalid(describe(tensor), " has rank ", dims.size(), "; the limit is ", kMaxRank);
  }
  if (tensor.get_volume() > kMaxElements) {
    fail_invalid(describe(tensor), " has dims ", dims, "; the limit is 2^48 elements");
  }
  int64_t reach = 0;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    const int64_t step = std::abs(std::max(strides[axis], -kMaxElements - 1));
    reach = saturating_add(reach, saturating_multiply(step, dims[axis] - 1));
    if (step > kMaxElements || reach >= kMaxElements) {
      fail_invalid(describe(tensor), " has dims ", dims, " and strides ", strides,
                   "; the limit is a span of 2^48 elements");
    }
  }
}

}  // namespace

int64_t TensorAttributes::get_volume() const {
  int64_t volume = 1;
  for (const int64_t extent : dim_) volume = saturating_multiply(volume, extent);
  return volume;
}

Error TensorAttributes::validate() const {
  return guarded([&] {
    if (data_type_ == DataType::NOT_SET) {
      fail_unset(describe(*this), " has no data type, and the graph gave it none");
    }
    if (is_virtual_ && value_) fail_invalid(describe(*this), " is virtual but has a scalar value");
    if (dim_.size() != stride_.size()) {
      fail_invalid(describe(*this), " has dims ", dim_, " but strides ", stride_,
                   "; expected one stride an axis");
    }
    if (dim_.empty()) fail_unset(describe(*this), " has no dims");
    if (std::ranges::min(dim_) <= 0) {
      fail_invalid(describe(*this), " has dims ", dim_, "; each must be positive");
    }
    if (alignment_ < 1) {
      fail_invalid(describe(*this), " has alignment ", alignment_, "; expected at least 1");
    }
    check_limits(*this);
    if (value_ && get_volume() != 1) {
      fail_invalid(describe(*this), " has a scalar value but dims ", dim_);
    }
  });
}

}  // namespace blockscale::graph
