#include "engines/cpu/epilogue.hpp"

namespace blockscale::cpu {

void finish_span(const MatmulProblem& problem, const Kernels& kernels, const Span& span,
                 const std::array<float*, 2>& sides) {
  if (problem.epilogue.is_present) kernels.apply_epilogue(problem, span, sides);
  const ResultTarget& target = problem.c_target;
  if (!target.is_present()) {
    kernels.store(matrix_at(problem.c, problem.shape, span.batch).row(span.row), span.first,
                  static_cast<int>(span.count), sides[0]);
    return;
  }
  kernels.quantize_values(
      {.shape = problem.shape, .y = target.codes, .scale = target.scales, .rule = target.rule},
      span, sides[0]);
}

}  // namespace blockscale::cpu
