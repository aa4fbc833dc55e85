#include "engines/cpu/late_scales.hpp"

#include <algorithm>
#include <array>

#include "engines/cpu/decodable.hpp"

namespace blockscale::cpu {
namespace {

constexpr int kShortestBlock = 2 * kBlock;
// One block's sums stay in the first cache.
constexpr int kMostColumns = 128;
constexpr int kMostRows = kPadding;

// The scales of the side's rows at `k` of its depth, and then ones to fill the last vector.
bool load_scales(const Kernels& kernels, const Side& side, int64_t k, float* scales) {
  const PackJob& job = side.job;
  const auto rows = static_cast<int>(job.rows);
  std::fill(scales + (side.defers_scales ? rows : 0), scales + round_up(rows, kLineWords), 1.F);
  if (!side.defers_scales) return true;
  const Line line = job.operand.scale.transposed().row(job.first_k + k);
  kernels.load(line, job.first_row, rows, scales);
  uint32_t is_wild = 0;
  for (int row = 0; row < rows; ++row) {
    const auto exponent = static_cast<uint32_t>(exponent_of(scales[row]) + 127 - kLeastTameScale);
    is_wild |= static_cast<uint32_t>(exponent >= kLargestTameScale - kLeastTameScale) &
               static_cast<uint32_t>(scales[row] != 0);
  }
  return is_wild == 0;
}

// Where the block that holds `k` ends within the side's depth.
int64_t block_end(const Side& side, int64_t k) {
  const PackJob& job = side.job;
  const Axis axis = job.operand.scale.across;
  if (!side.defers_scales || axis.stride == 0) return job.depth;
  return std::min(job.depth, round_up(job.first_k + k + 1, axis.block) - job.first_k);
}

}  // namespace

bool can_defer_scales(const Operand& operand, const Shape& shape) {
  const View& scale = operand.scale;
  const int64_t block = scale.block[shape.rank - 1];
  return scale.type == DataType::FLOAT && !operand.global.is_present() &&
         visit_element_type(operand.data.type, []<DataType>() {}) &&
         (scale.stride[shape.rank - 1] == 0 || (block >= kShortestBlock && block % kBlock == 0));
}

PackJob job_to_pack(const Side& side) {
  PackJob job = side.job;
  if (!side.defers_scales) return job;
  static constinit auto ones = [] {
    std::array<uint8_t, 2 * kStripWords / kBlock> bytes{};
    bytes.fill(127);
    return bytes;
  }();
  job.operand.scale =
      side.is_decoded
          ? Matrix{ones.data(), DataType::FP8_E8M0, 1, -job.first_k / kBlock, {0, 1}, {1, kBlock}}
          : Matrix{nullptr, DataType::NOT_SET, 1, 0, {0, 1}, {0, 1}};
  return job;
}

bool multiply_with_late_scales(const Kernels& kernels, const Microkernel& kernel,
                               const Products& products, const Side& strip, const Side& panels,
                               Lookahead& lookahead) {
  constexpr int kPitch = kMostColumns + kLineWords;
  alignas(64) std::array<float, size_t{kMostRows} * kPitch> block_sums;
  std::array<float, kMostRows> of_rows;
  alignas(64) std::array<float, kSpanLength> of_columns;
  const Packing packing = kernel.panel_packing;
  for (int64_t k = 0, end = 0; k < strip.job.depth; k = end) {
    end = std::min(block_end(strip, k), block_end(panels, k));
    if (!load_scales(kernels, strip, k, of_rows.data()) ||
        !load_scales(kernels, panels, k, of_columns.data()))
      return false;
    const int first = words_for(packing, static_cast<int>(k));
    const int last =
        end == strip.job.depth ? products.words : words_for(packing, static_cast<int>(end));
    for (int column = 0; column < products.columns; column += kMostColumns) {
      const int columns = std::min(kMostColumns, products.columns - column);
      const Word* panel = products.panels + column / products.width * products.panel_size;
      kernel.multiply({products.rows, columns, last - first, products.strip + first,
                       panel + int64_t{first} * products.width, products.width, products.panel_size,
                       block_sums.data(), kPitch, false},
                      lookahead);
      if (!kernels.add_scaled({products.rows, columns, block_sums.data(), kPitch, of_rows.data(),
                               &of_columns[column], products.sums + column, products.sums_pitch,
                               products.accumulates || k > 0}))
        return false;
    }
  }
  return true;
}

}  // namespace blockscale::cpu
