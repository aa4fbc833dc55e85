#include "engines/cpu/epilogue.hpp"

#include <algorithm>

namespace blockscale::cpu {

RowFinisher::RowFinisher(const MatmulProblem& problem, const Kernels& kernels, int64_t batch)
    : problem_(problem),
      kernels_(kernels),
      batch_(batch),
      c_(matrix_at(problem.c, problem.shape, batch)) {
  if (const ResultTarget& target = problem.c_target; target.is_present()) {
    quantizing_ = Quantizing{
        {.shape = problem.shape, .y = target.codes, .scale = target.scales, .rule = target.rule}};
  }
}

void RowFinisher::finish(int64_t row, int64_t first, int64_t count, float* sums,
                         float* second_half) {
  const Epilogue& epilogue = problem_.epilogue;
  std::array<std::array<float, kSpanLength>, 2> by_turns;
  for (int64_t done = 0; done < count; done += kSpanLength) {
    const Span span{batch_, row, first + done, std::min<int64_t>(kSpanLength, count - done)};
    std::array<float*, 2> sides{sums + done};
    if (epilogue.pairs_halves()) sides[1] = second_half + done;
    if (epilogue.gate_step == 2) {
      for (int64_t at = 0; at < span.count; ++at) {
        by_turns[0][at] = sums[2 * (done + at)];
        by_turns[1][at] = sums[2 * (done + at) + 1];
      }
      sides = {by_turns[0].data(), by_turns[1].data()};
    }
    if (epilogue.is_present) kernels_.apply_epilogue(problem_, span, sides);
    store(span, sides[0]);
  }
}

void RowFinisher::store(const Span& span, const float* results) {
  if (!quantizing_) {
    // The processor does not foresee the jump to the next row of a tile.
    kernels_.prefetch(c_.row(span.row + 2), span.first, span.count);
    kernels_.store(c_.row(span.row), span.first, static_cast<int>(span.count), results);
    return;
  }
  std::copy_n(results, span.count, quantizing_->values.data());
  kernels_.quantize_values(quantizing_->problem, span, quantizing_->values.data());
}

}  // namespace blockscale::cpu
