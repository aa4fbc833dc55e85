// The warpgroup's asynchronous products.
#pragma once

#include "engines/cuda/kernels/ptx.cuh"

namespace blockscale::cuda {

// A thread's part of 64 x 128 sums: for each 8 columns, two of its first row and two of its second.
using Sums = std::array<float, 64>;

// Rows of 128 bytes in shared memory, swizzled as the copy engine leaves them. `place` counts 16
// bytes from the start of the block's shared memory.
BLOCKSCALE_DEVICE uint64_t matrix_descriptor(uint32_t place) {
  constexpr uint32_t kSwizzle128 = 1U << 30;
  constexpr uint32_t kEightRowsApart = 1024 >> 4;
  uint64_t descriptor = 0;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(place), "n"(kSwizzle128 | kEightRowsApart));
  return descriptor;
}

// Keeps the compiler from moving uses of the registers across the asynchronous products.
template <size_t kCount>
BLOCKSCALE_DEVICE void pin(std::array<float, kCount>& sums) {
#pragma unroll
  for (size_t at = 0; at < kCount; ++at) asm volatile("" : "+f"(sums[at])::"memory");
}

BLOCKSCALE_DEVICE void pin(Fragment& fragment) {
#pragma unroll
  for (uint32_t& word : fragment) asm volatile("" : "+r"(word)::"memory");
}

BLOCKSCALE_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

BLOCKSCALE_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last kPending commits, and so for `sums`.
template <int kPending = 0, size_t kCount>
BLOCKSCALE_DEVICE void finish_products(std::array<float, kCount>& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(sums);
}

// clang-format off
#define BLOCKSCALE_8_SUMS(at) \
  "+f"(d[(at)]), "+f"(d[(at) + 1]), "+f"(d[(at) + 2]), "+f"(d[(at) + 3]), \
  "+f"(d[(at) + 4]), "+f"(d[(at) + 5]), "+f"(d[(at) + 6]), "+f"(d[(at) + 7])
#define BLOCKSCALE_32_SUMS(at) \
  BLOCKSCALE_8_SUMS(at), BLOCKSCALE_8_SUMS((at) + 8), BLOCKSCALE_8_SUMS((at) + 16), BLOCKSCALE_8_SUMS((at) + 24)
#define BLOCKSCALE_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define BLOCKSCALE_SUMS_32 BLOCKSCALE_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define BLOCKSCALE_SUMS_48 BLOCKSCALE_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define BLOCKSCALE_SUMS_64 BLOCKSCALE_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define BLOCKSCALE_SUMS_80 BLOCKSCALE_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define BLOCKSCALE_SUMS_96 BLOCKSCALE_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define BLOCKSCALE_SUMS_112 BLOCKSCALE_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define BLOCKSCALE_SUMS_128 BLOCKSCALE_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define BLOCKSCALE_WIDTH(width, types, transposes) \
  if constexpr (kWidth == (width)) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %69, 0;\n" \
      "wgmma.mma_async.sync.aligned.m64n" #width types " {" BLOCKSCALE_SUMS_##width "}, " \
      "{%64, %65, %66, %67}, %68, adds, 1, 1" transposes "; }" \
      : BLOCKSCALE_32_SUMS(0), BLOCKSCALE_32_SUMS(32) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds));
#define BLOCKSCALE_WGMMA(a_type, b_type, ...) \
  if constexpr (kA == DataType::a_type && kB == DataType::b_type) { \
    BLOCKSCALE_WIDTH(16, __VA_ARGS__) BLOCKSCALE_WIDTH(32, __VA_ARGS__) \
    BLOCKSCALE_WIDTH(48, __VA_ARGS__) BLOCKSCALE_WIDTH(64, __VA_ARGS__) \
    BLOCKSCALE_WIDTH(80, __VA_ARGS__) BLOCKSCALE_WIDTH(96, __VA_ARGS__) \
    BLOCKSCALE_WIDTH(112, __VA_ARGS__) BLOCKSCALE_WIDTH(128, __VA_ARGS__) \
  }
// clang-format on

// The sums from kFirst on = or += a (64 rows of 32 bytes, in registers) times b (kWidth such rows,
// in shared memory).
template <DataType kA, DataType kB, int kWidth = 128, size_t kFirst = 0, size_t kCount>
BLOCKSCALE_DEVICE void multiply(std::array<float, kCount>& sums, const Fragment& a, uint64_t b,
                                uint32_t adds) {
  static_assert(kWidth % 16 == 0 && kWidth <= 128 && kFirst + 64 <= kCount);
  float* d = &sums[kFirst];
  BLOCKSCALE_WGMMA(FP8_E4M3, FP8_E4M3, "k32.f32.e4m3.e4m3", "")
  BLOCKSCALE_WGMMA(FP8_E4M3, FP8_E5M2, "k32.f32.e4m3.e5m2", "")
  BLOCKSCALE_WGMMA(FP8_E5M2, FP8_E4M3, "k32.f32.e5m2.e4m3", "")
  BLOCKSCALE_WGMMA(FP8_E5M2, FP8_E5M2, "k32.f32.e5m2.e5m2", "")
  BLOCKSCALE_WGMMA(BFLOAT16, BFLOAT16, "k16.f32.bf16.bf16", ", 0")
  BLOCKSCALE_WGMMA(HALF, HALF, "k16.f32.f16.f16", ", 0")
}

}  // namespace blockscale::cuda
