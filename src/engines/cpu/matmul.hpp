#pragma once

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {

// Whether the BF16 microkernel exists and both operands are exact in BF16.
bool can_use_bf16(const MatmulProblem& problem, const Kernels& kernels);

void run(const MatmulProblem& problem, const Kernels& kernels);

}  // namespace blockscale::cpu
