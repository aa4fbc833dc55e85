#include "engines/cpu/epilogue.hpp"

#include <algorithm>

namespace blockscale::cpu {
namespace {

// Leaves each row's results at the start of its sums.
void apply_epilogue(const MatmulProblem& problem, const Kernels& kernels, const Patch& results,
                    const Sums& sums, const Sums& second_half) {
  const Epilogue& epilogue = problem.epilogue;
  std::array<float, kSpanLength> odd_sums;
  for (int64_t row = 0; row < results.rows; ++row) {
    float* own = sums.row(row);
    for (int64_t done = 0; done < results.columns; done += kSpanLength) {
      const Span span{results.batch, results.first_row + row, results.first_column + done,
                      std::min<int64_t>(kSpanLength, results.columns - done)};
      std::array<float*, 2> sides{own + done};
      if (epilogue.pairs_halves()) sides[1] = second_half.row(row) + done;
      if (epilogue.gate_step == 2) {
        std::array<float, kSpanLength> even_sums;
        for (int64_t at = 0; at < span.count; ++at) {
          even_sums[at] = own[2 * (done + at)];
          odd_sums[at] = own[2 * (done + at) + 1];
        }
        std::copy_n(even_sums.begin(), span.count, sides[0]);
        sides[1] = odd_sums.data();
      }
      kernels.apply_epilogue(problem, span, sides);
    }
  }
}

}  // namespace

void finish_results(const MatmulProblem& problem, const Kernels& kernels, const Patch& results,
                    const Sums& sums, const Sums& second_half) {
  if (problem.epilogue.is_present) apply_epilogue(problem, kernels, results, sums, second_half);
  const ResultTarget& target = problem.c_target;
  for (int64_t done = 0; done < results.columns; done += kSpanLength) {
    Patch part = results;
    part.first_column += done;
    part.columns = std::min<int64_t>(kSpanLength, results.columns - done);
    if (target.is_present()) {
      kernels.quantize_rows(
          {.shape = problem.shape, .y = target.codes, .scale = target.scales, .rule = target.rule},
          part, sums.first + done, sums.pitch);
    } else {
      kernels.store_rows(matrix_at(problem.c, problem.shape, part.batch), part, sums.first + done,
                         sums.pitch);
    }
  }
}

}  // namespace blockscale::cpu
