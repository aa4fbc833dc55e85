// How codes become 16-bit numbers in registers. See docs/fused.md.
//
// A code's fields are moved into those of the 16-bit type, where they read as its value times a
// small power of two: the raw number. One multiplication by a factor applies the block's scale.
// The result is exact while the scale byte lies in a window.
#pragma once

#include <algorithm>

#include "format/codec.hpp"

namespace blockscale::cuda::fused {

// BF16 weights are this many binades too small, which brings the factors of large scales into
// range.
constexpr int kBfloat16Unit = 16;
// A sum below this in those units may have lost bits that the true one would have kept.
constexpr float kLeastSafeSum = 0x1p-100F;

// An FP16 window follows the scales of its row. Its top stays within these, so that sums stay in
// FP32's range when it moves.
constexpr int kLowestWindowTop = 77;
constexpr int kHighestWindowTop = 147;

// With a narrower one, ordinary weights would often be suspects.
constexpr int kLeastWindowSpan = 4;

// The exponents of a global scale that E4M3 block scales may come with.
constexpr int kLeastGlobalExponent = -100;
constexpr int kMostGlobalExponent = 8;

constexpr uint32_t twice(int half) { return static_cast<uint32_t>(half) * 0x10001U; }

struct Decoding {
  // From two codes at the top of sign-extended bytes to two raw numbers.
  uint32_t multiplier = 1;
  uint32_t mask = 0;
  int raw_exponent = 0;        // A raw number is the value times 2 to this.
  uint32_t least_special = 0;  // The raw magnitude of the first code that is Inf or NaN.

  int window_low = 0;
  int window_span = 0;
  int least_factor = 0;  // The exponent of the factor at the window's low end.
  // For two scales' distances above that end, each plus 0x8000: what they are taken from to see
  // whether they pass the window, and what turns them into factors once they are shifted.
  uint32_t window_end = 0;
  uint32_t factor_offset = 0;
  int token_lift = 0;  // FP16 tokens are this many binades too large.

  constexpr Decoding() = default;
  // FP16 weights may lie `room` binades below its normal range.
  constexpr Decoding(DataType element_type, DataType wide_type, int room = 10, int lift = 0)
      : token_lift(lift) {
    const TypeInfo element = type_info(element_type);
    const TypeInfo wide = type_info(wide_type);
    const bool is_integer = element.encoding == Encoding::kSigned;
    const int gap = wide.mantissa_bits - element.mantissa_bits;
    const int last_place = is_integer ? -element.bias : 1 - element.bias - element.mantissa_bits;
    const int wide_last_place = 1 - wide.bias - wide.mantissa_bits;
    raw_exponent = is_integer ? wide_last_place - last_place : element.bias - wide.bias;
    if (!is_integer) {
      multiplier = 1U << (gap - (8 - element.bits));
      mask = twice(static_cast<int>(0x8000 | (codec::sign_bit(element) - 1) << gap));
      least_special = (encode(element, element.max) + 1) << gap;
    }
    const bool is_half = wide_type == DataType::HALF;
    const int top = exponent_of(element.max);
    least_factor =
        std::max(1 - wide.bias, 1 - wide.bias - (is_half ? std::min(room, wide.mantissa_bits) : 0) -
                                    last_place - raw_exponent);
    window_span = std::min(wide.bias, wide.bias - top - raw_exponent) - least_factor;
    window_low =
        is_half ? 127 + 4 - top - window_span : 127 + kBfloat16Unit + least_factor + raw_exponent;
    window_end = twice(0x10000 + window_span);
    factor_offset = (twice(least_factor + wide.bias) - twice(0x8000)) << wide.mantissa_bits;
  }

  // What a row's sums must be multiplied by, as an exponent, if its window starts at `low`.
  BLOCKSCALE_INLINE constexpr int unit_exponent(int low) const {
    return low - 127 - least_factor - raw_exponent - token_lift;
  }
};

}  // namespace blockscale::cuda::fused
