// The engines that hand an MX matmul to cuBLASLt or hipBLASLt, for GPUs with MX units.
#pragma once

#include "engines/engine.hpp"

namespace blockscale::lt {

Answer plan_cublaslt(const Problem& problem, const Device& device);
Answer plan_hipblaslt(const Problem& problem, const Device& device);

}  // namespace blockscale::lt
