#pragma once

#include "engines/cuda/driver.hpp"
#include "engines/engine.hpp"

namespace blockscale::cuda::fold {

// Folds block scales into the elements and multiplies on Hopper's FP8 tensor cores; see
// docs/fold.md. It calls the rows of a "tokens" and those of b "weights".
Answer plan(const MatmulProblem& problem, const DeviceInfo& device);

}  // namespace blockscale::cuda::fold
