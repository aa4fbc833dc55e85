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
  Cost tile;
  Cost step;
  Cost cluster;
  double cluster_sum;  // For each sum of each part.
  double least;        // For the operands' bytes.
};

Split fastest_split(const MatmulProblem& problem, const DeviceInfo& device, int64_t tiles,
                    const Costs& costs) {
  const int64_t steps = ceil_div(problem.k, kTile);
  const int64_t slots = int64_t{kResidentBlocks} * device.multiprocessors;
  const int64_t most_parts =
      problem.is_grouped() ? 1 : std::clamp<int64_t>(4 * slots / tiles, 1, steps);
  const auto results = static_cast<double>(problem.shape.volume());
  const double finish = problem.c_target.is_present() ? 6 : 5;
  Split best{};
  for (int64_t wanted = 1; wanted <= most_parts; ++wanted) {
    const int64_t each = ceil_div(steps, wanted);
    const int64_t parts = ceil_div(steps, each);
    const auto time_of = [&](const Cost& cost) {
      return cost.wave * static_cast<double>(ceil_div(tiles * parts, slots)) +
             cost.block * static_cast<double>(ceil_div(tiles * parts, device.multiprocessors));
    };
    const bool is_cluster =
        device.compute_capability == kHopper && parts > 1 && parts <= kMostClusterSize;
    double time = time_of(costs.tile) +
                  std::max(time_of(costs.step) * static_cast<double>(each), costs.least);
    const double sums = static_cast<double>(parts) * results;
    if (is_cluster) time += time_of(costs.cluster) + costs.cluster_sum * sums;
    if (parts > 1 && !is_cluster) time += finish + 3e-6 * sums;
    if (wanted == 1 || time < best.microseconds)
      best = {tiles, static_cast<int>(parts), static_cast<int>(each * kTile), is_cluster, time};
  }
  return best;
}

}  // namespace

std::array<Sheet, 2> sheets_of(const MatmulProblem& problem) {
  const auto both = [&](int tile_rows) {
    return std::array{
        sheet_of(problem.a, operand_shape(problem, problem.a, problem.m()), tile_rows),
        sheet_of(problem.b, operand_shape(problem, problem.b, problem.n()), tile_rows)};
  };
  // With one irregular operand both go through the general reader, which applies whole scales.
  const std::array<Sheet, 2> sheets = both(kWideTile);
  return sheets[0].is_regular && sheets[1].is_regular ? sheets : both(0);
}

Split split_direct(const MatmulProblem& problem, const DeviceInfo& device) {
  const auto [a, b] = sheets_of(problem);
  const int unaligned = (a.is_packed ? 0 : 1) + (b.is_packed ? 0 : 1);
  const double decoding = 0.28 + 0.21 * (a.terms + b.terms - 2) + 0.11 * unaligned;
  return fastest_split(problem, device, most_tiles(problem),
                       {{2.7, 0.3}, {1.2, decoding}, {0, 1.6}, 1.8e-6, 0});
}

Split split_widened(const MatmulProblem& problem, const DeviceInfo& device) {
  const auto [a, b] = sheets_of(problem);
  const int64_t tiles =
      problem.shape.batches() * ceil_div(problem.m(), kWideTile) * ceil_div(problem.n(), kWideTile);
  const auto products = static_cast<double>(term_pairs(a.terms, b.terms).size());
  const double bytes = 2 *
                       static_cast<double>(problem.shape.batches() * (problem.m() + problem.n())) *
                       static_cast<double>(problem.k);
  const ResultTarget& target = problem.c_target;
  // A multiprocessor's way in from L2 is the limit, so a step costs by its boxes.
  const double boxes = (problem.m() > kTile ? 2 : 1) + (problem.n() > kTile ? 2 : 1);
  const double start = 0.72 * boxes + (a.defers_global || b.defers_global ? 1.7 : 0);
  const Cost step{0, (0.06 + 0.14 * boxes) * products};
  Split split = fastest_split(problem, device, tiles,
                              {{start, 0}, step, {0, 2.2}, 9e-7, 3.7e-7 * bytes * products});
  const int bits = bit_width(target.is_present() ? target.codes.type : problem.c.type);
  split.microseconds += 3e-7 * static_cast<double>(problem.shape.volume()) * bits / 8;
  return split;
}

}  // namespace blockscale::cuda::tiled
