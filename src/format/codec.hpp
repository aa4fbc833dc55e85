// Codes to FP32 and back, for every type, on host and device. Branches depend on the type alone;
// choices between values are selects, so that loops over these functions vectorise.
#pragma once

#include <algorithm>
#include <cstdint>

#include "format/type_table.hpp"

namespace blockscale {

constexpr uint32_t kMagnitudeMask = 0x7fffffffU;
constexpr uint32_t kInfinityBits = 0x7f800000U;
constexpr uint32_t kNanBits = 0x7fc00000U;

BLOCKSCALE_INLINE constexpr uint32_t bits_of(float value) {
  return __builtin_bit_cast(uint32_t, value);
}
BLOCKSCALE_INLINE constexpr float float_of(uint32_t bits) {
  return __builtin_bit_cast(float, bits);
}
// Orders as the magnitudes do, with NaN above Inf.
BLOCKSCALE_INLINE constexpr uint32_t magnitude_bits(float value) {
  return bits_of(value) & kMagnitudeMask;
}
// For exponents from -127 to 127.
BLOCKSCALE_INLINE constexpr float power_of_two(int exponent) {
  return float_of(exponent == -127 ? 0x00400000U : static_cast<uint32_t>(exponent + 127) << 23);
}
// floor(log2 |value|) for a normal value; -127 for zero and subnormals; 128 for Inf and NaN.
BLOCKSCALE_INLINE constexpr int exponent_of(float value) {
  return static_cast<int>(magnitude_bits(value) >> 23) - 127;
}

namespace codec {

BLOCKSCALE_INLINE constexpr uint32_t sign_bit(const TypeInfo& type) {
  return 1U << (type.bits - 1);
}
BLOCKSCALE_INLINE constexpr uint32_t infinity_code(const TypeInfo& type) {
  return sign_bit(type) - (1U << type.mantissa_bits);
}
// What turns a normal code, shifted to FP32's fields, into FP32's bias.
BLOCKSCALE_INLINE constexpr uint32_t rebias(const TypeInfo& type) {
  return static_cast<uint32_t>(127 - type.bias) << 23;
}

BLOCKSCALE_INLINE constexpr float decode_float(const TypeInfo& type, uint32_t code) {
  if (type.bias == 127) return float_of(code << (32 - type.bits));
  const uint32_t magnitude = code & (sign_bit(type) - 1);
  const uint32_t normal = (magnitude << (23 - type.mantissa_bits)) + rebias(type);
  // Read with a leading one, a subnormal code is half its value plus half the smallest normal.
  const float half_subnormal = float_of(normal) - power_of_two(-type.bias);
  uint32_t bits =
      magnitude < (1U << type.mantissa_bits) ? bits_of(half_subnormal + half_subnormal) : normal;
  if (type.encoding == Encoding::kIeee) {
    bits = magnitude >= infinity_code(type) ? normal | kInfinityBits : bits;
  } else if (type.encoding == Encoding::kNanAtTop) {
    bits = magnitude == sign_bit(type) - 1 ? kNanBits : bits;
  } else if (type.encoding == Encoding::kNanAtMinusZero) {
    bits = code == sign_bit(type) ? kNanBits : bits;
  }
  return float_of(bits | ((code << (32 - type.bits)) & ~kMagnitudeMask));
}

// Rounds a magnitude that is not NaN to the nearest code, ties to even. Bit 23 and those above it
// are arbitrary.
BLOCKSCALE_INLINE constexpr uint32_t round_magnitude(const TypeInfo& type, uint32_t magnitude) {
  const int dropped = 23 - type.mantissa_bits;
  if (type.bias == 127)
    return (magnitude + (1U << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1)) >> dropped;
  // Adding a number whose last place is the type's makes the FPU do the rounding. Its own low bits
  // hold what the exponent adds to the code.
  const uint32_t least = 128 - type.bias;
  const uint32_t exponent = (magnitude > least << 23 ? magnitude : least << 23) >> 23;
  const uint32_t anchor = exponent * ((1U << 23) + (1U << type.mantissa_bits)) +
                          ((dropped << 23) - (least << type.mantissa_bits));
  return bits_of(float_of(magnitude) + float_of(anchor));
}

BLOCKSCALE_INLINE constexpr uint32_t encode_float(const TypeInfo& type, float value) {
  const uint32_t magnitude = magnitude_bits(value);
  const bool is_nan = magnitude > kInfinityBits;
  if (type.bits == 32) return is_nan ? kNanBits : bits_of(value);
  // With FP32's exponent, Inf rounds to itself and no carry reaches the sign.
  if (type.bias == 127) return is_nan ? sign_bit(type) - 1 : round_magnitude(type, bits_of(value));
  // The power of two above a wide float's largest number encodes as its Inf.
  const uint32_t limit =
      is_wide_float(type) ? static_cast<uint32_t>(type.bias + 128) << 23 : bits_of(type.max);
  const uint32_t code =
      round_magnitude(type, magnitude < limit ? magnitude : limit) & (sign_bit(type) - 1);
  const uint32_t sign = (bits_of(value) >> (32 - type.bits)) & sign_bit(type);
  if (type.encoding == Encoding::kNanAtMinusZero) {
    const uint32_t number = code == 0 ? 0 : code | sign;
    return is_nan ? sign_bit(type) : number;
  }
  const uint32_t nan = type.encoding == Encoding::kFinite ? 0 : sign_bit(type) - 1;
  return is_nan ? nan : code | sign;
}

// In [2^23, 2^24) the last place is 1, and the low bits are the two's complement code.
BLOCKSCALE_INLINE constexpr uint32_t round_integer(const TypeInfo& type, float within_range) {
  return bits_of(within_range * power_of_two(type.bias) + 0x1.8p23F);
}

BLOCKSCALE_INLINE constexpr uint32_t encode_integer(const TypeInfo& type, float value) {
  const float above = value > type.lowest ? value : type.lowest;
  const float clamped = above < type.max ? above : type.max;
  const uint32_t code = round_integer(type, clamped);
  return magnitude_bits(value) > kInfinityBits ? 0 : code & ((1U << type.bits) - 1);
}

// Truncates, as hipDNN's conversion does. Block scales come from the scale rules instead.
BLOCKSCALE_INLINE constexpr uint32_t encode_exponent(float value) {
  if (magnitude_bits(value) > kInfinityBits) return 255;
  if (value <= 0) return 0;
  return bits_of(value) == kInfinityBits ? 254 : bits_of(value) >> 23;
}

}  // namespace codec

// Exact. `code` has no bits set above the type's width.
BLOCKSCALE_INLINE constexpr float decode(const TypeInfo& type, uint32_t code) {
  switch (type.encoding) {
    case Encoding::kExponent:
      return code == 255 ? float_of(kNanBits) : power_of_two(static_cast<int>(code) - 127);
    case Encoding::kSigned:
      return static_cast<float>(static_cast<int32_t>(code << (32 - type.bits)) >>
                                (32 - type.bits)) *
             power_of_two(-type.bias);
    case Encoding::kUnsigned:
      return static_cast<float>(static_cast<int32_t>(code));
    case Encoding::kBoolean:
      return code != 0 ? 1.F : 0.F;
    default:
      return codec::decode_float(type, code);
  }
}

// To nearest, ties to even. NaN gives one fixed code, which is 0 in types that have no NaN.
BLOCKSCALE_INLINE constexpr uint32_t encode(const TypeInfo& type, float value) {
  switch (type.encoding) {
    case Encoding::kExponent:
      return codec::encode_exponent(value);
    case Encoding::kSigned:
    case Encoding::kUnsigned:
      return codec::encode_integer(type, value);
    case Encoding::kBoolean:
      return value != 0 ? 1 : 0;
    default:
      return codec::encode_float(type, value);
  }
}

}  // namespace blockscale
