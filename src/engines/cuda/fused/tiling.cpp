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
  double start;       // And end.
  Linear stage;       // Of 4-bit weights that are in L2.
  double wide_codes;  // A stage of other weights takes this many times as long.
  Linear result;      // Storing a tile.
  Linear split;       // Every block storing partial sums instead, and adding them.
};

Costs costs_of(Flavour flavour) {
  switch (flavour) {
    case kFew:
      return {2.2, {0.68, 0.016}, 1.06, {0, 0.01}, {1.7, 0.1}};
    case kNarrow:
      return {3, {0.8, 0.0056}, 1.2, {0, 0.006}, {1.5, 0.08}};
    case kWide:
      return {3.4, {1.18, 0.0029}, 1.17, {0, 0.015}, {4.2, 0.057}};
    case kPaired:
      return {0.5, {0.69, 0.0023}, 1.1, {0, 0.022}, {3, 0.05}};
    case kSingle:
      return {2.6, {0.93, 0.0045}, 1.12, {0, 0.039}, {1.2, 0.026}};
    default:
      return {8, {0.8, 0.02}, 1.06, {0.4, 0.01}, {2, 0.05}};
  }
}

double working_time(const Extents& extents, Flavour flavour, double tokens) {
  const Costs costs = costs_of(flavour);
  return costs.stage.at(tokens) * (extents.weight_bits > 4 ? costs.wide_codes : 1);
}

double reading_time(const Extents& extents) {
  return static_cast<double>(extents.n * extents.k) * (extents.weight_bits + 0.25) / 8 / 2.95e6;
}

double stage_time(const Extents& extents, const Tiling& tiling, double tokens) {
  constexpr double kReadingEachBit = 0.195;
  const bool reads_weights_once = extents.is_grouped || extents.m <= tiling.tokens;
  const double reading = kReadingEachBit * extents.weight_bits / tile_blocks(tiling.flavour);
  // A ring of two cannot hide the loads.
  return std::max(reads_weights_once ? reading : 0, working_time(extents, tiling.flavour, tokens) *
                                                        (tiling.ring_size == 2 ? 1.07 : 1));
}

// What few groups will pass, if rows go to them at random.
int64_t typical_rows(const Extents& extents) {
  if (!extents.is_grouped) return extents.m;
  const double mean = static_cast<double>(extents.m) / static_cast<double>(extents.batches);
  return std::min(static_cast<int64_t>(mean + 2.5 * std::sqrt(mean) + 1), extents.m);
}

// The narrowest tiles that need no more of them than tiles of `widest` do.
int even_tokens(int64_t rows, int widest) {
  return static_cast<int>(round_up(ceil_div(rows, ceil_div(rows, widest)), kTokenStep));
}

Tiling blank_tiling(const Extents& extents, Flavour flavour, int box_weights, int clusters) {
  return {.flavour = flavour,
          .weights = static_cast<int>(extents.n),
          .stages = static_cast<int>(ceil_div(extents.k, kStageDepth)),
          .box_weights = box_weights,
          .cluster_size = tile_blocks(flavour),
          .clusters = clusters};
}

// Sets the tokens, and gives the rings up to `most` stages each in `room` bytes.
void fit_rings(Tiling& tiling, const Extents& extents, int tokens, int room,
               int most = kMostRingSize) {
  const int row_bytes = stage_row_bytes(extents.weight_bits);
  tiling.tokens = tokens;
  tiling.stage_bytes =
      tokens * kStageDepth * 2 +
      (tiling.flavour == kSingle ? tiling.box_weights * row_bytes
                                 : block_weights(tiling.flavour) * (row_bytes + kScaleRowBytes));
  const int each = tiling.rings * tiling.stage_bytes;
  tiling.ring_size = std::min((room - kControlBytes) / each, most);
  tiling.shared_bytes = kControlBytes + tiling.ring_size * each;
}

Tiling tiling_of(const Extents& extents, const DeviceInfo& device, Flavour flavour, int widest) {
  Tiling tiling = blank_tiling(extents, flavour, block_weights(flavour),
                               device.multiprocessors / tile_blocks(flavour));
  const int table_bytes = group_table_bytes(extents.is_grouped ? extents.batches : 0);
  // The kernel that adds split tiles starts beside the narrow ones, with a table of its own.
  const int spare = flavour == kFew || flavour == kNarrow ? table_bytes + 4096 : 0;
  const int64_t rows = typical_rows(extents);
  for (; tiling.ring_size < 2 && widest > 0; widest -= kTokenStep) {
    const int tokens = extents.is_grouped && rows > widest ? widest : even_tokens(rows, widest);
    fit_rings(tiling, extents, std::max(tokens, flavour == kPaired ? 128 : 0),
              device.shared_bytes - table_bytes - spare);
  }
  tiling.shared_bytes += table_bytes;
  const Linear split = costs_of(flavour).split;
  const double stage = stage_time(extents, tiling, tiling.tokens);
  // A grouped problem always has the later kernel.
  tiling.split_start = extents.is_grouped ? 0 : static_cast<float>(split.fixed / stage);
  tiling.split_cost = static_cast<float>(split.each_token * tiling.tokens / stage);
  return tiling;
}

