// Rewrites a problem's index space into the fewest, longest axes, without changing its result.
#pragma once

#include <span>

#include "problem/problem.hpp"

namespace blockscale {

// The axis along which a view steps least; the last axis if it steps along none.
int fastest_axis(const Shape& shape, const View& view);

// For problems whose indices are independent. `last_axis` becomes the last; the others follow the
// memory order of `guide`, which is one of `views`.
void simplify_elementwise(Shape& shape, std::span<View* const> views, int last_axis,
                          const View& guide);

// Without groups, merges batch axes, and folds them into M where all batches share one b. A
// column-major c becomes a row-major one, with the operands swapped.
void simplify_matmul(MatmulProblem& problem);

}  // namespace blockscale
