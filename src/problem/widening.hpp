// What the fast matmul routes of every engine must know before they turn an operand into FP32 or
// BF16 numbers.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "problem/problem.hpp"

namespace blockscale {

// Whether memory runs along K, the operand's last axis, rather than along its rows.
BLOCKSCALE_INLINE bool runs_along_k(const Operand& operand, const Shape& shape) {
  const int64_t row_step = std::abs(operand.data.stride[shape.rank - 2]);
  const int64_t k_step = std::abs(operand.data.stride[shape.rank - 1]);
  return row_step == 0 || (k_step != 0 && k_step <= row_step);
}

// A global scale that is constant along K is split in two. Its power of two goes into the widened
// values, which so stay exact and near their real size; the rest multiplies the finished sums.
BLOCKSCALE_INLINE bool defers_global(const Operand& operand, const Shape& shape) {
  return operand.global.is_present() && operand.global.stride[shape.rank - 1] == 0;
}

struct SplitGlobal {
  float early;
  float late;
};

// The late part is at least 1 and less than 2 in size, whatever the scale.
BLOCKSCALE_INLINE SplitGlobal split_global(float global) {
  int exponent = exponent_of(global);
  if (global == 0 || exponent == 128) return {global, 1};
  if (exponent == -127) exponent = exponent_of(global * 0x1p24F) - 24;
  // Two factors, since a subnormal global scale's exponent is past FP32's own.
  const int half = exponent / 2;
  return {power_of_two(half) * power_of_two(exponent - half),
          global * power_of_two(-half) * power_of_two(half - exponent)};
}

// The bits that hold any widened value exactly, or FP32's 24 where that takes more.
inline int significant_bits(const Operand& operand, const Shape& shape) {
  if (operand.global.is_present() && !defers_global(operand, shape)) return 24;
  const int scale_bits = type_info(operand.scale.type).mantissa_bits;
  const int element_bits = type_info(operand.data.type).mantissa_bits + 1;
  return std::min(24, element_bits + (scale_bits > 0 ? scale_bits + 1 : 0));
}

constexpr int kBfloat16Bits = 8;

// value * factor. Sets `unfit` if a fast route cannot use the product: it is infinite, or below
// `smallest` though neither factor is zero. NaN is fit, since it spreads as it should.
BLOCKSCALE_INLINE float checked_product(float value, float factor, uint32_t& unfit,
                                        float smallest = 0x1p-126F) {
  const float product = value * factor;
  const uint32_t magnitude = magnitude_bits(product);
  const bool is_tiny = (magnitude < bits_of(smallest)) & (value != 0) & (factor != 0);
  unfit |= static_cast<uint32_t>(is_tiny | (magnitude == kInfinityBits));
  return product;
}

// What is left of a row's global scale to multiply the finished sums.
BLOCKSCALE_INLINE float late_global(const Matrix& global, int64_t row) {
  return global.across.stride == 0 ? split_global(global.row(row).load(0)).late : 1;
}

}  // namespace blockscale
