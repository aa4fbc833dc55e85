// Spreads the spans of an elementwise problem over the threads.
#include "engines/cpu/elementwise.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <vector>

#include "base/parallel.hpp"
#include "format/scale_rules.hpp"

namespace blockscale::cpu {
namespace {

constexpr int64_t kTaskElements = int64_t{32} * 1024;

// `input` is the view that is read most. If it runs across the rows, a task takes short spans of
// many rows, which share cache lines; otherwise it reads one long stream.
template <class Visit>
void for_each_span(const Shape& shape, const View& input, int64_t multiple, const Visit& visit) {
  const bool runs_across = std::abs(input.stride[shape.rank - 1]) > 1;
  const int64_t length =
      std::max<int64_t>((runs_across ? 64 : kSpanLength) / multiple, 1) * multiple;
  const int64_t lines = shape.batches() * shape.rows();
  const int64_t task_lines =
      std::clamp<int64_t>(kTaskElements / shape.columns(), runs_across ? 64 : 1, kTaskElements);
  const int64_t task_columns = round_up(kTaskElements / std::min(task_lines, lines), length);
  const int64_t across = ceil_div(shape.columns(), task_columns);
  const int64_t strip = runs_across ? length : task_columns;

  parallel_for(ceil_div(lines, task_lines) * across, [&](int64_t task) {
    const int64_t first_line = task / across * task_lines;
    const int64_t first_column = task % across * task_columns;
    const int64_t end = std::min(shape.columns(), first_column + task_columns);
    for (int64_t left = first_column; left < end; left += strip) {
      for (int64_t line = first_line; line < std::min(lines, first_line + task_lines); ++line) {
        for (int64_t first = left; first < std::min(end, left + strip); first += length) {
          visit(
              Span{line / shape.rows(), line % shape.rows(), first, std::min(length, end - first)});
        }
      }
    }
  });
}

}  // namespace

void run(const DequantizeProblem& problem, const Kernels& kernels) {
  for_each_span(problem.shape, problem.x.data, 1,
                [&](const Span& span) { kernels.dequantize(problem, span); });
}

void run(const QuantizeProblem& problem, const Kernels& kernels) {
  for_each_span(problem.shape, problem.x, problem.block_size(),
                [&](const Span& span) { kernels.quantize(problem, span); });
}

void run(const PointwiseProblem& problem, const Kernels& kernels) {
  for_each_span(problem.shape, problem.in[0], 1,
                [&](const Span& span) { kernels.pointwise(problem, span); });
}

void run(const GlobalScaleProblem& problem, const Kernels& kernels) {
  // The maxima gather in a dense array of their own, since the output need not suit atomics.
  const Shape groups = problem.groups();
  View dense;
  int64_t count = 1;
  for (int axis = groups.rank - 1; axis >= 0; --axis) {
    dense.stride[axis] = groups.dims[axis] == 1 ? 0 : count;
    count *= groups.dims[axis];
  }
  std::vector<std::atomic<uint32_t>> maxima(count);
  for_each_span(problem.shape, problem.x, 1, [&](const Span& span) {
    const uint32_t largest = kernels.largest_finite(problem, span);
    std::atomic<uint32_t>& maximum =
        maxima[matrix_at(dense, problem.shape, span.batch).row(span.row).origin];
    for (uint32_t seen = maximum;
         seen < largest && !maximum.compare_exchange_weak(seen, largest);) {
    }
  });
  for (int64_t group = 0; group < count; ++group) {
    const float scale = global_scale(type_info(problem.element), maxima[group]);
    kernels.store(
        matrix_at(problem.global, groups, group / groups.rows()).row(group % groups.rows()), 0, 1,
        &scale);
  }
}

}  // namespace blockscale::cpu
