#include "engines/cuda/direct/tiling.hpp"

#include <algorithm>

#include "engines/cuda/kernels/sheet.hpp"
#include "engines/cuda/kernels/tiles.hpp"

namespace blockscale::cuda::direct {

Tiling choose_tiling(const MatmulProblem& problem, const DeviceInfo& device) {
  const int64_t tiles = most_tiles(problem);
  const int64_t steps = ceil_div(problem.k, kTile);
  const int64_t slots = int64_t{kResidentBlocks} * device.multiprocessors;
  const int64_t most_parts =
      problem.is_grouped() ? 1 : std::clamp<int64_t>(4 * slots / tiles, 1, steps);
  const int more_terms =
      term_count(problem.a, problem.shape) + term_count(problem.b, problem.shape) - 2;
  Tiling best{};
  for (int64_t wanted = 1; wanted <= most_parts; ++wanted) {
    const int64_t each = ceil_div(steps, wanted);
    const int64_t parts = ceil_div(steps, each);
    // Each wave of blocks waits out its latencies, and each block takes issue slots.
    const auto waves = static_cast<double>(ceil_div(tiles * parts, slots));
    const auto blocks = static_cast<double>(ceil_div(tiles * parts, device.multiprocessors));
    const double step = 1.2 * waves + (0.23 + 0.3 * more_terms) * blocks;
    double time = 0.3 + 2.1 * waves + 0.7 * blocks + step * static_cast<double>(each);
    if (parts > 1) time += 3.5 + 3.2e-6 * static_cast<double>(parts * problem.shape.volume());
    if (wanted == 1 || time < best.microseconds)
      best = {tiles, static_cast<int>(parts), static_cast<int>(each * kTile), time};
  }
  return best;
}

}  // namespace blockscale::cuda::direct
