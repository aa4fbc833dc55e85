#pragma once

#include "engines/cuda/device_info.hpp"
#include "engines/engine.hpp"

namespace blockscale::cuda::fused {

// Decodes block-scaled weights in registers and multiplies on the 16-bit tensor cores; see
// docs/fused.md. It calls the rows of a "tokens" and those of b "weights". Without `uses_wgmma` it
// takes the kernels that every GPU runs.
Answer plan(const MatmulProblem& problem, const DeviceInfo& device, bool uses_wgmma);

}  // namespace blockscale::cuda::fused
