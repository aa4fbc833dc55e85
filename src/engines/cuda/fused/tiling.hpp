// How the fused route cuts a problem into tiles, and deals them out. Pure functions, tested without
// a GPU. Those that a grouped problem needs run on the device too, where its offsets are.
#pragma once

#include <algorithm>

#include "engines/cuda/device_info.hpp"
#include "engines/cuda/schedule.hpp"
#include "problem/problem.hpp"

namespace blockscale::cuda::fused {

constexpr int kTileWeights = 256;
// A tile's tokens are multiplied in a width that is a multiple of this.
constexpr int kTokenStep = 16;

// The product's kernels, by the tokens that a tile may have.
enum class Flavour {
  kThin,      // 16, of one batch. It has mma.sync, and no kernel after it.
  kPortable,  // 64, with mma.sync. The others are Hopper's.
  kFew,       // 16, with mma.sync. The others have wgmma.
  kNarrow,    // 64. Up to here, neighbours in the stream have registers enough to start beside it.
  kWide,      // 128.
  kPaired,    // 288. A cluster of two blocks halves a tile's weights, and shares its tokens.
  kSingle,    // 128, of one batch. A cluster has a single tile, and no kernel comes after it.
};

constexpr int kUsualPairedTokens = 256;
constexpr int kThinWarps = 8;
constexpr int kStripWeights = 16;   // What one warp multiplies at once.
constexpr int kColumnWeights = 64;  // And one warpgroup.
// A token's sums with a column, in shared memory. The padding spares bank conflicts.
constexpr int kSumRowFloats = kColumnWeights + 4;

BLOCKSCALE_INLINE constexpr bool uses_wgmma(Flavour flavour) { return flavour >= Flavour::kNarrow; }
BLOCKSCALE_INLINE constexpr int most_tokens(Flavour flavour) {
  using enum Flavour;
  if (flavour == kThin || flavour == kFew) return 16;
  return flavour == kPaired ? 288 : (flavour >= kWide ? 128 : 64);
}
// The thread blocks that divide a tile's weights.
BLOCKSCALE_INLINE constexpr int tile_blocks(Flavour flavour) {
  return flavour == Flavour::kPaired ? 2 : 1;
}
BLOCKSCALE_INLINE constexpr int block_weights(Flavour flavour) {
  return flavour == Flavour::kThin ? 4 * kStripWeights : kTileWeights / tile_blocks(flavour);
}
BLOCKSCALE_INLINE constexpr int summing_threads(Flavour flavour) {
  return flavour == Flavour::kThin ? 32 * kThinWarps : 2 * block_weights(flavour);
}
constexpr int kLoadingThreads = 128;

constexpr int kMostGroups = 1024;
constexpr int kMostRingSize = 4;  // More loads in flight only delay the first.

// Shared memory holds this much for barriers and jobs, then the ring, then a table of groups.
constexpr int kControlBytes = 2048;
// A stage holds weights, then this much for each one's scales except in kSingle, then tokens.
constexpr int kScaleRowBytes = 16;

// FP6 rows are padded.
BLOCKSCALE_INLINE constexpr int stage_row_bytes(int weight_bits) {
  return weight_bits == 4 ? kStageDepth / 2 : kStageDepth;
}
constexpr int group_table_bytes(int64_t groups) {
  return groups == 0 ? 0 : 8 * static_cast<int>(groups + 1);
}

struct Extents {
  int64_t batches = 1;
  int64_t m = 0;  // With groups, of all batches together.
  int64_t n = 0;
  int64_t k = 0;
  int weight_bits = 0;
  bool is_grouped = false;
  bool is_one_matrix = true;
  // The most that the tensor cores may add up before an FP32 addition. They truncate as they add,
  // so a long sum of like signs drifts by more than an FP32 result may.
  int slice_stages = 1 << 30;
};

inline Extents extents_of(const MatmulProblem& problem) {
  return {problem.shape.batches(),
          problem.m(),
          problem.n(),
          problem.k,
          type_info(problem.b.data.type).bits,
          problem.is_grouped(),
          problem.shape.rank == 2,
          problem.c.type == DataType::FLOAT && !problem.allows_fp8_sums ? 32 : 1 << 30};
}

struct Place {
  int batch;
  int token;
  int tokens;
  int weight;
  int weights;
};

struct Tiling {
  static constexpr int kMostParts = 12;

