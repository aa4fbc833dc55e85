#include "engines/cpu/epilogue.hpp"

#include <algorithm>

namespace blockscale::cpu {

void finish_span(const MatmulProblem& problem, const Kernels& kernels, const Span& span,
                 const std::array<float*, 2>& sides) {
  const Epilogue& epilogue = problem.epilogue;
  const auto count = static_cast<int>(span.count);
  const auto line_of = [&](const View& view) {
    return matrix_at(view, problem.shape, span.batch).row(span.row);
  };
  std::array<float, kSpanLength> inputs;
  for (const EpilogueStage& stage : std::span(epilogue.stages).first(epilogue.count)) {
    for (int side = 0; side < (epilogue.is_gated() ? 2 : 1); ++side) {
      if ((stage.sides >> side & 1) == 0) continue;
      if (stage.input >= 0) {
        const Line line = line_of(epilogue.operands[stage.input]);
        kernels.load(stage.is_before_gate ? epilogue.side_of(line, side) : line, span.first, count,
                     inputs.data());
      } else {
        std::fill_n(inputs.begin(), count, stage.constant);
      }
      kernels.apply(stage.op, sides[side],
                    stage.input == kSecondSideInput ? sides[1] : inputs.data(), count);
    }
  }
  kernels.store(line_of(problem.c), span.first, count, sides[0]);
}

}  // namespace blockscale::cpu
