#include "engines/cuda/vendor_product.hpp"

#include <algorithm>

#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/kernels/tiles.hpp"

namespace blockscale::cuda {
namespace {

// One slice of a small result would leave most of the GPU idle.
int slices_at_once(const MatmulProblem& problem, int64_t slices, int multiprocessors) {
  if (problem.shape.rank > 2) return 1;
  constexpr int64_t kVendorTile = 128;
  const int64_t tiles = ceil_div(problem.m(), kVendorTile) * ceil_div(problem.n(), kVendorTile);
  const int64_t most = std::max<int64_t>(int64_t{4} * multiprocessors / tiles, 1);
  return static_cast<int>(slices / ceil_div(slices, most));
}

}  // namespace

VendorProduct::VendorProduct(const MatmulProblem& problem, const DeviceInfo& device,
                             bool is_aligned)
    : sheets(as_half_if_possible(problem, sheets_of(problem))),
      alignment(is_aligned ? kChunk : 1),
      stay(operands_in_place(problem, sheets, alignment)),
      slice(std::min(longest_slice(problem), round_up(problem.k, alignment))),
      parts(
          slices_at_once(problem, round_up(problem.k, alignment) / slice, device.multiprocessors)) {
  stay[1] &= problem.n() % alignment == 0;
  const auto& [a, b] = sheets;
  const bool is_one_product = term_pairs(sheets).size() == 1 && slice >= problem.k;
  const DataType type = problem.c.type;
  // Its fast kernels take one factor for all sums.
  writes_c = (type == DataType::FLOAT || (type == a.term_type() && is_one_product)) && parts == 1 &&
             !a.has_factor_table() && !b.has_factor_table() &&
             is_vendor_layout(problem.c, problem.shape, true, alignment) &&
             (a.along_k || problem.m() % alignment == 0);
  applies_factors = writes_c && (a.has_row_factors || b.has_row_factors);
}

}  // namespace blockscale::cuda
