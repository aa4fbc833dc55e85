#pragma once

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {

// Runs the epilogue on a span of results, and stores them. `sides` holds their sums, and is
// overwritten. Only a gate uses the second.
void finish_span(const MatmulProblem& problem, const Kernels& kernels, const Span& span,
                 const std::array<float*, 2>& sides);

}  // namespace blockscale::cpu
