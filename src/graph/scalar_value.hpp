#pragma once

#include <cmath>

#include "blockscale/types.hpp"

namespace blockscale::graph {

// Whether the stored forms keep a tensor's value as an integer of its own type.
inline bool holds_as_integer(DataType type, double value) {
  using enum DataType;
  const auto is_whole = [&](double lowest, double end) {
    return value >= lowest && value < end && std::trunc(value) == value;
  };
  return (type == BOOLEAN && is_whole(0, 2)) || (type == UINT8 && is_whole(0, 256)) ||
         (type == INT32 && is_whole(-0x1p31, 0x1p31)) ||
         (type == INT64 && is_whole(-0x1p63, 0x1p63));
}

}  // namespace blockscale::graph
