// The fold's tiles, and how it shares the last of them. The cluster that has a tile's last stage
// adds the others' sums.
#pragma once

#include <array>
#include <cstdint>

#include "engines/cuda/schedule.hpp"
#include "problem/problem.hpp"

namespace blockscale::cuda::fold {

// A thread block's tile. A cluster's two blocks share their tokens, which come in two parts. A part
// may be narrower than its room, and has one of these widths.
constexpr int kTileTokens = 256;
constexpr int kTileWeights = 128;
constexpr int kClusterSize = 2;
constexpr int kParts = 2;
constexpr int kPartTokens = kTileTokens / kParts;
constexpr std::array<int, 5> kPartWidths{kPartTokens, 96, 80, 64, 32};

// To bound the build's time, E5M2 tokens have only the first width.
constexpr bool has_narrow_parts(DataType tokens) { return tokens != DataType::FP8_E5M2; }

// The kernels count rows, tiles and stages in 32 bits.
constexpr int64_t kMostRows = int64_t{1} << 30;
constexpr int64_t kMostDepth = int64_t{1} << 24;
bool can_count(const MatmulProblem& problem);

struct Tiling {
  int part_width = 0;
  Schedule schedule;
  double microseconds = 0;  // What the product is expected to take.
};

// `clusters` is how many the device runs at once.
Tiling choose_tiling(const MatmulProblem& problem, int clusters);

}  // namespace blockscale::cuda::fold
