// Spreads a matmul over the threads. A task owns a tile of c, whose FP32 sums it rounds once.
#include "engines/cpu/matmul.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "base/parallel.hpp"
#include "blockscale/settings.hpp"
#include "engines/cpu/epilogue.hpp"
#include "engines/cpu/panel_product.hpp"
#include "engines/cpu/tiling.hpp"
#include "problem/groups.hpp"

namespace blockscale::cpu {
namespace {

// Some rows of each of `batches` matrices, and how `depth` of their K is multiplied.
class Band {
 public:
  Band(const MatmulProblem& problem, const Kernels& kernels, int64_t batches, int64_t first_row,
       int64_t rows, int64_t depth)
      : problem_(problem),
        kernels_(kernels),
        first_row_(first_row),
        rows_(rows),
        depth_(depth),
        route_(choose_route(problem, kernels, rows)),
        tiling_(choose_tiling(largest_tile(route_, rows, problem.n(), depth, panel_bytes()),
                              batches, rows, problem.n(), depth, get_num_threads())),
        across_(ceil_div(problem.n(), tiling_.columns)) {}

  int64_t tasks() const { return ceil_div(rows_, tiling_.rows) * across_; }

  Tile tile_of(int64_t batch, int64_t task, int64_t first_k = 0) const {
    const int64_t row = task / across_ * tiling_.rows;
    const int64_t column = task % across_ * tiling_.columns;
    return {batch,
            first_row_ + row,
            static_cast<int>(std::min<int64_t>(tiling_.rows, rows_ - row)),
            column,
            static_cast<int>(std::min<int64_t>(tiling_.columns, problem_.n() - column)),
            first_k,
            std::min(depth_, problem_.k - first_k)};
  }

  Sums sum(const Tile& tile, int buffer = 0) const {
    return sum_tile(problem_, kernels_, route_, tile, buffer);
  }

  // With a gate, the tile's columns count both sides of its results.
  void run(int64_t batch, int64_t task) const {
    Tile tile = tile_of(batch, task);
    const Epilogue& epilogue = problem_.epilogue;
    const int64_t first = epilogue.results(tile.first_column);
    const int64_t count = epilogue.results(tile.columns);
    Sums second_half{};
    if (epilogue.pairs_halves()) {
      tile.first_column = epilogue.sum_column(first, 1);
      tile.columns = static_cast<int>(count);
      second_half = sum(tile, 1);
      tile.first_column = first;
    }
    finish_results(problem_, kernels_, {batch, tile.first_row, tile.rows, first, count}, sum(tile),
                   second_half);
  }

 private:
  const MatmulProblem& problem_;
  const Kernels& kernels_;
  int64_t first_row_;
  int64_t rows_;
  int64_t depth_;
  Route route_;
  Tiling tiling_;
  int64_t across_;
};

// Each part of K has sums of its own, which a second round of tasks adds up in order.
void run_in_parts(const MatmulProblem& problem, const Kernels& kernels, int64_t depth) {
  thread_local ThreadBuffer<float> buffer;
  const int64_t parts = ceil_div(problem.k, depth);
  const int64_t batches = problem.shape.batches();
  const int64_t m = problem.m();
  const int64_t n = problem.n();
  const int64_t volume = problem.shape.volume();
  float* const all = buffer.reserve(parts * volume);
  const Band band(problem, kernels, parts * batches, 0, m, depth);
  parallel_for(parts * batches * band.tasks(), [&](int64_t task) {
    const int64_t matrix = task / band.tasks();
    const Tile tile = band.tile_of(matrix % batches, task % band.tasks(), matrix / batches * depth);
    const Sums sums = band.sum(tile);
    for (int row = 0; row < tile.rows; ++row) {
      std::copy_n(sums.row(row), tile.columns,
                  all + (matrix * m + tile.first_row + row) * n + tile.first_column);
    }
  });
  const int64_t each = ceil_div(int64_t{1} << 15, parts * n);
  const int64_t bands = ceil_div(m, each);
  parallel_for(batches * bands, [&](int64_t task) {
    const int64_t batch = task / bands;
    const int64_t first_row = task % bands * each;
    const int64_t rows = std::min(each, m - first_row);
    float* sums = all + (batch * m + first_row) * n;
    for (int64_t part = 1; part < parts; ++part)
      std::transform(sums, sums + rows * n, sums + part * volume, sums, std::plus());
    finish_results(problem, kernels, {batch, first_row, rows, 0, problem.epilogue.results(n)},
                   {sums, n}, {sums + problem.epilogue.gate_distance, n});
  });
}

// Each group has a route and a tiling for its own rows, and the tasks of all share the threads.
void run_groups(const MatmulProblem& problem, const Kernels& kernels) {
  const std::vector<int64_t> bounds = checked_group_bounds(problem);
  const auto rows_of = [&](int64_t group) { return bounds[group + 1] - bounds[group]; };
  std::vector<int64_t> groups;
  for (int64_t group = 0; group < problem.shape.batches(); ++group) {
    if (rows_of(group) > 0) groups.push_back(group);
  }
  // The longest tasks go first, so that the threads end together.
  std::ranges::stable_sort(groups, std::greater(), rows_of);
  std::vector<Band> bands;
  std::vector<int64_t> first_tasks{0};
  for (const int64_t group : groups) {
    // As if all rows were in groups of this size.
    const int64_t alike = bounds.back() / rows_of(group);
    bands.emplace_back(problem, kernels, alike, bounds[group], rows_of(group), problem.k);
    first_tasks.push_back(first_tasks.back() + bands.back().tasks());
  }
  parallel_for(first_tasks.back(), [&](int64_t task) {
    const int64_t at = std::ranges::upper_bound(first_tasks, task) - first_tasks.begin() - 1;
    bands[at].run(groups[at], task - first_tasks[at]);
  });
  const int64_t results = problem.epilogue.results(problem.n());
  for (int64_t row = bounds.back(); row < problem.m(); ++row) {
    for (int64_t first = 0; first < results; first += kSpanLength) {
      std::array<float, size_t{2} * kSpanLength> zeros{};
      finish_results(problem, kernels,
                     {0, row, 1, first, std::min<int64_t>(kSpanLength, results - first)},
                     {zeros.data(), 0}, {&zeros[kSpanLength], 0});
    }
  }
}

}  // namespace

void run(const MatmulProblem& problem, const Kernels& kernels) {
  if (problem.is_grouped()) {
    run_groups(problem, kernels);
    return;
  }
  const int64_t batches = problem.shape.batches();
  if (const int64_t depth = part_depth(batches, problem.m(), problem.n(), problem.k);
      depth < problem.k) {
    run_in_parts(problem, kernels, depth);
    return;
  }
  const Band band(problem, kernels, batches, 0, problem.m(), problem.k);
  parallel_for(batches * band.tasks(),
               [&](int64_t task) { band.run(task / band.tasks(), task % band.tasks()); });
}

}  // namespace blockscale::cpu
