#pragma once

#include <vector>

namespace blockscale {

// 0, 1, ..., count - 1.
template <class Index>
std::vector<Index> indices(Index count) {
  std::vector<Index> all(count);
  for (Index at = 0; at < count; ++at) all[at] = at;
  return all;
}

}  // namespace blockscale
