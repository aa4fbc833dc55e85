#include "engines/cuda/fold/schedule.hpp"

#include <algorithm>

namespace blockscale::cuda::fold {
namespace {

// Microseconds on an H100, for one thread block.
struct Costs {
  double stage;
  double hand_over;  // Writing a tile's sums to memory.
  double take_over;  // Reading them back.
  double results;
};

Costs costs_of(const MatmulProblem& problem, int part_width) {
  const double share = static_cast<double>(part_width) / kPartTokens;
  const bool reads_weights_once = problem.m() <= int64_t{kParts} * part_width;
  const double least =
      reads_weights_once && problem.b.data.type != DataType::FP4_E2M1 ? 0.72 : 0.52;
  return {std::max(0.27 + 0.53 * share, least), 1 + 1.7 * share, 0.6 + 1.3 * share, 0.5 + share};
}

// Clusters at different places along K share less of L2.
constexpr double kSkewPenalty = 1.1;

// Of the tiles that are left after the last whole round.
double tail_time(const Costs& costs, int tiles, int stages, int sharers) {
  if (sharers == tiles) return tiles == 0 ? 0 : stages * costs.stage;
  const auto own = static_cast<double>(ceil_div(int64_t{tiles} * stages, sharers));
  const bool is_even = sharers % tiles == 0;
  const int others = sharers / tiles + (is_even ? -1 : 1);
  return own * costs.stage * (is_even ? 1 : kSkewPenalty) + costs.hand_over +
         others * costs.take_over;
}

Tiling tiling_of(const MatmulProblem& problem, int clusters, int part_width) {
  const Costs costs = costs_of(problem, part_width);
  Schedule schedule;
  schedule.token_tiles = static_cast<int>(ceil_div(problem.m(), int64_t{kParts} * part_width));
  schedule.weight_tiles =
      static_cast<int>(ceil_div(problem.n(), int64_t{kClusterSize} * kTileWeights));
  schedule.stages = static_cast<int>(ceil_div(problem.k, kStageDepth));
  const auto tiles =
      static_cast<int>(problem.shape.batches() * schedule.token_tiles * schedule.weight_tiles);
  const int left = tiles % clusters;
  schedule.whole_tiles = tiles - left;
  schedule.shared_stages = left * schedule.stages;
  schedule.sharers = left;
  const auto tail = [&](int sharers) { return tail_time(costs, left, schedule.stages, sharers); };
  for (int sharers = left + 1; sharers <= std::min(clusters, schedule.shared_stages); ++sharers) {
    if (tail(sharers) < tail(schedule.sharers)) schedule.sharers = sharers;
  }
  schedule.clusters = tiles < clusters ? schedule.sharers : clusters;
  const int rounds = tiles / clusters;
  return {part_width, schedule,
          rounds * (schedule.stages * costs.stage + costs.results) + tail(schedule.sharers) +
              (left == 0 ? 0 : costs.results)};
}

}  // namespace

bool can_count(const MatmulProblem& problem) {
  const int64_t batches = problem.shape.batches();
  const int64_t tiles =
      batches * ceil_div(problem.m(), kTileTokens) * ceil_div(problem.n(), kTileWeights);
  const int64_t rows =
      std::max(batches * (std::max(problem.m(), problem.n()) + 3), problem.b_table.rows);
  return std::max(rows, tiles) <= kMostRows && problem.k <= kMostDepth;
}

Tiling choose_tiling(const MatmulProblem& problem, int clusters) {
  Tiling best = tiling_of(problem, clusters, kPartTokens);
  // Among many rounds the widest tiles win, and narrower ones could be too many to count.
  if (!has_narrow_parts(problem.a.data.type) || best.schedule.whole_tiles > 64 * clusters)
    return best;
  for (const int width : kPartWidths) {
    const Tiling tiling = tiling_of(problem, clusters, width);
    if (tiling.microseconds < best.microseconds) best = tiling;
  }
  return best;
}

}  // namespace blockscale::cuda::fold
