// From a block's largest magnitude to its scale, and from there to its elements.
#pragma once

#include <cstdint>

#include "format/codec.hpp"

namespace blockscale {

// A block's stored scale, and how to apply it.
struct BlockScale {
  uint32_t code = 0;
  // Powers of two multiply by their exact reciprocal; all other scales divide.
  bool divides = false;
  float operand = 1;
  // The block holds NaN or Inf. Its elements are written as zeros.
  bool is_nan = false;
};

BLOCKSCALE_INLINE constexpr float apply_scale(const BlockScale& scale, float value) {
  const float scaled = scale.divides ? value / scale.operand : value * scale.operand;
  return scale.is_nan ? 0.F : scaled;
}

// The exponent s of the scale 2^s, for a finite magnitude.
BLOCKSCALE_INLINE constexpr int scale_exponent(const TypeInfo& element, ScaleRule rule,
                                               float amax) {
  constexpr uint32_t kFraction = 0x007fffffU;
  const bool subnormal = amax < 0x1p-126F;
  const float normal = subnormal ? amax * 0x1p64F : amax;
  const uint32_t fraction = bits_of(normal) & kFraction;
  uint32_t keeps_up_to = kFraction;
  if (rule == ScaleRule::RCEIL) keeps_up_to = bits_of(element.max) & kFraction;
  if (rule == ScaleRule::EVEN) keeps_up_to = kFraction - (0x00400000U >> element.mantissa_bits);
  if (rule == ScaleRule::CEIL) keeps_up_to = 0;
  const int exponent = exponent_of(normal) - (subnormal ? 64 : 0) - exponent_of(element.max) +
                       (fraction > keeps_up_to ? 1 : 0);
  const int capped = exponent < 127 ? exponent : 127;
  return capped > -127 ? capped : -127;
}

BLOCKSCALE_INLINE constexpr BlockScale power_of_two_scale(const TypeInfo& element, ScaleRule rule,
                                                          uint32_t amax_bits) {
  const bool is_nan = amax_bits >= kInfinityBits;
  const int exponent = scale_exponent(element, rule, float_of(amax_bits));
  return {is_nan ? 255 : static_cast<uint32_t>(exponent + 127), false, power_of_two(-exponent),
          is_nan};
}

// NVFP4's: E4M3 to nearest, under a global scale. A global scale that is not finite and positive
// makes the block NaN, since a device cannot report it any other way.
BLOCKSCALE_INLINE constexpr BlockScale two_level_scale(const TypeInfo& element, uint32_t amax_bits,
                                                       float global) {
  constexpr TypeInfo kScale = type_info(DataType::FP8_E4M3);
  const bool is_nan = (amax_bits >= kInfinityBits) | (bits_of(global) - 1 >= kInfinityBits - 1);
  const float ideal = (float_of(amax_bits) / element.max) / global;
  const uint32_t nearest = encode(kScale, ideal);
  const uint32_t code = nearest + static_cast<uint32_t>((nearest == 0) & (amax_bits != 0));
  const float divisor = decode(kScale, code) * global;
  return {is_nan ? 0x7f : code, true, divisor > 0 ? divisor : 1.F, is_nan};
}

// hipDNN's rule for FLOAT, HALF and BFLOAT16 scales: the smallest that clips nothing.
BLOCKSCALE_INLINE constexpr BlockScale float_scale(const TypeInfo& element, const TypeInfo& type,
                                                   uint32_t amax_bits) {
  if (amax_bits >= kInfinityBits) return {encode(type, float_of(kNanBits)), true, 1, true};
  const double ideal = static_cast<double>(float_of(amax_bits)) / element.max;
  uint32_t code = encode(type, type.max);
  if (ideal < type.max) {
    code = encode(type, static_cast<float>(ideal));
    if (decode(type, code) < ideal) ++code;
  }
  return {code, true, code == 0 ? 1.F : decode(type, code), false};
}

// `amax_bits` is the largest magnitude_bits() of the block.
BLOCKSCALE_INLINE constexpr BlockScale block_scale(const TypeInfo& element, const TypeInfo& scale,
                                                   ScaleRule rule, uint32_t amax_bits,
                                                   float global) {
  if (scale.encoding == Encoding::kExponent) return power_of_two_scale(element, rule, amax_bits);
  if (is_wide_float(scale)) return float_scale(element, scale, amax_bits);
  return two_level_scale(element, amax_bits, global);
}

// What an element adds to the search for a global scale: NaN and Inf add nothing.
BLOCKSCALE_INLINE constexpr uint32_t finite_magnitude_bits(float value) {
  return magnitude_bits(value) < kInfinityBits ? magnitude_bits(value) : 0;
}

// The global scale that maps the largest finite magnitude to the largest scale and element.
BLOCKSCALE_INLINE constexpr float global_scale(const TypeInfo& element, uint32_t amax_bits) {
  const float scale = float_of(amax_bits) / (element.max * type_info(DataType::FP8_E4M3).max);
  if (amax_bits == 0) return 1;
  return scale > 0x1p-126F ? scale : 0x1p-126F;
}

// The order of the two products matches the divisor that quantized the element.
BLOCKSCALE_INLINE constexpr float dequantized(float element, float scale, float global) {
  return element * (scale * global);
}

}  // namespace blockscale
