#include "engines/cpu/tiling.hpp"

#include <unistd.h>

#include <algorithm>
#include <limits>

namespace blockscale::cpu {
namespace {

constexpr int kMostStripRows = 2048;
// Their scales are read again, and should still be in the second cache.
constexpr int kMostStreamedRows = 512;
// Below this many multiply-adds a task is not worth a thread.
constexpr double kSmallestTask = 1 << 20;

// Packing a value costs about as much as 8 multiply-adds.
double work_of(int64_t rows, int64_t columns, int64_t k) {
  return static_cast<double>(rows * columns + 8 * (rows + columns)) * static_cast<double>(k);
}

int64_t strip_row_bytes(const Microkernel& kernel) {
  return int64_t{sizeof(Word)} * words_for(kernel.panel_packing, kernel.strip_depth);
}

}  // namespace

int64_t panel_bytes() {
  static const int64_t cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return std::clamp<int64_t>(cache / 2, 256 << 10, 512 << 10);
}

Tiling largest_tile(const Route& route, int64_t m, int64_t n, int64_t k, int64_t panel_bytes) {
  const auto panel_rows = static_cast<int>(std::clamp<int64_t>(
      2 * panel_bytes / strip_row_bytes(*route.kernel) / kColumnStep * kColumnStep, kColumnStep,
      std::min<int64_t>(round_up(route.is_turned ? m : n, kColumnStep), kSpanLength)));
  // With a short K, packing costs less than sums that leave the second cache.
  const auto most_sums = static_cast<int>(
      std::min<int64_t>(route.kernel->most_sums, std::max<int64_t>(k * 1024, panel_bytes / 4)));
  const int strip_rows = std::min(most_sums / panel_rows / kColumnStep * kColumnStep,
                                  route.streams ? kMostStreamedRows : kMostStripRows);
  return route.is_turned ? Tiling{panel_rows, strip_rows} : Tiling{strip_rows, panel_rows};
}

int64_t part_depth(int64_t batches, int64_t m, int64_t n, int64_t k) {
  constexpr int64_t kEnoughTasks = 32;
  constexpr int64_t kSide = 128;
  constexpr int64_t kStep = 128;
  const int64_t tiles = batches * ceil_div(m, kSide) * ceil_div(n, kSide);
  const double worthwhile = work_of(std::min(m, kSide), std::min(n, kSide), k) / kSmallestTask;
  // Each part's sums pass through memory. The more tiles there are, the deeper it must be to pay.
  const int64_t most = std::min(kEnoughTasks, k / (kStep / 2)) / tiles;
  const auto parts = static_cast<int64_t>(
      std::clamp(worthwhile, 1., static_cast<double>(std::max<int64_t>(most, 1))));
  return std::min(k, round_up(ceil_div(k, parts), kStep));
}

Tiling choose_tiling(Tiling largest, int64_t batches, int64_t m, int64_t n, int64_t k,
                     int threads) {
  // Smaller tiles share out more evenly, but pack each operand more often.
  constexpr int64_t kPackingCost = 24;
  constexpr double kLeastGain = 1.03;
  int64_t down = ceil_div(m, largest.rows);
  int64_t across = ceil_div(n, largest.columns);
  Tiling best{};
  double least = std::numeric_limits<double>::infinity();
  while (true) {
    const int64_t rows = std::min(m, round_up(ceil_div(m, down), kColumnStep / 2));
    const int64_t columns = round_up(ceil_div(n, across), kColumnStep);
    const auto cost_of = [&](int64_t height, int64_t width) {
      return static_cast<double>(height) * static_cast<double>(width) +
             static_cast<double>(kPackingCost * height) *
                 static_cast<double>(ceil_div(width, columns)) +
             static_cast<double>(kPackingCost * width) *
                 static_cast<double>(ceil_div(height, rows));
    };
    const double all = static_cast<double>(batches) * cost_of(m, n);
    const int64_t tasks = batches * ceil_div(m, rows) * ceil_div(n, columns);
    const int64_t rounds = ceil_div(tasks, threads);
    const double time = cost_of(rows, std::min(columns, n)) +
                        static_cast<double>(rounds - 1) * all / static_cast<double>(tasks);
    if (kLeastGain * time < least) {
      least = time;
      best = {static_cast<int>(rows), static_cast<int>(columns)};
    }
    if (kLeastGain * all / threads >= least || work_of(rows, columns, k) <= 2 * kSmallestTask ||
        std::max(rows, columns) <= kColumnStep)
      return best;
    ++(rows > columns ? down : across);
  }
}

int64_t panel_depth(const Microkernel& kernel, int rows, int64_t panel_bytes) {
  const int64_t strips = panel_bytes / (round_up(rows, kernel.lanes) * strip_row_bytes(kernel));
  return std::max<int64_t>(strips, 1) * kernel.strip_depth;
}

}  // namespace blockscale::cpu
