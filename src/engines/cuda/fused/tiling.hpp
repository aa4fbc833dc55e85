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
// The narrow kernels leave enough registers for their neighbours in the stream to start beside
// them.
constexpr int kNarrowTokens = 64;
constexpr int kWideTokens = 128;
constexpr int kMostGroups = 1024;
constexpr int kMostRingSize = 10;

// Shared memory holds this much for barriers and jobs, then the ring, then a table of groups.
constexpr int kControlBytes = 2048;
// A stage holds weights, then this much for each one's scales, then tokens.
constexpr int kScaleRowBytes = 16;

// FP6 rows are padded.
BLOCKSCALE_INLINE constexpr int stage_row_bytes(int weight_bits) {
  return weight_bits == 4 ? kStageDepth / 2 : kStageDepth;
}
BLOCKSCALE_INLINE constexpr int stage_bytes(int weight_bits, int tokens) {
  return kTileWeights * (stage_row_bytes(weight_bits) + kScaleRowBytes) + tokens * kStageDepth * 2;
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
};

inline Extents extents_of(const MatmulProblem& problem) {
  return {problem.shape.batches(),
          problem.m(),
          problem.n(),
          problem.k,
          type_info(problem.b.data.type).bits,
          problem.is_grouped()};
}

struct Place {
  int batch;
  int token;
  int tokens;
  int weight;
  int weights;
};

struct Tiling {
  int tokens = 0;   // The most in a tile.
  int weights = 0;  // Of the whole problem.
  int stages = 0;
  int ring_size = 0;
  int shared_bytes = 0;
  int blocks = 0;
  // In the time of one stage: each block writing a tile's sums, and a later kernel adding them.
  float split_cost = 0;

  BLOCKSCALE_INLINE int weight_tiles() const { return (weights + kTileWeights - 1) / kTileWeights; }
  BLOCKSCALE_INLINE int token_tiles(int rows) const { return (rows + tokens - 1) / tokens; }

  // Of one batch, whose rows are spread evenly over its tiles.
  BLOCKSCALE_INLINE Place place_of(int tile, int batch, int first_row, int rows) const {
    const int down = token_tiles(rows);
    const TilePlace place = Schedule{down, weight_tiles()}.place_of(tile);
    const int steps = (rows + kTokenStep - 1) / kTokenStep;
    const auto row_of = [&](int at) {
      return std::min(rows, kTokenStep * (at * (steps / down) + std::min(at, steps % down)));
    };
    const int token = row_of(place.token_tile);
    const int weight = place.weight_tile * kTileWeights;
    return {batch, first_row + token, row_of(place.token_tile + 1) - token, weight,
            std::min(weights - weight, int{kTileWeights})};
  }

  // The tiles that are left after the last whole round stay whole, or are each split alike, or are
  // spread over all blocks.
  BLOCKSCALE_INLINE Schedule schedule(int tiles) const {
    constexpr int kMostParts = 16;
    const int left = tiles % blocks;
    const int most = std::min(blocks, left * std::min(stages, kMostParts));
    Schedule best{0, 0, stages, blocks, tiles - left, left * stages, left};
    if (left == 0) return best;
    const int even = most / left * left;
    if (tail_time(left, even) < tail_time(left, best.sharers)) best.sharers = even;
    if (tail_time(left, most) < tail_time(left, best.sharers)) best.sharers = most;
    return best;
  }

  // In the time of one stage.
  BLOCKSCALE_INLINE float tail_time(int left, int sharers) const {
    if (sharers == left) return static_cast<float>(left == 0 ? 0 : stages);
    const int own = (left * stages + sharers - 1) / sharers;
    const int parts = sharers % left == 0 ? sharers : sharers + left;
    return static_cast<float>(own) +
           split_cost * static_cast<float>(parts) / static_cast<float>(blocks);
  }
};

// The ring's size is 0 if the device has too little shared memory.
Tiling choose_tiling(const Extents& extents, const DeviceInfo& device, bool has_wgmma);

// Exact without groups, and else the most that any offsets give.
int64_t most_tiles(const Extents& extents, const Tiling& tiling);

double expected_microseconds(const Extents& extents, const Tiling& tiling, bool has_wgmma);

}  // namespace blockscale::cuda::fused
