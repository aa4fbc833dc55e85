#include "engines/cuda/kernels/sheet.hpp"

#include <algorithm>
#include <bit>

#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/kernels/tiles.hpp"

namespace blockscale::cuda {
namespace {

// Offsets within a patch then fit 32 bits.
constexpr int64_t kMostStep = int64_t{1} << 27;

bool has_sheet_axis(const View& view, int axis) {
  return view.stride[axis] == 0 || (std::abs(view.stride[axis]) <= kMostStep &&
                                    std::has_single_bit(static_cast<uint64_t>(view.block[axis])));
}

SheetAxis sheet_axis(const View& view, int axis) {
  const int shift = std::min(std::countr_zero(static_cast<uint64_t>(view.block[axis])), 30);
  return {static_cast<int>(view.stride[axis]), view.stride[axis] == 0 ? 30 : shift};
}

bool has_usual_types(const Operand& operand) {
  using enum DataType;
  const auto& [data, scale, global] = operand;
  if (data.slot < 0) return false;
  if (is_wide_float(data.type)) return !scale.is_present() && !global.is_present();
  return visit_element_type(data.type, []<DataType>() {}) && scale.slot >= 0 &&
         (scale.type == FP8_E8M0 || scale.type == FP8_E4M3 || scale.type == FLOAT) &&
         (!global.is_present() || global.type == FLOAT);
}

}  // namespace

std::vector<std::array<int, 2>> term_pairs(int of_a, int of_b) {
  std::vector<std::array<int, 2>> pairs;
  for (int order = 2; order >= 0; --order) {
    for (int a = std::max(0, order - of_b + 1); a <= std::min(order, of_a - 1); ++a)
      pairs.push_back({a, order - a});
  }
  return pairs;
}

Sheet sheet_of(const Operand& operand, const Shape& shape, int tile_rows) {
  const auto& [data, scale, global] = operand;
  const int rows = shape.rank - 2;
  const int k = shape.rank - 1;
  const bool along_k = runs_along_k(operand, shape);
  const int lines = along_k ? rows : k;
  const int columns = along_k ? k : rows;
  const auto shares_factors = [&](int axis) {
    return 1 << std::min(sheet_axis(operand.scale, axis).shift,
                         sheet_axis(operand.global, axis).shift);
  };
  const bool has_column_factors = shares_factors(columns) < kChunk;
  const int factors = has_column_factors ? columns : lines;
  const auto plane_of = [&](const View& view, int within) {
    return Plane{nullptr, sheet_axis(view, rows), sheet_axis(view, k), sheet_axis(view, within)};
  };
  bool is_regular = has_usual_types(operand) && data.block[rows] == 1 && data.block[k] == 1 &&
                    (data.stride[columns] == 1 || shape.dims[columns] == 1) &&
                    (!has_column_factors || shares_factors(lines) >= kPatchLines);
  for (const View* view : {&data, &scale, &global})
    is_regular &= has_sheet_axis(*view, rows) && has_sheet_axis(*view, k);
  const bool defers_scales =
      is_regular && tile_rows > 0 && scale.type == DataType::FLOAT && !global.is_present() &&
      1 << sheet_axis(scale, rows).shift >= tile_rows && 1 << sheet_axis(scale, k).shift >= kTile;
  const int bits = defers_scales ? kBfloat16Bits : significant_bits(operand, shape);
  return {.data = plane_of(data, lines),
          .scale = plane_of(scale, factors),
          .rows = static_cast<int>(shape.rows()),
          .depth = static_cast<int>(shape.columns()),
          .terms = static_cast<int>(ceil_div(bits, kBfloat16Bits)),
          .type = data.type,
          .scale_type = scale.type,
          .along_k = along_k,
          .is_regular = is_regular,
          .is_packed = has_lines(shape, data, columns, kChunk),
          .has_column_factors = has_column_factors,
          .has_global = global.is_present(),
          .has_one_global = global.stride[rows] == 0 && global.stride[k] == 0,
          .defers_global = defers_global(operand, shape),
          .defers_scales = defers_scales,
          .global = plane_of(global, factors)};
}

}  // namespace blockscale::cuda
