#include "graph/strides.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/indices.hpp"
#include "base/sizes.hpp"

namespace blockscale::graph {
namespace {

using Axes = std::vector<size_t>;

template <class Key>
Axes sorted_by(Axes axes, const Key& key) {
  std::ranges::stable_sort(axes, {}, key);
  return axes;
}

Dims pack(const Dims& dims, const Axes& fastest_first) {
  Dims strides(dims.size());
  int64_t step = 1;
  for (const size_t axis : fastest_first) {
    strides[axis] = step;
    step = saturating_multiply(step, dims[axis]);
  }
  return strides;
}

}  // namespace

Dims row_major_strides(const Dims& dims) {
  Axes axes = indices(dims.size());
  std::ranges::reverse(axes);
  return pack(dims, axes);
}

Dims strides_in_order(const Dims& dims, const Dims& order) {
  return pack(dims, sorted_by(indices(dims.size()), [&](size_t axis) { return order[axis]; }));
}

Dims stride_order(const Dims& strides) {
  Axes axes = indices(strides.size());
  if (strides.size() > 2) {
    // Ties are broken as channels-last where the strides look like it.
    const auto smallest = std::ranges::min_element(strides);
    const bool channels_last = std::ranges::max_element(strides) == strides.begin() &&
                               smallest == strides.begin() + 1 &&
                               *std::max_element(strides.begin() + 2, strides.end()) > *smallest;
    if (channels_last) std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
  }
  Dims order(strides.size());
  auto rank = static_cast<int64_t>(strides.size());
  for (const size_t axis : sorted_by(axes, [&](size_t at) { return -strides[at]; })) {
    order[axis] = --rank;
  }
  return order;
}

Dims strides_with_packed_axis(const Dims& reference_strides, const Dims& reference_dims,
                              const Dims& dims, std::optional<int64_t> axis) {
  Axes axes = sorted_by(indices(dims.size()), [&](size_t at) {
    return std::pair(reference_strides[at], reference_dims[at] != 1);
  });
  if (axis) std::ranges::rotate(axes, std::ranges::find(axes, static_cast<size_t>(*axis)));
  return pack(dims, axes);
}

bool has_distinct_elements(const Dims& dims, const Dims& strides) {
  int64_t reach = 0;
  for (const size_t axis :
       sorted_by(indices(dims.size()), [&](size_t at) { return std::abs(strides[at]); })) {
    if (dims[axis] == 1) continue;
    if (std::abs(strides[axis]) <= reach) return false;
    reach += std::abs(strides[axis]) * (dims[axis] - 1);
  }
  return true;
}

bool broadcasts_to(const Dims& dims, const Dims& target) {
  return dims.size() <= target.size() &&
         std::equal(dims.rbegin(), dims.rend(), target.rbegin(),
                    [](int64_t extent, int64_t wanted) { return extent == 1 || extent == wanted; });
}

}  // namespace blockscale::graph