double tiled_time(const Extents& extents, const Tiling& tiling) {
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

Tiling thin_tiling(const Extents& extents, const DeviceInfo& device) {
  Tiling tiling = blank_tiling(extents, kThin, kStripWeights, device.multiprocessors);
  tiling.rings = kThinWarps;
  fit_rings(tiling, extents, extents.m <= 8 ? 8 : most_tokens(kThin), device.shared_bytes, 3);
  return tiling;
}

double share_stages(const Tiling& tiling) {
  return static_cast<double>(ceil_div(tiling.stages, int64_t{tiling.rings} * tiling.cluster_size));
}

double thin_time(const Extents& extents, const Tiling& tiling) {
  const int64_t strips = ceil_div(ceil_div(extents.n, kStripWeights), tiling.clusters);
  const auto tiles = static_cast<double>(ceil_div(strips * kStripWeights, block_weights(kThin)));
  const double round =
      (0.43 * tiles + 0.32 * static_cast<double>(strips)) * (tiling.tokens == 8 ? 0.9 : 1);
  return std::max(2 + 1.6 * tiles + share_stages(tiling) * round,
                  3.6 + tiles + reading_time(extents));
}

int64_t single_tiles(const Extents& extents, const Tiling& tiling) {
  return token_tiles(extents, tiling) * ceil_div(extents.n, tiling.box_weights);
}

// Calls visit(tiling) for each that fits.
template <class Visit>
void for_each_single_tiling(const Extents& extents, const DeviceInfo& device, int tokens,
                            const Visit& visit) {
  constexpr int kMostWaves = 4;
  const int sum_bytes = kTileWeights / kColumnWeights * tokens * kSumRowFloats * 4;
  for (const int rings : {1, 2, 4}) {
    for (int size = 1; size <= kMostClusterSize; ++size) {
      Tiling tiling =
          blank_tiling(extents, kSingle, kTileWeights / rings, device.clusters.at(size - 1));
      tiling.rings = rings;
      tiling.cluster_size = size;
      fit_rings(tiling, extents, tokens, device.shared_bytes);
      tiling.shared_bytes = std::max(tiling.shared_bytes, kControlBytes + sum_bytes);
      if (tiling.ring_size >= 2 && rings * size <= tiling.stages &&
          share_stages(tiling) <= extents.slice_stages &&
          single_tiles(extents, tiling) <= int64_t{kMostWaves} * tiling.clusters)
        visit(tiling);
    }
  }
}

double single_time(const Extents& extents, const Tiling& tiling) {
  constexpr double kL2Bytes = 6.6e6;
  const int64_t tiles = single_tiles(extents, tiling);
  const auto waves = static_cast<double>(ceil_div(tiles, tiling.clusters));
  const double blocks = static_cast<double>(tiles * tiling.cluster_size) / waves;
  const double round = std::max(working_time(extents, kSingle, tiling.tokens),
                                blocks * tiling.rings * tiling.stage_bytes / kL2Bytes);
  const Costs costs = costs_of(kSingle);
  const double ends = costs.start + costs.result.at(tiling.tokens) +
                      costs.split.at(tiling.tokens) * (1 - 1.0 / tiling.cluster_size);
  const double reading = reading_time(extents);
  return waves * ends + std::min(reading, 1.7) +
         std::max(waves * share_stages(tiling) * round, reading);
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
  const Flavour first = std::min(best, rows <= most_tokens(kFew) ? kFew : kNarrow);
  Tiling chosen = tiling_of(extents, device, first, most_tokens(first));
  // How many tiles a grouped problem has is not known here, so the typical group decides.
  const auto consider = [&](const Tiling& tiling) {
    if (extents.is_grouped ||
        expected_microseconds(extents, tiling) < expected_microseconds(extents, chosen))
      chosen = tiling;
  };
  if (best >= kWide && rows > most_tokens(kNarrow))
    consider(tiling_of(extents, device, kWide, most_tokens(kWide)));
  if (best >= kPaired && rows > most_tokens(kWide)) {
    // Past the usual width a ring loses a stage. That pays where a group then needs one tile.
    const bool widens = extents.m <= extents.batches * most_tokens(kPaired);
    const int most = !extents.is_grouped || widens ? most_tokens(kPaired) : kUsualPairedTokens;
    for (int widest = extents.is_grouped ? most : most_tokens(kWide); widest <= most;
         widest += kTokenStep)
      consider(tiling_of(extents, device, kPaired, widest));
  }
  if (!extents.is_one_matrix) return chosen;
  if (const Tiling thin = thin_tiling(extents, device); rows <= thin.tokens && thin.ring_size >= 2)
    consider(thin);
  // Narrower tiles are no faster.
  constexpr int kLeast = 32;
  for (int tokens = kLeast; best >= kSingle && tokens <= most_tokens(kSingle);
       tokens += kTokenStep) {
    if (tokens == std::max(even_tokens(rows, tokens), kLeast))
      for_each_single_tiling(extents, device, tokens, consider);
  }
  return chosen;
}

int64_t token_tiles(const Extents& extents, const Tiling& tiling) {
  return extents.is_grouped ? extents.m / tiling.tokens + std::min(extents.batches, extents.m)
                            : extents.batches * ceil_div(extents.m, tiling.tokens);
}

int quantizing_run(const Tiling& tiling, bool is_gated) {
  constexpr double kKernelStages = 4;  // Of one strip.
  const int run = is_gated ? 4 : 2;
  const int64_t most = ceil_div(ceil_div(tiling.weights, kStripWeights), tiling.clusters);
  const auto more = static_cast<double>(round_up(most, run) - most);
  return more * share_stages(tiling) <= kKernelStages ? run : 0;
}

double expected_microseconds(const Extents& extents, const Tiling& tiling) {
  if (tiling.flavour == kThin) return thin_time(extents, tiling);
  return tiling.flavour == kSingle ? single_time(extents, tiling) : tiled_time(extents, tiling);
}

}  // namespace blockscale::cuda::fused
