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
  kDirect,
  kTiled,      // Widened, for our own kernel.
  kWidened,    // The same for cuBLASLt.
  kUnaligned,  // Its slower kernels, which need no copy of an unaligned operand or result.
};

struct RouteEstimate {
  RouteKind kind;
  double microseconds;  // On an H100.
};

// The routes that suit the operands' types, fastest first. Each may still decline their layouts.
std::vector<RouteEstimate> rank_routes(const MatmulProblem& problem, const DeviceInfo& device);

}  // namespace blockscale::cuda
