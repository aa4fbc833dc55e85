// The fold's tiles, and how it shares the last of them. The cluster that has a tile's last stage
// adds the others' sums.
#pragma once

#include <cstdint>

#include "engines/cuda/schedule.hpp"

namespace blockscale::cuda::fold {

// A thread block's tile. A cluster's two blocks share their tokens.
constexpr int kTileTokens = 256;
constexpr int kTileWeights = 128;
constexpr int kClusterSize = 2;

// `clusters` is how many the device runs at once. The tile count fits in 30 bits, and K in 24.
Schedule make_schedule(int64_t batches, int64_t m, int64_t n, int64_t k, int clusters);

}  // namespace blockscale::cuda::fold
