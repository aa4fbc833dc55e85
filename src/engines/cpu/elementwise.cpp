// Spreads the patches of an elementwise problem over the threads.
#include "engines/cpu/elementwise.hpp"

#include <algorithm>
#include <atomic>
#include <vector>

#include "base/parallel.hpp"
#include "format/scale_rules.hpp"

namespace blockscale::cpu {
namespace {

constexpr int64_t kTaskElements = int64_t{128} * 1024;

// `input` is the view that is read most. A task reads one long stream of it, or if it runs across
// the rows, a part that is long both ways.
template <class Visit>
void for_each_patch(const Shape& shape, const View& input, int64_t multiple, const Visit& visit) {
  const int64_t least_rows = runs_across(input, shape) ? 512 : 1;
  const int64_t rows =
      std::min(std::max(kTaskElements / shape.columns(), least_rows), shape.rows());
  const int64_t columns = round_up(round_up(kTaskElements / rows, 128), multiple);
  const int64_t down = ceil_div(shape.rows(), rows);
  const int64_t across = ceil_div(shape.columns(), columns);
  const int64_t batches = std::max<int64_t>(kTaskElements / (shape.rows() * shape.columns()), 1);
  parallel_for(ceil_div(shape.batches(), batches) * down * across, [&](int64_t task) {
    const int64_t first_batch = task / (down * across) * batches;
    const int64_t row = task / across % down * rows;
    const int64_t column = task % across * columns;
    for (int64_t batch = first_batch; batch < std::min(shape.batches(), first_batch + batches);
         ++batch) {
      visit(Patch{batch, row, std::min(rows, shape.rows() - row), column,
                  std::min(columns, shape.columns() - column)});
    }
  });
}

}  // namespace

void run(const DequantizeProblem& problem, const Kernels& kernels) {
  for_each_patch(problem.shape, problem.x.data, 1,
                 [&](const Patch& patch) { kernels.dequantize(problem, patch); });
}

void run(const QuantizeProblem& problem, const Kernels& kernels) {
  for_each_patch(problem.shape, problem.x, problem.block_size(),
                 [&](const Patch& patch) { kernels.quantize(problem, patch); });
}

void run(const PointwiseProblem& problem, const Kernels& kernels) {
  for_each_patch(problem.shape, problem.in[0], 1,
                 [&](const Patch& patch) { kernels.pointwise(problem, patch); });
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
  for_each_patch(problem.shape, problem.x, 1, [&](const Patch& patch) {
    const Matrix places = matrix_at(dense, problem.shape, patch.batch);
    Patch part = patch;
    if (places.down.stride != 0) part.rows = 1;
    for (; part.first_row < patch.first_row + patch.rows; part.first_row += part.rows) {
      const uint32_t largest = kernels.largest_finite(problem, part);
      std::atomic<uint32_t>& maximum = maxima[places.row(part.first_row).origin];
      for (uint32_t seen = maximum;
           seen < largest && !maximum.compare_exchange_weak(seen, largest);) {
      }
    }
  });
  for (int64_t group = 0; group < count; ++group) {
    const float scale = global_scale(type_info(problem.element), maxima[group]);
    kernels.store_rows(matrix_at(problem.global, groups, group / groups.rows()),
                       {0, group % groups.rows(), 1, 0, 1}, &scale, 0);
  }
}

}  // namespace blockscale::cpu