  Flavour flavour = Flavour::kPortable;
  int tokens = 0;   // The most in a tile.
  int weights = 0;  // Of the whole problem.
  int stages = 0;
  int box_weights = 0;  // What the copy engine brings at once. For kSingle, a tile's.
  int rings = 1;        // The shares of K in a thread block.
  int ring_size = 0;
  int stage_bytes = 0;
  int shared_bytes = 0;
  int cluster_size = 1;
  int clusters = 0;  // That run at once.
  // In the time of one stage: a later kernel, and its adding the sums that each block has written.
  float split_start = 0;
  float split_cost = 0;

  BLOCKSCALE_INLINE int weight_tiles() const { return (weights + kTileWeights - 1) / kTileWeights; }
  BLOCKSCALE_INLINE int token_tiles(int rows) const { return (rows + tokens - 1) / tokens; }

  // Of one batch, whose rows are spread evenly over its tiles.
  BLOCKSCALE_INLINE Place place_of(int tile, int batch, int first_row, int rows) const {
    const auto across = [&](int weight_tile, int token, int count) {
      const int weight = weight_tile * kTileWeights;
      return Place{batch, first_row + token, count, weight,
                   std::min(weights - weight, int{kTileWeights})};
    };
    if (rows <= tokens) return across(tile, 0, rows);
    const int down = token_tiles(rows);
    const TilePlace place = Schedule{down, weight_tiles()}.place_of(tile);
    const int steps = (rows + kTokenStep - 1) / kTokenStep;
    const auto row_of = [&](int at) {
      return std::min(rows, kTokenStep * (at * (steps / down) + std::min(at, steps % down)));
    };
    const int token = row_of(place.token_tile);
    return across(place.weight_tile, token, row_of(place.token_tile + 1) - token);
  }

  // The tiles that are left after the last whole round stay whole, or are each split alike, or are
  // spread over all clusters.
  BLOCKSCALE_INLINE Schedule schedule(int tiles) const {
    const int left = tiles % clusters;
    const int most = std::min(clusters, left * std::min(stages, int{kMostParts}));
    Schedule best{0, 0, stages, clusters, tiles - left, left * stages, left};
    if (left == 0) return best;
    const int even = most / left * left;
    if (tail_time(left, even) < tail_time(left, best.sharers)) best.sharers = even;
    if (tail_time(left, most) < tail_time(left, best.sharers)) best.sharers = most;
    return best.sharers > left ? best : Schedule{0, 0, stages, clusters, tiles};
  }

  // In the time of one stage.
  BLOCKSCALE_INLINE float tail_time(int left, int sharers) const {
    if (sharers == left) return static_cast<float>(left == 0 ? 0 : stages);
    const int own = (left * stages + sharers - 1) / sharers;
    const int parts = sharers % left == 0 ? sharers : sharers + left;
    return static_cast<float>(own) + split_start +
           split_cost * static_cast<float>(parts) / static_cast<float>(clusters);
  }
};

// The kernels count rows, tiles and stages in 32 bits, and so do the functions below.
bool can_count(const MatmulProblem& problem);

// `best` is the last flavour that the device and the operands' layouts allow.
Tiling choose_tiling(const Extents& extents, const DeviceInfo& device, Flavour best);

// Exact without groups, and else the most that any offsets give.
int64_t token_tiles(const Extents& extents, const Tiling& tiling);

// For the thin kernel: the strips that make one block of a quantized result, which a thread block
// must have whole. 0 if that would delay the busiest more than another kernel does.
int quantizing_run(const Tiling& tiling, bool is_gated);

double expected_microseconds(const Extents& extents, const Tiling& tiling);

}  // namespace blockscale::cuda::fused
