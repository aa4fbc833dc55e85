// Multiplies operands where they lie, in any layout, with one kernel. It suits problems that are
// small or thin, since each tile decodes its operands again.
#pragma once

#include "engines/cuda/device_info.hpp"
#include "engines/engine.hpp"

namespace blockscale::cuda::direct {

Answer plan(const MatmulProblem& problem, const DeviceInfo& device);

}  // namespace blockscale::cuda::direct
