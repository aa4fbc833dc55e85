// Products of operands that both lie in shared memory, in boxes of 64 x 64 numbers of 16 bits.
#pragma once

#include "engines/cuda/kernels/wgmma.cuh"

namespace blockscale::cuda::tiled {

constexpr int kBoxBytes = 64 * 64 * 2;

// For 16 of K, from `k` on, in boxes that follow each other from `address`.
BLOCKSCALE_DEVICE uint64_t boxes_descriptor(uint32_t address, bool along_k, int k) {
  constexpr uint32_t kBoxesApart = (kBoxBytes >> 4) << 16;
  return matrix_descriptor((address & 0x3ffff) / 16 + (along_k ? k / 8 : k * 8 + kBoxesApart));
}

// clang-format off
#define BLOCKSCALE_SUMS_256 BLOCKSCALE_SUMS_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define BLOCKSCALE_BOX_OPERANDS "l"(a), "l"(b), "n"(kIsAAlongK ? 0 : 1), "n"(kIsBAlongK ? 0 : 1)
#define BLOCKSCALE_BOX_PRODUCT(types) \
  if constexpr (kCount == 64) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." types \
      " {" BLOCKSCALE_SUMS_128 "}, %64, %65, 1, 1, 1, %66, %67;" \
      : BLOCKSCALE_32_SUMS(0), BLOCKSCALE_32_SUMS(32) : BLOCKSCALE_BOX_OPERANDS); \
  if constexpr (kCount == 128) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." types \
      " {" BLOCKSCALE_SUMS_256 "}, %128, %129, 1, 1, 1, %130, %131;" \
      : BLOCKSCALE_32_SUMS(0), BLOCKSCALE_32_SUMS(32), BLOCKSCALE_32_SUMS(64), BLOCKSCALE_32_SUMS(96) \
      : BLOCKSCALE_BOX_OPERANDS);
// clang-format on

// d += one box of a times two or four of b.
template <bool kIsHalf, bool kIsAAlongK, bool kIsBAlongK, size_t kCount>
BLOCKSCALE_DEVICE void add_box_product(std::array<float, kCount>& d, uint64_t a, uint64_t b) {
  static_assert(kCount == 64 || kCount == 128);
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare assembly text.
  if constexpr (kIsHalf) {
    BLOCKSCALE_BOX_PRODUCT("f16.f16")
  } else {
    BLOCKSCALE_BOX_PRODUCT("bf16.bf16")
  }
}

}  // namespace blockscale::cuda::tiled
