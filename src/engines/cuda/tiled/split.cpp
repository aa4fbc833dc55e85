#include "engines/cuda/tiled/split.hpp"

#include <algorithm>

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
  Cost tile;
  Cost step;
  Cost cluster;
  double cluster_sum;  // For each sum of each part.
  double least;        // For the operands' bytes.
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
                  std::max(time_of(costs.step) * static_cast<double>(each), costs.least);
    const double sums = static_cast<double>(parts) * results;
    if (is_cluster) time += time_of(costs.cluster) + costs.cluster_sum * sums;
    if (parts > 1 && !is_cluster) time += finish + 3.4e-6 * sums;
    if (wanted == 1 || time < best.microseconds)
      best = {tiles,      static_cast<int>(parts), static_cast<int>(each * kTile),
              is_cluster, costs.resident_blocks,   time};
  }
  return best;
}

}  // namespace

Split split_direct(const MatmulProblem& problem, const DeviceInfo& device) {
  const auto [a, b] = direct_sheets(problem);
  const int unaligned = (a.is_packed ? 0 : 1) + (b.is_packed ? 0 : 1);
  const int columns = (a.has_column_factors ? 1 : 0) + (b.has_column_factors ? 1 : 0);
  const double decoding = 0.19 + 0.3 * (a.terms + b.terms - 2) + 0.23 * unaligned + 0.049 * columns;
  return fastest_split(problem, device, most_tiles(problem),
                       {kResidentBlocks, {2.3, 0.31}, {1.2, decoding}, {0.82, 0.28}, 2.6e-6, 0});
}

Split split_widened(const MatmulProblem& problem, const DeviceInfo& device) {
  const int64_t tiles =
      problem.shape.batches() * ceil_div(problem.m(), kWideTile) * ceil_div(problem.n(), kWideTile);
  const auto products = static_cast<double>(term_pairs(widened_sheets(problem)).size());
  const double bytes = 2 *
                       static_cast<double>(problem.shape.batches() * (problem.m() + problem.n())) *
                       static_cast<double>(problem.k);
  const ResultTarget& target = problem.c_target;
  // A multiprocessor's way in from L2 is the limit, so a step costs by its boxes.
  const double boxes = (problem.m() > kTile ? 2 : 1) + (problem.n() > kTile ? 2 : 1);
  const double step = (0.02 + 0.11 * boxes) * products;
  const double least = 3.8e-7 * bytes * products;
  const Split shared = fastest_split(problem, device, tiles,
                                     {kResidentBlocks,
                                      {0.72 * boxes, 0.067},
                                      {0.12 * products, 0.99 * step},
                                      {1.6, 0.19},
                                      1.6e-6,
                                      least});
  const Split alone = fastest_split(problem, device, tiles,
                                    {1, {0.81 * boxes, 0}, {0, step}, {2.1, 0}, 1.4e-6, least});
  Split split = alone.microseconds < shared.microseconds ? alone : shared;
  const int bits = bit_width(target.is_present() ? target.codes.type : problem.c.type);
  split.microseconds += 3.6e-7 * static_cast<double>(problem.shape.volume()) * bits / 8;
  return split;
}

}  // namespace blockscale::cuda::tiled
