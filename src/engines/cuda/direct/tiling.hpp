// How the direct route cuts K, and how long it takes. A pure function of the problem.
#pragma once

#include "engines/cuda/device_info.hpp"
#include "problem/problem.hpp"

namespace blockscale::cuda::direct {

// Thread blocks that a multiprocessor holds.
constexpr int kResidentBlocks = 2;

struct Tiling {
  int64_t tiles;  // With groups, the most that there can be.
  int parts;      // Of K. With more than one, a second kernel adds up their sums.
  int part_depth;
  double microseconds;  // On an H100.
};

Tiling choose_tiling(const MatmulProblem& problem, const DeviceInfo& device);

}  // namespace blockscale::cuda::direct
