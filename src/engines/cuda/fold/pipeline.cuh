// The product kernel's shared memory: a ring of stages that the feeding warps fill and the summing
// warps empty. All that the summing warps know of the schedule comes with the stages.
#pragma once

#include "engines/cuda/fold/launchers.hpp"
#include "engines/cuda/fold/proof.hpp"
#include "engines/cuda/kernels/epilogue.cuh"
#include "engines/cuda/kernels/wgmma.cuh"

namespace blockscale::cuda::fold {

constexpr int kRingSize = 4;
constexpr int kSteps = kStageDepth / kFoldBlock;
constexpr int kScoutWarps = 3;  // Two for the tokens, then one for the weights.
// Factors have an entry for each step, then this one for the finished sums.
constexpr int kFinalFactors = kSteps;

// The bits of a stage's control word, which has a byte a step. Shifts fit above them.
constexpr uint32_t kExactSteps = every_byte(1);  // The step holds a kept block.
constexpr uint32_t kEndsWork = 2;

// This thread block's part of a cluster tile. The last rows of either side may lie past the matrix.
struct Tile {
  int batch;
  int token;
  int weight;
};

// Among a tile's results, `token` rows down and `column` into those of a summing warp.
BLOCKSCALE_DEVICE Spot spot_in(const Product& p, const Tile& tile, int warp, int token,
                               int column) {
  const int shift = p.epilogue.is_gated() ? 1 : 0;
  const int columns = static_cast<int>(p.shape.columns()) >> shift;
  const int first = ((tile.weight + 16 * warp) >> shift) + column;
  const int second = shift == 1 ? first : first + 8;
  return {tile.batch,
          tile.token + token,
          min(static_cast<int>(p.shape.rows()) - tile.token, kParts * p.part_width) - token,
          {first, second},
          second < columns ? 2 : (first < columns ? 1 : 0)};
}

// What becomes of the sums after a work's last stage.
struct Ending {
  Tile tile;
  uint16_t first_sharer;
  bool hands_over;
  bool is_final;
};

// Two tokens' exponents for a step. Added to the bits of a power of two, the word applies the
// second, and the word shifted left by 23 the first. That leaves the second off by at most 2^-16 of
// itself.
BLOCKSCALE_DEVICE uint32_t exponent_word(int first, int second) {
  return (static_cast<uint32_t>(second) << 23) + first;
}
BLOCKSCALE_DEVICE int exponent_in(uint32_t word, int which) {
  return static_cast<int>(which == 0 ? word << 23 : word + (1U << 22)) >> 23;
}

// What comes with a stage's codes. Factors are powers of two: a step's as their exponents, and the
// final ones as BF16.
struct alignas(16) Notes {
  std::array<uint32_t, kTileWeights> shifts;
  std::array<std::array<uint16_t, kTileTokens>, kSteps + 1> token_factors;
  std::array<std::array<uint16_t, kTileWeights>, kSteps + 1> weight_factors;
  Ending ending;
  uint32_t control;
  // From each scout warp, over its step factors: the largest exponent and the negated least.
  std::array<std::array<int16_t, 2>, kScoutWarps> reach;
};

// Orders each 32 token factors so that a thread's eight are neighbours.
BLOCKSCALE_DEVICE int factor_place(int token) {
  return (token & ~30) | ((token & 6) << 2) | ((token & 24) >> 2);
}

template <int kWeightBits>
struct alignas(1024) Shared {
  static constexpr int kWeightRowBytes = kStageDepth * kWeightBits / 8;
  // Results wait here for the copy engine, in whatever room the ring leaves.
  static constexpr int kBoxes = kWeightBits == 8 ? 2 : 6;
  using Box = std::array<uint16_t, size_t{store_tokens(kPartTokens)} * kStoreWeights>;

  std::array<std::array<uint8_t, size_t{kTileTokens} * kStageDepth>, kRingSize> tokens;
  std::array<std::array<uint8_t, size_t{kTileWeights} * kWeightRowBytes>, kRingSize> weights;
  std::array<std::array<Box, kBoxes>, kSummingWarps / 4> results;
  std::array<Notes, kRingSize> notes;
  std::array<std::array<uint32_t, kScoutWarps>, 2> pooled;
  std::array<Barrier, kRingSize> full;
  std::array<Barrier, kRingSize> empty;
};

// A place in the ring.
struct Cursor {
  uint32_t slot = 0;
  uint32_t parity = 0;

  // `count` is 0 or 1.
  BLOCKSCALE_DEVICE Cursor after(uint32_t count) const {
    const bool wraps = slot + count == kRingSize;
    return {wraps ? 0 : slot + count, parity ^ wraps};
  }
};

BLOCKSCALE_DEVICE void sync_warpgroup(int warpgroup) { sync_threads<128>(1 + warpgroup); }
BLOCKSCALE_DEVICE void sync_scouts() { sync_threads<32 * kScoutWarps>(3); }

BLOCKSCALE_DEVICE int block_in_cluster() { return static_cast<int>(blockIdx.x % kClusterSize); }

}  // namespace blockscale::cuda::fold
