// The rules of a scale tensor's layout, for both block-scale nodes.
#include <algorithm>

#include "base/failure.hpp"
#include "base/sizes.hpp"
#include "format/swizzle.hpp"
#include "graph/nodes.hpp"

namespace blockscale::graph {

std::optional<int> swizzled_axis(const Dims& block) {
  const auto is_blocked = [](int64_t extent) { return extent > 1; };
  const auto axis = std::ranges::find_if(block, is_blocked) - block.begin();
  const bool is_valid = block.size() >= 2 && axis >= std::ssize(block) - 2 &&
                        std::ranges::count_if(block, is_blocked) == 1;
  return is_valid ? std::optional(static_cast<int>(axis)) : std::nullopt;
}

Dims scale_dims(const Dims& dims, const Dims& block, ScaleLayout layout) {
  Dims result(dims.size());
  std::ranges::transform(dims, block, result.begin(), ceil_div);
  const std::optional<int> axis = swizzled_axis(block);
  if (layout == ScaleLayout::PLAIN || !axis) return result;
  for (auto at = std::ssize(dims) - 2; at < std::ssize(dims); ++at)
    result[at] = round_up(result[at], at == *axis ? kSwizzleColumns : kSwizzleRows);
  return result;
}

void check_scale_layout(const std::string& node, ScaleLayout layout, const TensorAttributes& scale,
                        const Dims& block) {
  if (layout == ScaleLayout::PLAIN) return;
  if (layout != ScaleLayout::SWIZZLED) fail_invalid(node, " has scale layout ", layout);
  const size_t rank = block.size();
  if (!swizzled_axis(block) || rank > kMostSwizzledRank) {
    fail_invalid(node, " has swizzled scales and blocks of ", block, "; expected 2 to ",
                 kMostSwizzledRank, " axes, with blocks along one of the last two");
  }
  if (bit_width(scale.get_data_type()) != 8) {
    fail_invalid(describe(scale), " has type ", scale.get_data_type(),
                 "; swizzled scales have one byte each");
  }
  const Dims& dims = scale.get_dim();
  const Dims& strides = scale.get_stride();
  const auto is_dense = [&](size_t inner, size_t outer) {
    return strides[inner] == 1 && strides[outer] == dims[inner];
  };
  if (strides.size() != rank || (!is_dense(rank - 1, rank - 2) && !is_dense(rank - 2, rank - 1))) {
    fail_invalid(describe(scale), " has dims ", dims, " and strides ", strides,
                 "; each matrix of swizzled scales is dense");
  }
}

}  // namespace blockscale::graph
