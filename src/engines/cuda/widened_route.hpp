#pragma once

#include "engines/cuda/driver.hpp"
#include "engines/engine.hpp"

namespace blockscale::cuda {

// Widens the operands to BF16 without rounding, multiplies them through cuBLASLt, and has the
// general kernel redo the rows that BF16 could not hold. Declines where cuBLASLt does.
Answer plan_widened(const MatmulProblem& problem, const DeviceInfo& device, bool is_aligned);

}  // namespace blockscale::cuda
