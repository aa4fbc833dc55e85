// How the two tile kernels cut K, and how long they take. Pure functions of the problem.
#pragma once

#include "engines/cuda/device_info.hpp"
#include "engines/cuda/kernels/sheet.hpp"
#include "engines/cuda/kernels/tiles.hpp"

namespace blockscale::cuda::tiled {

// The most thread blocks that a multiprocessor holds.
constexpr int kResidentBlocks = 2;
// The widened kernel's tile is this many of the direct kernel's along each side.
constexpr int kWideTiles = 2;
constexpr int kWideTile = kWideTiles * kTile;
// Or, for a thread block that is alone on its multiprocessor, this many across.
constexpr int kWidestTiles = 4;

struct Split {
  int64_t tiles;  // With groups, the most that there can be.
  int parts;      // Of K, each for a thread block.
  int part_depth;
  // The parts of a tile are a cluster, and add up their sums. Else a second kernel does.
  bool is_cluster;
  int resident_blocks;  // On a multiprocessor.
  int tile_columns;
  double microseconds;  // On an H100.
};

// Both kernels apply the fractions of large blocks' scales to their sums.
inline Sheets direct_sheets(const MatmulProblem& problem) { return sheets_of(problem, kWideTile); }
inline Sheets widened_sheets(const MatmulProblem& problem) {
  return as_half_if_possible(problem, direct_sheets(problem));
}

Split split_direct(const MatmulProblem& problem, const DeviceInfo& device);
Split split_widened(const MatmulProblem& problem, const DeviceInfo& device);

}  // namespace blockscale::cuda::tiled
