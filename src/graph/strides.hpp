// hipDNN's rules for inferring strides. An "order" ranks the axes; rank 0 varies fastest.
#pragma once

#include <optional>

#include "graph/model.hpp"

namespace blockscale::graph {

Dims row_major_strides(const Dims& dims);

// `order` has an entry for each axis.
Dims strides_in_order(const Dims& dims, const Dims& order);

Dims stride_order(const Dims& strides);

// Packs `dims` in the reference tensor's order of axes, rotated so that `axis` comes first.
Dims strides_with_packed_axis(const Dims& reference_strides, const Dims& reference_dims,
                              const Dims& dims, std::optional<int64_t> axis);

// True if each axis steps past everything that the faster axes reach.
bool has_distinct_elements(const Dims& dims, const Dims& strides);

// Whether `dims`, aligned to the right, is 1 or equal to `target` on every axis.
bool broadcasts_to(const Dims& dims, const Dims& target);

}  // namespace blockscale::graph
