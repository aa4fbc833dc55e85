#include "engines/cuda/tiled/split.hpp"

#include <algorithm>
#include <cmath>

namespace blockscale::cuda::tiled {
namespace {

// In microseconds. Each wave of blocks waits out its latencies, and each of a multiprocessor's
// blocks takes its share of the units.
struct Cost {
  double wave;
  double block;
};

struct Costs {
  int resident_blocks;
  int tile_columns;
  Cost tile;
  Cost step;
  Cost cluster;
  double cluster_sum;  // For each sum of each part.
  double least;        // For the operands' bytes. Steps slow down as they come near it.
};

Split fastest_split(const MatmulProblem& problem, const DeviceInfo& device, int64_t tiles,
                    const Costs& costs) {
  const int64_t steps = ceil_div(problem.k, kTile);
  const int64_t most_parts =
      problem.is_grouped()
          ? 1
          : std::clamp<int64_t>(int64_t{8} * device.multiprocessors / tiles, 1, steps);
  const auto results = static_cast<double>(problem.shape.volume());
  const double finish = problem.c_target.is_present() ? 4.7 : 3.8;
  Split best{};
  for (int64_t wanted = 1; wanted <= most_parts; ++wanted) {
    const int64_t each = ceil_div(steps, wanted);
    const int64_t parts = ceil_div(steps, each);
    const bool is_cluster =
        device.compute_capability == kHopper && parts > 1 && parts <= kMostClusterSize;
    // Clusters leave some multiprocessors over.
    const int64_t usable = is_cluster ? std::max<int64_t>(device.clusters.at(parts - 1), 1) * parts
                                      : device.multiprocessors;
    const auto time_of = [&](const Cost& cost) {
      return cost.wave *
                 static_cast<double>(ceil_div(tiles * parts, costs.resident_blocks * usable)) +
             cost.block * static_cast<double>(ceil_div(tiles * parts, usable));
    };
    double time = time_of(costs.tile) +
                  std::hypot(time_of(costs.step) * static_cast<double>(each), costs.least);
    const double sums = static_cast<double>(parts) * results;
    if (is_cluster) time += time_of(costs.cluster) + costs.cluster_sum * sums;
    if (parts > 1 && !is_cluster) time += finish + 3.4e-6 * sums;
    if (wanted == 1 || time < best.microseconds)
      best = {tiles,      static_cast<int>(parts), static_cast<int>(each * kTile),
              is_cluster, costs.resident_blocks,   costs.tile_columns,
              time};
  }
  return best;
}

}  // namespace

Split split_direct(const MatmulProblem& problem, const DeviceInfo& device) {
  const auto [a, b] = direct_sheets(problem);
  const int unaligned = (a.is_packed ? 0 : 1) + (b.is_packed ? 0 : 1);
  const int columns = (a.has_column_factors ? 1 : 0) + (b.has_column_factors ? 1 : 0);
  const double decoding = 0.19 + 0.3 * (a.terms + b.terms - 2) + 0.23 * unaligned + 0.049 * columns;
  return fastest_split(
      problem, device, most_tiles(problem),
      {kResidentBlocks, kTile, {2.3, 0.31}, {1.2, decoding}, {0.82, 0.28}, 2.6e-6, 0});
}

Split split_widened(const MatmulProblem& problem, const DeviceInfo& device) {
  const Sheets sheets = widened_sheets(problem);
  const auto products = static_cast<double>(term_pairs(sheets).size());
  const double scaling = sheets[0].defers_scales || sheets[1].defers_scales ? 0.05 : 0;
  const double bytes = 2 *
                       static_cast<double>(problem.shape.batches() * (problem.m() + problem.n())) *
                       static_cast<double>(problem.k);
  const auto split_with = [&](int resident_blocks, int across) {
    const int columns = across * kTile;
    const int64_t tiles =
        problem.shape.batches() * ceil_div(problem.m(), kWideTile) * ceil_div(problem.n(), columns);
    const auto boxes =
        static_cast<double>(std::min<int64_t>(ceil_div(problem.m(), kTile), kWideTiles) +
                            std::min<int64_t>(ceil_div(problem.n(), kTile), across));
    const double step =
        products * (across == kWidestTiles ? 0.56 : 0.017 + 0.077 * boxes + scaling);
    // Memory gives each operand once, and L2 each tile's boxes.
    const double from_l2 = 9e-4 * boxes * static_cast<double>(tiles * ceil_div(problem.k, kTile));
    const double least = products * std::max(3.4e-7 * bytes, from_l2);
    return fastest_split(problem, device, tiles,
                         resident_blocks == 1
                             ? Costs{1, columns, {0.8 * boxes, 0}, {0, step}, {1.8, 0}, 7e-7, least}
                             : Costs{resident_blocks,
                                     columns,
                                     {0.88 * boxes, 0},
                                     {0.1 * products, step},
                                     {1.2, 0.1},
                                     7e-7,
                                     least});
  };
  Split best = split_with(kResidentBlocks, kWideTiles);
  for (const int across : {kWideTiles, kWidestTiles}) {
    const Split alone = split_with(1, across);
    if (alone.microseconds < best.microseconds) best = alone;
    if (problem.n() <= kWideTile) break;
  }
  const ResultTarget& target = problem.c_target;
  const int bits = bit_width(target.is_present() ? target.codes.type : problem.c.type);
  best.microseconds += 3.6e-7 * static_cast<double>(problem.shape.volume()) * bits / 8;
  return best;
}

}  // namespace blockscale::cuda::tiled
