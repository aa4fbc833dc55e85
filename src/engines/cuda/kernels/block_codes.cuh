// What decode(), apply_scale() and encode() give, in fewer of a GPU's instructions.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "engines/cuda/kernels/chunk.cuh"
#include "format/scale_rules.hpp"

namespace blockscale::cuda {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
constexpr bool kConvertsFp8 = true;
#else
constexpr bool kConvertsFp8 = false;
#endif

constexpr auto fp8_kind(DataType type) {
  return type == DataType::FP8_E4M3 ? __NV_E4M3 : __NV_E5M2;
}

template <DataType kType>
BLOCKSCALE_DEVICE float value_of(uint32_t code) {
  using enum DataType;
  constexpr TypeInfo kInfo = type_info(kType);
  if constexpr (kType == HALF) {
    return __half2float(__ushort_as_half(code));
  } else if constexpr ((kType == FP8_E4M3 || kType == FP8_E5M2) && kConvertsFp8) {
    return __half2float(__nv_cvt_fp8_to_halfraw(code, fp8_kind(kType)));
  } else if constexpr (kInfo.encoding == Encoding::kFinite) {
    // In FP32's fields, subnormal codes are subnormal too. They cost a GPU nothing.
    constexpr int kPlace = 23 - kInfo.mantissa_bits;
    constexpr uint32_t kFields = ~kMagnitudeMask | (codec::sign_bit(kInfo) - 1) << kPlace;
    const int extended = static_cast<int>(code << (32 - kInfo.bits)) >> (32 - kInfo.bits - kPlace);
    return float_of(extended & kFields) * power_of_two(127 - kInfo.bias);
  } else {
    return decode(kInfo, code);
  }
}

template <class Use>
BLOCKSCALE_DEVICE void with_value_type(DataType type, const Use& use) {
  visit_type<DataType::BFLOAT16, DataType::HALF, DataType::FLOAT>(type, use);
}

// Aligned neighbours of one of those types.
template <size_t kCount>
BLOCKSCALE_DEVICE std::array<float, kCount> load_values(DataType type, const uint8_t* base,
                                                        int64_t first) {
  std::array<float, kCount> values{};
  with_value_type(type, [&]<DataType kType>() {
    constexpr int kBits = type_info(kType).bits;
    const auto packed =
        *reinterpret_cast<const PackedChunk<kBits, kCount>*>(base + first * (kBits / 8));
#pragma unroll
    for (int at = 0; at < int{kCount}; ++at) values[at] = value_of<kType>(packed.code(at));
  });
  return values;
}

// The largest magnitude_bits(), or those of some NaN.
template <size_t kCount>
BLOCKSCALE_DEVICE uint32_t largest_magnitude(const std::array<float, kCount>& values) {
  float largest = 0;
#pragma unroll
  for (const float value : values)
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
  return bits_of(largest);
}

template <size_t kCount>
BLOCKSCALE_DEVICE void apply_scale(const BlockScale& scale, uint32_t amax_bits,
                                   std::array<float, kCount>& values) {
  const auto change_each = [&](const auto& scaled) {
#pragma unroll
    for (float& value : values) value = scaled(value);
  };
  const float operand = scale.operand;
  if (!scale.is_nan && !scale.divides) {
    change_each([&](float value) { return value * operand; });
  } else if (!scale.is_nan && amax_bits < bits_of(0x1p60F) && operand > 0x1p-60F &&
             operand < 0x1p60F) {
    // In this range, the nearest reciprocal and one correction round as a division does.
    const float reciprocal = __frcp_rn(operand);
    change_each([&](float value) {
      const float guess = value * reciprocal;
      return fmaf(-fmaf(operand, guess, -value), reciprocal, guess);
    });
  } else {
    change_each([&](float value) { return apply_scale(scale, value); });
  }
}

// The packed codes of kCount values, none of them NaN, that fill at most a word.
template <DataType kElement, int kCount>
BLOCKSCALE_DEVICE uint32_t word_of_codes(const float* values) {
  constexpr TypeInfo kInfo = type_info(kElement);
  uint32_t word = 0;
  if constexpr (kElement == DataType::MXINT8) {
#pragma unroll
    for (int at = 0; at < kCount; ++at)
      word = __funnelshift_r(
          word, codec::round_integer(kInfo, fminf(fmaxf(values[at], kInfo.lowest), kInfo.max)), 8);
    return word;
  } else if constexpr (kInfo.bits == 8 && kConvertsFp8) {
    const auto pair = [&](int at) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({values[at], values[at + 1]}, __NV_SATFINITE,
                                      fp8_kind(kElement));
    };
    return pair(0) | pair(2) << 16;
  } else {
    uint32_t signs = 0;
    uint32_t mask = 0;
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      const uint32_t magnitude = bits_of(fminf(fabsf(values[at]), kInfo.max));
      word = __funnelshift_r(word, codec::round_magnitude(kInfo, magnitude), kInfo.bits);
      signs = __funnelshift_l(bits_of(values[kCount - 1 - at]), signs, kInfo.bits);
      mask = mask << kInfo.bits | codec::sign_bit(kInfo);
    }
    return word >> (32 - kCount * kInfo.bits) | (signs & mask);
  }
}

