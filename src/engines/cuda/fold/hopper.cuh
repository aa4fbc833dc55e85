// Hopper's instructions under plain names. Shared memory goes by its 32-bit addresses.
#pragma once

#include <cuda.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <array>

#include "engines/cuda/driver.hpp"
#include "format/codec.hpp"

#define BLOCKSCALE_DEVICE __device__ __forceinline__

namespace blockscale::cuda::fold {

constexpr unsigned kWholeWarp = 0xffffffffU;

// The OR over the warp. Branches on it show the compiler that the warp stays together, which lets
// it keep loop counts and addresses in uniform registers.
BLOCKSCALE_DEVICE uint32_t uniform(uint32_t bits) { return __reduce_or_sync(kWholeWarp, bits); }

// The kernel may start while the one before it ends, so it calls follow_previous_kernel() before
// it touches global memory.
template <class... Parameters, class... Arguments>
void launch_overlapped(void (*kernel)(Parameters...), int64_t blocks, int threads,
                       size_t shared_bytes, cudaStream_t stream, const Arguments&... arguments) {
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{static_cast<unsigned>(blocks),
                                  static_cast<unsigned>(threads),
                                  shared_bytes,
                                  stream,
                                  &overlap,
                                  1};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

BLOCKSCALE_DEVICE void follow_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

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

// __byte_perm for selectors whose nibbles are known to be below 8, without its masking.
BLOCKSCALE_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

BLOCKSCALE_DEVICE uint32_t round_to_bf16(float low, float high) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The first or second two of four FP8 codes, as BF16.
template <DataType kType>
BLOCKSCALE_DEVICE uint32_t widen_pair(uint32_t word, int pair) {
  const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(
      word >> (16 * pair), kType == DataType::FP8_E5M2 ? __NV_E5M2 : __NV_E4M3));
  return round_to_bf16(values.x, values.y);
}

BLOCKSCALE_DEVICE uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  uint32_t pair = 0;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// 2^-shift twice, as FP16. It is zero from a shift of 25.
BLOCKSCALE_DEVICE uint32_t shift_factor(int shift) {
  const __half2_raw factor = __float2half2_rn(float_of((127 - min(shift, 64)) << 23));
  // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): assembly sets both halves.
  return factor.x | uint32_t{factor.y} << 16;
}

BLOCKSCALE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

BLOCKSCALE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Among the 128 threads of a warpgroup.
BLOCKSCALE_DEVICE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

BLOCKSCALE_DEVICE void sync_summers() { asm volatile("bar.sync 4, 256;" ::: "memory"); }
BLOCKSCALE_DEVICE void sync_scouts() { asm volatile("bar.sync 3, 96;" ::: "memory"); }

// True in one lane of a warp that is all here.
BLOCKSCALE_DEVICE bool is_chosen_lane() {
  uint32_t is_chosen = 0;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.u32 %0, 1, 0, chosen; }"
               : "=r"(is_chosen));
  return is_chosen != 0;
}

struct Barrier {
  uint64_t state;

  BLOCKSCALE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  BLOCKSCALE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  BLOCKSCALE_DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  // Once for the calling warp, at this barrier's twin in the cluster's block `other`.
  BLOCKSCALE_DEVICE void arrive_at_twin(uint32_t other) {
    asm volatile(
        "{ .reg .pred chosen; .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;\n"
        "elect.sync _|chosen, 0xffffffff;\n"
        "@chosen mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
        "r"(other)
        : "memory");
  }
  BLOCKSCALE_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

BLOCKSCALE_DEVICE void prefetch(const void* line) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(line));
}

BLOCKSCALE_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// For data that L2 need not keep.
BLOCKSCALE_DEVICE uint64_t evict_first_policy() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

BLOCKSCALE_DEVICE void load_box(void* to, const CUtensorMap& map, int column, int row,
                                Barrier& full, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&full)), "l"(policy)
      : "memory");
}

// Into both blocks of the cluster.
BLOCKSCALE_DEVICE void broadcast_box(void* to, const CUtensorMap& map, int column, int row,
                                     Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&full)), "h"(uint16_t{3})
      : "memory");
}

BLOCKSCALE_DEVICE void load_bytes(void* to, const void* from, uint32_t bytes, Barrier& full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&full))
      : "memory");
}

BLOCKSCALE_DEVICE void store_box(const CUtensorMap& map, const void* from, int column, int row,
                                 int batch, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], "
      "[%4], %5;" ::"l"(&map),
      "r"(column), "r"(row), "r"(batch), "r"(shared_address(from)), "l"(policy)
      : "memory");
}

BLOCKSCALE_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but the thread's last kPending commits have read their source.
template <int kPending>
BLOCKSCALE_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

BLOCKSCALE_DEVICE void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// One 8 x 16-byte matrix a word. Lanes 8i to 8i + 7 give the rows of matrix i.
using Fragment = std::array<uint32_t, 4>;

BLOCKSCALE_DEVICE Fragment load_matrices(uint32_t row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
               : "r"(row)
               : "memory");
  return f;
}

BLOCKSCALE_DEVICE void store_matrices_transposed(uint32_t row, const Fragment& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3])
               : "memory");
}

}  // namespace blockscale::cuda::fold
