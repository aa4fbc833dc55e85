#include "engines/cuda/fused/tiling.hpp"

#include <cmath>
#include <cstdlib>

namespace blockscale::cuda::fused {
namespace {

// Microseconds on an H100. Other GPUs are taken to keep its proportions.
constexpr double kStart = 3.0;
constexpr double kStageForEachBit = 0.185;  // To read the weights from memory.
constexpr double kStageForEachToken = 0.0098;
constexpr double kSplitForEachToken = 0.05;

double stage_time(const Extents& extents, double tokens, bool has_wgmma) {
  return std::max(kStageForEachBit * extents.weight_bits,
                  kStageForEachToken * tokens * (has_wgmma ? 1 : 2));
}

// Of the batches that have rows, if those are spread at random.
double typical_rows(const Extents& extents) {
  if (!extents.is_grouped) return static_cast<double>(extents.m);
  const double mean = static_cast<double>(extents.m) / static_cast<double>(extents.batches);
  return std::min(mean + 3 * std::sqrt(mean) + 1, static_cast<double>(extents.m));
}

int env(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : otherwise;
}

}  // namespace

Tiling choose_tiling(const Extents& extents, const DeviceInfo& device, bool has_wgmma) {
  Tiling tiling;
  tiling.weights = static_cast<int>(extents.n);
  tiling.stages = static_cast<int>(ceil_div(extents.k, kStageDepth));
  tiling.blocks = device.multiprocessors;
  const int table_bytes = group_table_bytes(extents.is_grouped ? extents.batches : 0);
  const auto ring_size = [&](int tokens) {
    // The kernel that adds split tiles starts beside a narrow one, with a table of its own.
    const int spare = tokens <= kNarrowTokens && has_wgmma ? table_bytes + 4096 : 0;
    return std::min(env("X_RING", kMostRingSize),
                    (device.shared_bytes - kControlBytes - table_bytes - spare) /
                        stage_bytes(extents.weight_bits, tokens));
  };
  int widest = env("X_WIDE", has_wgmma ? kWideTokens : kNarrowTokens);
  while (widest > 0 && ring_size(widest) < 2) widest -= kTokenStep;
  if (widest == 0) return tiling;

  const auto rows = static_cast<int64_t>(typical_rows(extents));
  const int64_t even = round_up(ceil_div(rows, ceil_div(rows, widest)), kTokenStep);
  tiling.tokens = static_cast<int>(extents.is_grouped && rows > widest ? widest : even);
  tiling.ring_size = ring_size(tiling.tokens);
  tiling.shared_bytes = kControlBytes + table_bytes +
                        tiling.ring_size * stage_bytes(extents.weight_bits, tiling.tokens);
  tiling.split_cost = static_cast<float>(kSplitForEachToken * tiling.tokens /
                                         stage_time(extents, tiling.tokens, has_wgmma)) *
                      env("X_SPLIT", 100) / 100;
  return tiling;
}

int64_t most_tiles(const Extents& extents, const Tiling& tiling) {
  const int64_t down = extents.is_grouped
                           ? extents.m / tiling.tokens + std::min(extents.batches, extents.m)
                           : extents.batches * ceil_div(extents.m, tiling.tokens);
  return down * tiling.weight_tiles();
}

double expected_microseconds(const Extents& extents, const Tiling& tiling, bool has_wgmma) {
  const Schedule schedule = tiling.schedule(static_cast<int>(most_tiles(extents, tiling)));
  const int rounds = schedule.whole_tiles / tiling.blocks;
  const double stages = static_cast<double>(rounds) * tiling.stages +
                        tiling.tail_time(schedule.shared_stages / tiling.stages, schedule.sharers);
  const double tokens = static_cast<double>(round_up(extents.m, kTokenStep)) /
                        static_cast<double>(ceil_div(extents.m, tiling.tokens));
  return kStart + stages * stage_time(extents, tokens, has_wgmma);
}

}  // namespace blockscale::cuda::fused
