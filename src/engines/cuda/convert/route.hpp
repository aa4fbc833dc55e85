// Quantize and dequantize at the memory's speed, for the named formats. Each function declines what
// only the general kernels take.
#pragma once

#include <optional>

#include "engines/engine.hpp"

namespace blockscale::cuda::convert {

std::optional<Step> plan(const QuantizeProblem& problem);
std::optional<Step> plan(const DequantizeProblem& problem);
std::optional<Step> plan(const PointwiseProblem& problem);
std::optional<Step> plan(const GlobalScaleProblem& problem);

}  // namespace blockscale::cuda::convert
