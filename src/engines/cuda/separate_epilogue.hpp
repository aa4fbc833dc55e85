// For routes that cannot run a problem's epilogue: they leave FP32 sums in scratch memory, and one
// more kernel finishes those.
#pragma once

#include <functional>

#include "engines/engine.hpp"

namespace blockscale::cuda {

Answer plan_with_separate_epilogue(const MatmulProblem& problem,
                                   const std::function<Answer(const MatmulProblem&)>& plan_sums);

}  // namespace blockscale::cuda
