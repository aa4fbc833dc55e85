#include "problem/simplify.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>
#include <vector>

#include "base/indices.hpp"

namespace blockscale {
namespace {

using Views = std::span<View* const>;

// Keeps the axes that `order` lists, in that order; -1 adds an axis of extent 1.
void select_axes(Shape& shape, Views views, const std::vector<int>& order) {
  const auto select = [&](PerAxis& values, int64_t fill) {
    PerAxis selected;
    selected.fill(fill);
    for (size_t at = 0; at < order.size(); ++at) {
      if (order[at] >= 0) selected[at] = values[order[at]];
    }
    values = selected;
  };
  select(shape.dims, 1);
  shape.rank = static_cast<int>(order.size());
  for (View* view : views) {
    select(view->stride, 0);
    select(view->block, 1);
  }
}

void drop_axis(Shape& shape, Views views, int axis) {
  std::vector<int> order = indices(shape.rank);
  std::erase(order, axis);
  select_axes(shape, views, order);
}

// Whether a step along `outer` is the same as running off the end of the next axis.
bool continues(const Shape& shape, const View& view, int outer) {
  const int inner = outer + 1;
  if (view.stride[outer] == 0 && view.stride[inner] == 0 && view.block[inner] == 1) return true;
  return view.block[outer] == 1 && shape.dims[inner] % view.block[inner] == 0 &&
         view.stride[outer] == view.stride[inner] * (shape.dims[inner] / view.block[inner]);
}

bool merge_into_next(Shape& shape, Views views, int outer) {
  const auto can_merge = [&](const View* view) { return continues(shape, *view, outer); };
  if (shape.dims[outer] != 1 && !std::ranges::all_of(views, can_merge)) return false;
  shape.dims[outer + 1] *= shape.dims[outer];
  drop_axis(shape, views, outer);
  return true;
}

bool fold_last_batch_axis(MatmulProblem& problem) {
  Shape& shape = problem.shape;
  const int axis = shape.rank - 3;
  if (axis < 0 || !is_constant_along(problem.b, axis)) return false;
  std::vector row_views{&problem.a.data,         &problem.a.scale,
                        &problem.a.global,       &problem.a_source.values,
                        &problem.c_target.codes, &problem.c_target.scales};
  std::ranges::copy(problem.result_views(), std::back_inserter(row_views));
  for (View* view : row_views) {
    if (problem.m() == 1) {
      view->stride[axis + 1] = view->stride[axis];
      view->block[axis + 1] = view->block[axis];
    } else if (!continues(shape, *view, axis)) {
      return false;
    }
  }
  shape.dims[axis + 1] *= shape.dims[axis];
  drop_axis(shape, problem.views(), axis);
  return true;
}

// Kernels read a scale or a bias once for a column. One that varies down the rows and ends the
// epilogue does as well in the last operand's place.
void move_varying_term_last(Epilogue& epilogue, int row_axis) {
  if (epilogue.is_gated() || epilogue.last.is_present() || epilogue.sides[0] != EpilogueSide())
    return;
  const bool is_scale = !epilogue.bias.is_present();
  View& term = is_scale ? epilogue.scale : epilogue.bias;
  if (term.stride[row_axis] == 0) return;
  epilogue.last = std::exchange(term, is_scale ? Epilogue().scale : Epilogue().bias);
  epilogue.last_multiplies = is_scale;
}

void simplify_batches(MatmulProblem& problem) {
  Shape& shape = problem.shape;
  for (int axis = shape.rank - 3; axis >= 0; --axis) {
    if (shape.dims[axis] == 1) {
      drop_axis(shape, problem.views(), axis);
    } else if (axis < shape.rank - 3) {
      merge_into_next(shape, problem.views(), axis);
    }
  }
  while (fold_last_batch_axis(problem)) {
  }
}

}  // namespace

int fastest_axis(const Shape& shape, const View& view) {
  int best = -1;
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (shape.dims[axis] == 1 || view.stride[axis] == 0) continue;
    if (best < 0 || std::abs(view.stride[axis]) <= std::abs(view.stride[best])) best = axis;
  }
  return best < 0 ? shape.rank - 1 : best;
}

void simplify_elementwise(Shape& shape, Views views, int last_axis, const View& guide) {
  std::vector<int> order = indices(shape.rank);
  std::erase_if(order, [&](int axis) { return axis == last_axis || shape.dims[axis] == 1; });
  std::ranges::stable_sort(order, std::greater(),
                           [&](int axis) { return std::abs(guide.stride[axis]); });
  order.push_back(last_axis);
  select_axes(shape, views, order);
  for (int outer = shape.rank - 2; outer >= 0; --outer) merge_into_next(shape, views, outer);
  if (shape.rank == 1) select_axes(shape, views, {-1, 0});
}

void simplify_matmul(MatmulProblem& problem) {
  if (!problem.is_grouped()) simplify_batches(problem);
  const int rows = problem.shape.rank - 2;
  if (problem.n() > 1 && problem.m() > 1 && !problem.is_grouped() && !problem.epilogue.is_gated() &&
      std::abs(problem.c.stride[rows]) < std::abs(problem.c.stride[rows + 1])) {
    problem = with_operands_swapped(problem);
  }
  move_varying_term_last(problem.epilogue, rows);
}

}  // namespace blockscale
