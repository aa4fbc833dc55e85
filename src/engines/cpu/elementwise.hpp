#pragma once

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {

void run(const DequantizeProblem& problem, const Kernels& kernels);
void run(const QuantizeProblem& problem, const Kernels& kernels);
void run(const GlobalScaleProblem& problem, const Kernels& kernels);
void run(const PointwiseProblem& problem, const Kernels& kernels);

}  // namespace blockscale::cpu
