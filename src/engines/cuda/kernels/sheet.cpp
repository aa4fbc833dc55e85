#include "engines/cuda/kernels/sheet.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>

#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/kernels/tiles.hpp"
#include "engines/cuda/subnormals.hpp"

namespace blockscale::cuda {
namespace {

// Offsets within a patch then fit 32 bits.
constexpr int64_t kMostStep = int64_t{1} << 27;
// The last term of a smaller value is subnormal, and can lose bits.
constexpr float kLeastWithTerms = 0x1p-102F;

bool has_sheet_axis(const View& view, int axis) {
  return view.stride[axis] == 0 || (std::abs(view.stride[axis]) <= kMostStep &&
                                    std::has_single_bit(static_cast<uint64_t>(view.block[axis])));
}

SheetAxis sheet_axis(const View& view, int axis) {
  const int shift = std::min(std::countr_zero(static_cast<uint64_t>(view.block[axis])), 30);
  return {static_cast<int>(view.stride[axis]), view.stride[axis] == 0 ? 30 : shift};
}

bool has_usual_types(const Operand& operand, const Shape& shape) {
  using enum DataType;
  const auto& [data, scale, global] = operand;
  if (data.slot < 0) return false;
  if (is_wide_float(data.type)) return !scale.is_present() && !global.is_present();
  return visit_element_type(data.type, []<DataType>() {}) && scale.slot >= 0 &&
         (scale.type == FP8_E8M0 || scale.type == FP8_E4M3 || scale.type == FLOAT) &&
         (!global.is_present() || (global.type == FLOAT && defers_global(operand, shape)));
}

Sheet sheet_of(const MatmulProblem& problem, bool is_b, int tile_rows) {
  const Operand& operand = is_b ? problem.b : problem.a;
  const Shape shape = operand_shape(problem, operand, is_b ? problem.n() : problem.m());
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
  const bool has_batch_steps =
      shape.rank == 2 || (shape.rank == 3 && data.block[0] * scale.block[0] * global.block[0] == 1);
  const auto plane_of = [&](const View& view, int within) {
    return Plane{nullptr, sheet_axis(view, rows), sheet_axis(view, k), sheet_axis(view, within),
                 has_batch_steps && shape.rank == 3 && shape.dims[0] > 1 ? view.stride[0] : 0};
  };
  bool is_regular = has_usual_types(operand, shape) && data.block[rows] == 1 &&
                    data.block[k] == 1 && (data.stride[columns] == 1 || shape.dims[columns] == 1) &&
                    (!has_column_factors || shares_factors(lines) >= kPatchLines);
  for (const View* view : {&data, &scale, &global})
    is_regular &= has_sheet_axis(*view, rows) && has_sheet_axis(*view, k);
  const bool defers_scales =
      is_regular && tile_rows > 0 && scale.type == DataType::FLOAT && !global.is_present() &&
      1 << sheet_axis(scale, rows).shift >= tile_rows && 1 << sheet_axis(scale, k).shift >= kTile;
  const int bits = defers_scales ? kBfloat16Bits : significant_bits(operand, shape);
  return {
      .data = plane_of(data, lines),
      .scale = plane_of(scale, factors),
      .rows = static_cast<int>(shape.rows()),
      .depth = static_cast<int>(shape.columns()),
      .terms = static_cast<int>(ceil_div(bits, kBfloat16Bits)),
      .type = data.type,
      .scale_type = scale.type,
      .least_value = bits > kBfloat16Bits ? kLeastWithTerms : 0x1p-126F,
      .along_k = along_k,
      .is_regular = is_regular,
      .has_batch_steps = has_batch_steps,
      .is_packed = has_lines(shape, data, columns, kChunk),
      .has_column_factors = has_column_factors,
      .defers_global = defers_global(operand, shape),
      .has_row_factors = defers_global(operand, shape),
      .has_one_global = global.stride == PerAxis{},
      .defers_scales = defers_scales,
      .needs_check = data.type == DataType::BFLOAT16 && !scale.is_present() &&
                     subnormal_excess(problem, data.type, is_b ? problem.a : problem.b, true) > 0,
      .global = plane_of(global, factors)};
}

}  // namespace

Sheets sheets_of(const MatmulProblem& problem, int tile_rows) {
  return {sheet_of(problem, false, tile_rows), sheet_of(problem, true, tile_rows)};
}

Sheets as_half_if_possible(const MatmulProblem& problem, Sheets sheets) {
  const auto is_half = [](const Sheet& sheet) { return sheet.type == DataType::HALF; };
  const auto can_be_half = [&](const Sheet& sheet) {
    return sheet.is_regular && (is_half(sheet) || (bit_width(sheet.type) <= 8 && sheet.terms == 1));
  };
  if (std::ranges::none_of(sheets, is_half) || !std::ranges::all_of(sheets, can_be_half))
    return sheets;
  constexpr TypeInfo kHalf = type_info(DataType::HALF);
  constexpr float kLastPlace = decode(kHalf, 1);
  for (const auto& [sheet, other] :
       {std::tie(sheets[0], problem.b), std::tie(sheets[1], problem.a)}) {
    sheet.is_half = true;
    sheet.terms = 1;
    if (is_half(sheet)) {
      sheet.lift = subnormal_excess(problem, DataType::HALF, other, true);
      sheet.has_row_factors = sheet.lift > 0;
      continue;
    }
    sheet.has_row_factors = true;
    const TypeInfo element = type_info(sheet.type);
    const int scale_bits = sheet.defers_scales ? 0 : type_info(sheet.scale_type).mantissa_bits;
    sheet.least_value =
        std::ldexp(kLastPlace, subnormal_excess(problem, DataType::HALF, other, true));
    sheet.least_factor =
        std::max(std::ldexp(kLastPlace, scale_bits), sheet.least_value) / decode(element, 1);
    sheet.most_factor = kHalf.max / std::ceil(element.max);
  }
  return sheets;
}

std::array<bool, 2> operands_in_place(const MatmulProblem& problem, const Sheets& sheets,
                                      int alignment) {
  const auto stays = [&](const Operand& operand, const Sheet& sheet) {
    return sheet.type == sheet.term_type() && sheet.lift == 0 && !operand.scale.is_present() &&
           !operand.global.is_present() && problem.k % alignment == 0 &&
           is_vendor_layout(operand.data, operand_shape(problem, operand, sheet.rows),
                            sheet.along_k, alignment);
  };
  return {stays(problem.a, sheets[0]), stays(problem.b, sheets[1])};
}

std::vector<std::array<int, 2>> term_pairs(const Sheets& sheets) {
  std::vector<std::array<int, 2>> pairs;
  for (int order = 2; order >= 0; --order) {
    for (int a = std::max(0, order - sheets[1].terms + 1);
         a <= std::min(order, sheets[0].terms - 1); ++a)
      pairs.push_back({a, order - a});
  }
  return pairs;
}

int64_t longest_slice(const MatmulProblem& problem) {
  const int64_t all = round_up(problem.k, kChunk);
  if (problem.allows_fp8_sums || type_info(problem.c.type).mantissa_bits < kBfloat16Bits)
    return all;
  // Products of more bits lose more. On an H100 each of these depths drifts by about 6e-6.
  const int bits =
      significant_bits(problem.a, problem.shape) + significant_bits(problem.b, problem.shape);
  const int64_t depth = bits <= 8 ? 8192 : (bits <= 16 ? 2048 : 1024);
  return std::min(all, problem.c.type == DataType::HALF ? 4 * depth : depth);
}

}  // namespace blockscale::cuda
