#pragma once

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {

void run(const MatmulProblem& problem, const Kernels& kernels);

}  // namespace blockscale::cpu
