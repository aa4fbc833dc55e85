// Spreads a matmul over the threads. A task owns a tile of c, whose FP32 sums it rounds once.
#include "engines/cpu/matmul.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "base/parallel.hpp"
#include "blockscale/settings.hpp"
#include "engines/cpu/epilogue.hpp"
#include "engines/cpu/tile_sums.hpp"
#include "engines/cpu/tiling.hpp"
#include "problem/groups.hpp"

namespace blockscale::cpu {
namespace {

// With a gate, the tile's columns count both sides of its results.
void run_tile(const MatmulProblem& problem, const Kernels& kernels, const Route& route, Tile tile) {
  const Epilogue& epilogue = problem.epilogue;
  const int64_t first = epilogue.results(tile.first_column);
  const int64_t count = epilogue.results(tile.columns);
  Sums second_half{};
  if (epilogue.pairs_halves()) {
    tile.first_column = epilogue.sum_column(first, 1);
    tile.columns = static_cast<int>(count);
    second_half = sum_tile(problem, kernels, route, tile, 1);
    tile.first_column = first;
  }
  const Sums sums = sum_tile(problem, kernels, route, tile, 0);
  std::array<std::array<float, kSpanLength>, 2> by_turns;
  for (int row = 0; row < tile.rows; ++row) {
    for (int64_t done = 0; done < count; done += kSpanLength) {
      const Span span{tile.batch, tile.first_row + row, first + done,
                      std::min<int64_t>(kSpanLength, count - done)};
      std::array<float*, 2> sides{sums.row(row) + done};
      if (epilogue.pairs_halves()) sides[1] = second_half.row(row) + done;
      if (epilogue.gate_step == 2) {
        for (int64_t at = 0; at < span.count; ++at) {
          by_turns[0][at] = sums.row(row)[2 * (done + at)];
          by_turns[1][at] = sums.row(row)[2 * (done + at) + 1];
        }
        sides = {by_turns[0].data(), by_turns[1].data()};
      }
      finish_span(problem, kernels, span, sides);
    }
  }
}

// Some rows of each of `batches` matrices, and how they are multiplied.
class Part {
 public:
  Part(const MatmulProblem& problem, const Kernels& kernels, int64_t batches, int64_t first_row,
       int64_t rows)
      : problem_(problem),
        kernels_(kernels),
        first_row_(first_row),
        rows_(rows),
        route_(choose_route(problem, kernels, rows)),
        tiling_(choose_tiling(largest_tile(route_, panel_bytes()), batches, rows, problem.n(),
                              problem.k, get_num_threads())),
        across_(ceil_div(problem.n(), tiling_.columns)) {}

  int64_t tasks() const { return ceil_div(rows_, tiling_.rows) * across_; }

  void run(int64_t batch, int64_t task) const {
    const int64_t row = task / across_ * tiling_.rows;
    const int64_t column = task % across_ * tiling_.columns;
    run_tile(
        problem_, kernels_, route_,
        {batch, first_row_ + row, static_cast<int>(std::min<int64_t>(tiling_.rows, rows_ - row)),
         column, static_cast<int>(std::min<int64_t>(tiling_.columns, problem_.n() - column))});
  }

 private:
  const MatmulProblem& problem_;
  const Kernels& kernels_;
  int64_t first_row_;
  int64_t rows_;
  Route route_;
  Tiling tiling_;
  int64_t across_;
};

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
  std::vector<Part> parts;
  std::vector<int64_t> first_tasks{0};
  for (const int64_t group : groups) {
    // As if all rows were in groups of this size.
    const int64_t alike = bounds.back() / rows_of(group);
    parts.emplace_back(problem, kernels, alike, bounds[group], rows_of(group));
    first_tasks.push_back(first_tasks.back() + parts.back().tasks());
  }
  parallel_for(first_tasks.back(), [&](int64_t task) {
    const int64_t at = std::ranges::upper_bound(first_tasks, task) - first_tasks.begin() - 1;
    parts[at].run(groups[at], task - first_tasks[at]);
  });
  const int64_t results = problem.epilogue.results(problem.n());
  for (int64_t row = bounds.back(); row < problem.m(); ++row) {
    for (int64_t first = 0; first < results; first += kSpanLength) {
      std::array<std::array<float, kSpanLength>, 2> zeros{};
      finish_span(problem, kernels,
                  {0, row, first, std::min<int64_t>(kSpanLength, results - first)},
                  {zeros[0].data(), zeros[1].data()});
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
  const Part part(problem, kernels, batches, 0, problem.m());
  parallel_for(batches * part.tasks(),
               [&](int64_t task) { part.run(task / part.tasks(), task % part.tasks()); });
}

}  // namespace blockscale::cpu
