// Two matmul routes for any layouts and types of results, which share the way that tiles of sums
// are added up and stored.
#pragma once

#include "engines/cuda/device_info.hpp"
#include "engines/engine.hpp"

namespace blockscale::cuda::tiled {

// One kernel decodes both operands for each tile.
Answer plan_direct(const MatmulProblem& problem, const DeviceInfo& device);

// For Hopper. One kernel widens the operands, and a second multiplies them.
Answer plan_widened(const MatmulProblem& problem, const DeviceInfo& device);

}  // namespace blockscale::cuda::tiled
