// From a matmul's FP32 sums to its stored results.
#pragma once

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {

// It overwrites the sums. The second ones are for a gate that pairs halves.
void finish_results(const MatmulProblem& problem, const Kernels& kernels, const Patch& results,
                    const Sums& sums, const Sums& second_half);

}  // namespace blockscale::cpu
