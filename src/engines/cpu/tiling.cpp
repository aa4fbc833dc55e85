#include "engines/cpu/tiling.hpp"

#include <unistd.h>

#include <algorithm>

namespace blockscale::cpu {
namespace {

constexpr int kMostStripRows = 2048;
// Their scales are read again, and should still be in the second cache.
constexpr int kMostStreamedRows = 512;
// Below this many multiply-adds a task is not worth a thread.
constexpr double kSmallestTask = 1 << 20;

int64_t strip_row_bytes(const Microkernel& kernel) {
  return int64_t{sizeof(Word)} * words_for(kernel.panel_packing, kernel.strip_depth);
}

}  // namespace

int64_t panel_bytes() {
  static const int64_t cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return std::clamp<int64_t>(cache / 2, 256 << 10, 512 << 10);
}

Tiling largest_tile(const Route& route, int64_t panel_bytes) {
  const auto panel_rows = static_cast<int>(std::clamp<int64_t>(
      2 * panel_bytes / strip_row_bytes(*route.kernel) / kColumnStep * kColumnStep, kColumnStep,
      kSpanLength));
  const auto strip_rows =
      static_cast<int>(std::min(route.kernel->most_sums / panel_rows / kColumnStep * kColumnStep,
                                route.streams ? kMostStreamedRows : kMostStripRows));
  return route.is_turned ? Tiling{panel_rows, strip_rows} : Tiling{strip_rows, panel_rows};
}

Tiling choose_tiling(Tiling largest, int64_t batches, int64_t m, int64_t n, int64_t k,
                     int threads) {
  int64_t down = ceil_div(m, largest.rows);
  int64_t across = ceil_div(n, largest.columns);
  const auto rows = [&] { return std::min(m, round_up(ceil_div(m, down), kColumnStep / 2)); };
  const auto columns = [&] { return round_up(ceil_div(n, across), kColumnStep); };
  // The threads' time, counting each round of tasks as whole tiles, is near the least possible.
  const auto is_balanced = [&] {
    const int64_t tasks = batches * ceil_div(m, rows()) * ceil_div(n, columns());
    return static_cast<double>(round_up(tasks, threads)) *
               static_cast<double>(rows() * columns()) <=
           1.1 * static_cast<double>(batches * m * round_up(n, kColumnStep));
  };
  // Few rows still pay for reading b, as if there were about 4 more.
  const auto work = [&] {
    return static_cast<double>((rows() + 4) * columns()) * static_cast<double>(k);
  };
  while (!is_balanced() && work() > 2 * kSmallestTask && std::max(rows(), columns()) > kColumnStep)
    ++(rows() > columns() ? down : across);
  return {static_cast<int>(rows()), static_cast<int>(columns())};
}

int64_t panel_depth(const Microkernel& kernel, int rows, int64_t panel_bytes) {
  const int64_t strips = panel_bytes / (round_up(rows, kernel.lanes) * strip_row_bytes(kernel));
  return std::max<int64_t>(strips, 1) * kernel.strip_depth;
}

}  // namespace blockscale::cpu
