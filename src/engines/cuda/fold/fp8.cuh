// Arithmetic on words of FP8 codes.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "engines/cuda/kernels/ptx.cuh"

namespace blockscale::cuda::fold {

// Four FP8 codes times a power of two that FP16 holds, or zero; to nearest even.
template <DataType kType>
BLOCKSCALE_DEVICE uint32_t scale_codes(uint32_t word, uint32_t factor) {
#define BLOCKSCALE_SCALE_CODES(type)                                               \
  asm("{ .reg .b16 low, high; .reg .b32 first, second; mov.b32 {low, high}, %0;\n" \
      "cvt.rn.f16x2." type " first, low; cvt.rn.f16x2." type                       \
      " second, high;\n"                                                           \
      "mul.rn.f16x2 first, first, %1; mul.rn.f16x2 second, second, %1;\n"          \
      "cvt.rn.satfinite." type ".f16x2 low, first; cvt.rn.satfinite." type         \
      ".f16x2 high, second;\n"                                                     \
      "mov.b32 %0, {low, high}; }"                                                 \
      : "+r"(word)                                                                 \
      : "r"(factor))
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare assembly text.
  if constexpr (kType == DataType::FP8_E5M2) {
    BLOCKSCALE_SCALE_CODES("e5m2x2");
  } else {
    BLOCKSCALE_SCALE_CODES("e4m3x2");
  }
#undef BLOCKSCALE_SCALE_CODES
  return word;
}

// 2^-shift twice, as FP16. It is zero from a shift of 25.
BLOCKSCALE_DEVICE uint32_t shift_factor(int shift) {
  const __half2_raw factor = __float2half2_rn(float_of((127 - min(shift, 64)) << 23));
  // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): assembly sets both halves.
  return factor.x | uint32_t{factor.y} << 16;
}

}  // namespace blockscale::cuda::fold