template <DataType kElement, size_t kCount>
BLOCKSCALE_DEVICE auto pack_codes(const std::array<float, kCount>& values) {
  constexpr int kBits = type_info(kElement).bits;
  constexpr int kGroup = kBits == 4 && kCount >= 8 ? 8 : 4;
  std::array<uint32_t, kCount / kGroup> words;
#pragma unroll
  for (size_t at = 0; at < words.size(); ++at)
    words[at] = word_of_codes<kElement, kGroup>(&values[at * kGroup]);
  return PackedChunk<kBits, kCount>{PackedChunk<kBits * kGroup, kCount / kGroup>::of(words).units};
}

template <DataType kElement, size_t kCount>
struct QuantizedPiece {
  PackedChunk<type_info(kElement).bits, kCount> codes;
  uint32_t scale;

  // As piece `index` of a row, whose codes are aligned and whose scales are neighbours.
  BLOCKSCALE_DEVICE void store(uint8_t* row, uint8_t* scales, uint32_t index) const {
    constexpr uint32_t kPieces = 32 / kCount;
    store_global(reinterpret_cast<decltype(codes)*>(row) + index, codes);
    if (index % kPieces == 0) store_global(scales + index / kPieces, scale);
  }
};

// Neighbouring lanes, which are among `lanes`, have an MX block between them.
template <DataType kElement, size_t kCount>
BLOCKSCALE_DEVICE QuantizedPiece<kElement, kCount> quantize_piece(std::array<float, kCount> values,
                                                                  ScaleRule rule, uint32_t lanes) {
  uint32_t amax = largest_magnitude(values);
#pragma unroll
  for (int distance = 1; distance < 32 / int{kCount}; distance *= 2)
    amax = max(amax, __shfl_xor_sync(lanes, amax, distance));
  const BlockScale scale = power_of_two_scale(type_info(kElement), rule, amax);
  apply_scale(scale, amax, values);
  return {pack_codes<kElement>(values), scale.code};
}

// By a whole warp, for piece `index` of a row of a matmul's results.
template <size_t kCount>
BLOCKSCALE_DEVICE void quantize_into_row(const View& codes, int64_t first_code, uint8_t* scales,
                                         ScaleRule rule, const std::array<float, kCount>& values,
                                         int index, bool is_real) {
  visit_element_type(codes.type, [&]<DataType kElement>() {
    const auto piece = quantize_piece<kElement>(values, rule, kWholeWarp);
    if (is_real)
      piece.store(codes.base + first_byte(first_code, type_info(kElement).bits), scales, index);
  });
  __syncwarp();
}

}  // namespace blockscale::cuda
