#include "engines/cpu/tiling.hpp"

#include <algorithm>

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {
namespace {

// Each task packs its own operands, so tiles are large to keep that cheap next to the products.
constexpr int64_t kMaxRows = 1024;
// The packed block of b stays in a 1 MiB L2 cache, beside a's rows and c's.
constexpr int64_t kBlockWords = int64_t{128} * 1024;
constexpr int64_t kMaxWords = 1024;
// Below this many multiply-adds a task is not worth a thread.
constexpr double kSmallestTask = 1 << 19;

}  // namespace

Tiling choose_tiling(int64_t batches, int64_t m, int64_t n, int64_t k, int threads) {
  // With few rows the time goes into reading b, which is fastest in long runs of few columns.
  const int64_t widest = std::min<int64_t>(round_up(8 * m, kColumnStep), kSpanLength);
  int64_t down = ceil_div(m, kMaxRows);
  int64_t across = ceil_div(n, widest);
  const auto rows = [&] { return ceil_div(m, down); };
  const auto columns = [&] { return round_up(ceil_div(n, across), kColumnStep); };
  const auto is_balanced = [&] {
    const int64_t tasks = batches * ceil_div(m, rows()) * ceil_div(n, columns());
    return round_up(tasks, threads) - tasks <= tasks / 8;
  };
  // Few rows still pay for packing b, as if there were about 16.
  const auto work = [&] {
    return static_cast<double>((rows() + 16) * columns()) * static_cast<double>(k);
  };
  while (!is_balanced() && work() > 2 * kSmallestTask &&
         std::max(rows(), columns()) > kColumnStep) {
    ++(rows() > columns() ? down : across);
  }
  // The depth follows from the shape alone, so the sums do not depend on the thread count.
  const int64_t words = std::min(kBlockWords / widest / 64 * 64, kMaxWords);
  return {static_cast<int>(rows()), static_cast<int>(columns()), static_cast<int>(words)};
}

}  // namespace blockscale::cpu
