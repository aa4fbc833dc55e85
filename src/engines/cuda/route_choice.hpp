// Which route a matmul tries first. A pure function of the problem and the device.
#pragma once

#include <vector>

#include "engines/cuda/device_info.hpp"
#include "problem/problem.hpp"

namespace blockscale::cuda {

enum class RouteKind {
  kFold,
  kFused,
  kFusedSwapped,  // With a as the weights.
  kWidened,
};

// Fastest first, supposing that each takes the problem.
std::vector<RouteKind> rank_routes(const MatmulProblem& problem, const DeviceInfo& device);

}  // namespace blockscale::cuda
