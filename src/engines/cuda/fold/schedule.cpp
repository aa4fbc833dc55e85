#include "engines/cuda/fold/schedule.hpp"

#include <algorithm>

namespace blockscale::cuda::fold {
namespace {

// In the time of one stage: writing a tile's sums to memory, and reading them back.
constexpr double kHandOver = 3.5;
constexpr double kTakeOver = 2.5;
// Clusters at different places along K share less of L2.
constexpr double kSkewPenalty = 1.1;

// Of the tiles that are left after the last whole round.
double tail_time(int tiles, int stages, int sharers) {
  if (sharers == tiles) return stages;
  const auto own = static_cast<double>(ceil_div(int64_t{tiles} * stages, sharers));
  const bool is_even = sharers % tiles == 0;
  const int others = sharers / tiles + (is_even ? -1 : 1);
  return own * (is_even ? 1 : kSkewPenalty) + kHandOver + others * kTakeOver;
}

}  // namespace

Schedule make_schedule(int64_t batches, int64_t m, int64_t n, int64_t k, int clusters) {
  Schedule schedule;
  schedule.token_tiles = static_cast<int>(ceil_div(m, kTileTokens));
  schedule.weight_tiles = static_cast<int>(ceil_div(n, int64_t{kClusterSize} * kTileWeights));
  schedule.stages = static_cast<int>(ceil_div(k, kStageDepth));
  const auto tiles = static_cast<int>(batches * schedule.token_tiles * schedule.weight_tiles);
  const int left = tiles % clusters;
  schedule.whole_tiles = tiles - left;
  schedule.shared_stages = left * schedule.stages;
  schedule.sharers = left;
  for (int sharers = left + 1; sharers <= std::min(clusters, schedule.shared_stages); ++sharers) {
    if (tail_time(left, schedule.stages, sharers) <
        tail_time(left, schedule.stages, schedule.sharers)) {
      schedule.sharers = sharers;
    }
  }
  schedule.clusters = tiles < clusters ? schedule.sharers : clusters;
  return schedule;
}

}  // namespace blockscale::cuda::fold
