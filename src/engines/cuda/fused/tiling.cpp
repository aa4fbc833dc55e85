#include "engines/cuda/fused/tiling.hpp"

#include <cmath>

namespace blockscale::cuda::fused {
namespace {

using enum Flavour;

// Times are microseconds on an H100. Other GPUs are taken to keep its proportions.
struct Linear {
  double fixed;
  double each_token;

  double at(double tokens) const { return fixed + each_token * tokens; }
};

struct Costs {
  double start;   // And end.
  Linear stage;   // With the weights in L2.
  Linear result;  // Storing a tile.
  Linear split;   // Every block storing partial sums instead, and adding them.
};

Costs costs_of(Flavour flavour) {
  switch (flavour) {
    case kFew:
      return {5, {0.69, 0.011}, {0.4, 0}, {0.5, 0.04}};
    case kNarrow:
      return {5, {0.9, 0.004}, {0.4, 0.01}, {1, 0.05}};
    case kWide:
      return {7, {0.8, 0.006}, {0.4, 0.02}, {3, 0.055}};
    case kPaired:
      return {12, {0.55, 0.0028}, {0.4, 0.01}, {0, 0.04}};
    default:
      return {8, {0.8, 0.02}, {0.4, 0.01}, {2, 0.05}};
  }
}

double stage_time(const Extents& extents, const Tiling& tiling, double tokens) {
  constexpr double kReadingEachBit = 0.195;
  const bool reads_weights_once = extents.is_grouped || extents.m <= tiling.tokens;
  const double reading = kReadingEachBit * extents.weight_bits / cluster_size(tiling.flavour);
  // A ring of two cannot hide the loads, and wider codes take longer to bring and to decode.
  const double working = costs_of(tiling.flavour).stage.at(tokens) *
                         (tiling.ring_size == 2 ? 1.07 : 1) * (extents.weight_bits > 4 ? 1.06 : 1);
  return std::max(reads_weights_once ? reading : 0, working);
}

// What few groups will pass, if rows go to them at random.
int64_t typical_rows(const Extents& extents) {
  if (!extents.is_grouped) return extents.m;
  const double mean = static_cast<double>(extents.m) / static_cast<double>(extents.batches);
  return std::min(static_cast<int64_t>(mean + 2.5 * std::sqrt(mean) + 1), extents.m);
}

Tiling tiling_of(const Extents& extents, const DeviceInfo& device, Flavour flavour) {
  Tiling tiling{.flavour = flavour,
                .weights = static_cast<int>(extents.n),
                .stages = static_cast<int>(ceil_div(extents.k, kStageDepth)),
                .clusters = device.multiprocessors / cluster_size(flavour)};
  const int table_bytes = group_table_bytes(extents.is_grouped ? extents.batches : 0);
  // The kernel that adds split tiles starts beside the narrow ones, with a table of its own.
  const int spare = flavour == kFew || flavour == kNarrow ? table_bytes + 4096 : 0;
  const auto bytes_of = [&](int tokens) {
    return stage_bytes(flavour, extents.weight_bits, tokens);
  };
  const auto ring_size = [&](int tokens) {
    const int room = device.shared_bytes - kControlBytes - table_bytes - spare;
    return std::min(room / bytes_of(tokens), kMostRingSize);
  };
  int widest = most_tokens(flavour);
  while (widest > kTokenStep && ring_size(widest) < 2) widest -= kTokenStep;

  const int64_t rows = typical_rows(extents);
  const int64_t even = round_up(ceil_div(rows, ceil_div(rows, widest)), kTokenStep);
  tiling.tokens = static_cast<int>(extents.is_grouped && rows > widest ? widest : even);
  if (flavour == kPaired) tiling.tokens = std::max(tiling.tokens, 128);
  tiling.ring_size = ring_size(tiling.tokens);
  tiling.shared_bytes = kControlBytes + table_bytes + tiling.ring_size * bytes_of(tiling.tokens);
  tiling.split_cost = static_cast<float>(costs_of(flavour).split.at(tiling.tokens) /
                                         stage_time(extents, tiling, tiling.tokens));
  return tiling;
}

Tiling thin_tiling(const Extents& extents, const DeviceInfo& device) {
  Tiling tiling{.flavour = kThin,
                .tokens = extents.m <= 8 ? 8 : most_tokens(kThin),
                .weights = static_cast<int>(extents.n),
                .stages = static_cast<int>(ceil_div(extents.k, kStageDepth)),
                .clusters = device.multiprocessors};
  const int fixed = kControlBytes;
  const int each = kThinWarps * stage_bytes(kThin, extents.weight_bits, tiling.tokens);
  tiling.ring_size = std::min((device.shared_bytes - fixed) / each, 3);
  tiling.shared_bytes = fixed + tiling.ring_size * each;
  return tiling;
}

double thin_time(const Extents& extents, const Tiling& tiling) {
  const int64_t strips = ceil_div(ceil_div(extents.n, kStripWeights), tiling.clusters);
  const auto tiles = static_cast<double>(ceil_div(strips * kStripWeights, block_weights(kThin)));
  const auto rounds = static_cast<double>(ceil_div(tiling.stages, kThinWarps));
  const double round =
      (0.43 * tiles + 0.32 * static_cast<double>(strips)) * (tiling.tokens == 8 ? 0.9 : 1);
  const double bytes =
      static_cast<double>(extents.n * extents.k) * (extents.weight_bits + 0.25) / 8;
  return std::max(2 + 1.6 * tiles + rounds * round, 3.6 + tiles + bytes / 2.95e6);
}

}  // namespace

bool can_count(const MatmulProblem& problem) {
  constexpr int64_t kMostRows = int64_t{1} << 27;
  constexpr int64_t kMostDepth = int64_t{1} << 23;
  const int64_t batches = problem.shape.batches();
  const int64_t rows = problem.is_grouped() ? problem.m() : batches * problem.m();
  return std::max({rows, batches, problem.n()}) <= kMostRows && problem.k <= kMostDepth &&
         (rows / kTokenStep + batches) * ceil_div(problem.n(), kTileWeights) <= kMostRows;
}

Tiling choose_tiling(const Extents& extents, const DeviceInfo& device, Flavour best) {
  const int64_t rows = typical_rows(extents);
  Tiling chosen = tiling_of(extents, device, std::min(best, rows <= 24 ? kFew : kNarrow));
  // How many tiles a grouped problem has is not known here, so the typical group decides.
  const auto consider = [&](const Tiling& tiling) {
    if (extents.is_grouped ||
        expected_microseconds(extents, tiling) < expected_microseconds(extents, chosen))
      chosen = tiling;
  };
  if (best >= kWide && rows > most_tokens(kNarrow)) consider(tiling_of(extents, device, kWide));
  if (best >= kPaired && rows > most_tokens(kWide)) consider(tiling_of(extents, device, kPaired));
  const Tiling thin = thin_tiling(extents, device);
  if (extents.is_one_matrix && rows <= thin.tokens && thin.ring_size >= 2) consider(thin);
  return chosen;
}

int64_t token_tiles(const Extents& extents, const Tiling& tiling) {
  return extents.is_grouped ? extents.m / tiling.tokens + std::min(extents.batches, extents.m)
                            : extents.batches * ceil_div(extents.m, tiling.tokens);
}

double expected_microseconds(const Extents& extents, const Tiling& tiling) {
  if (tiling.flavour == kThin) return thin_time(extents, tiling);
  const auto tiles = static_cast<int>(token_tiles(extents, tiling)) * tiling.weight_tiles();
  const int left = tiles % tiling.clusters;
  const int rounds = tiles / tiling.clusters;
  const double stages = static_cast<double>(rounds) * tiling.stages +
                        tiling.tail_time(left, std::max(tiling.schedule(tiles).sharers, left));
  const Costs costs = costs_of(tiling.flavour);
  // mma.sync takes tokens by eights.
  const auto tokens = static_cast<double>(std::min<int64_t>(
      uses_wgmma(tiling.flavour) ? tiling.tokens : round_up(extents.m, 8), tiling.tokens));
  return costs.start + stages * stage_time(extents, tiling, tokens) +
         (rounds + (left > 0 ? 1 : 0)) * costs.result.at(tiling.tokens);
}

}  // namespace blockscale::cuda::fused
