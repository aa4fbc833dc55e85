// PTX instructions under plain names; most need Hopper. Shared memory goes by its 32-bit addresses.
#pragma once

#include <cuda.h>

#include <array>
#include <type_traits>

#include "engines/cuda/driver.hpp"
#include "format/codec.hpp"

#define BLOCKSCALE_DEVICE __device__ __forceinline__

namespace blockscale::cuda {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr bool kIsHopperOrLater = false;
#else
constexpr bool kIsHopperOrLater = true;
#endif

constexpr unsigned kWholeWarp = 0xffffffffU;

// The OR over the warp. Branches on it show the compiler that the warp stays together, which lets
// it keep loop counts and addresses in uniform registers.
BLOCKSCALE_DEVICE uint32_t uniform(uint32_t bits) { return __reduce_or_sync(kWholeWarp, bits); }

// The same value. The assembler keeps it in a register, and works nothing out from it ahead of
// time.
BLOCKSCALE_DEVICE uint32_t opaque(uint32_t value) { return __shfl_xor_sync(kWholeWarp, value, 0); }

BLOCKSCALE_DEVICE int lane_index() {
  int lane = 0;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

struct Launch {
  cudaStream_t stream;
  // A kernel that overlaps may start while the one before it runs. It must have been built for
  // compute capability 9.0 or later, and waits for that one before it touches global memory.
  bool overlaps;
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  int cluster_size = 1;

  // Calls use(CUDA's form of it).
  template <class Use>
  void with_config(const Use& use) const {
    std::array<cudaLaunchAttribute, 2> attributes{};
    unsigned count = 0;
    if (overlaps) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster_size > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {static_cast<unsigned>(cluster_size), 1, 1};
    }
    use(cudaLaunchConfig_t{blocks, threads, shared_bytes, stream, attributes.data(), count});
  }

  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), const Arguments&... arguments) const {
    with_config([&](const cudaLaunchConfig_t& config) {
      check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
    });
  }
};

template <class Kernel, class... Arguments>
void launch_overlapped(Kernel kernel, int64_t blocks, unsigned threads, size_t shared_bytes,
                       cudaStream_t stream, const Arguments&... arguments) {
  Launch{stream, true, static_cast<unsigned>(blocks), threads, shared_bytes}(kernel, arguments...);
}

template <class Kernel>
bool can_overlap(Kernel kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "describe a kernel");
  return attributes.ptxVersion >= 90;
}

// Kernels share a multiprocessor only if they divide its memory alike.
template <class Kernel>
void prefer_shared_memory(Kernel kernel) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "configure a kernel");
}

BLOCKSCALE_DEVICE void wait_for_previous_kernel() {
  if constexpr (kIsHopperOrLater) asm volatile("griddepcontrol.wait;" ::: "memory");
}

BLOCKSCALE_DEVICE void admit_next_kernel() {
  if constexpr (kIsHopperOrLater) asm volatile("griddepcontrol.launch_dependents;");
}

BLOCKSCALE_DEVICE void follow_previous_kernel() {
  wait_for_previous_kernel();
  admit_next_kernel();
}

// For a kernel that needs nothing of the previous one, which has called follow_previous_kernel().
// All earlier ones have then ended, and only L1 may still hold what they overwrote. One of its
// threads must wait for the previous kernel in the end, since the next waits for this one alone.
BLOCKSCALE_DEVICE void join_previous_kernel() {
  admit_next_kernel();
  if constexpr (kIsHopperOrLater) asm volatile("fence.acquire.gpu;" ::: "memory");
}

// For a route's last kernel, if it is too short to hide the start of the next.
BLOCKSCALE_DEVICE void admit_next_then_wait() {
  admit_next_kernel();
  wait_for_previous_kernel();
}

// Each warp asks for a few lines of a kernel's parameters, so that their misses overlap.
BLOCKSCALE_DEVICE void warm_constants(const void* first, unsigned bytes, unsigned threads) {
  constexpr unsigned kLineWords = 16;
  uint32_t any = 0;
#pragma unroll 2
  for (unsigned at = threadIdx.x / 32 * kLineWords; at < bytes / 4; at += threads / 32 * kLineWords)
    any |= static_cast<const uint32_t*>(first)[at];
  // The assembler drops loads whose results nothing uses.
  if (uniform(any) == 0x5eed5eed) __nanosleep(0);
}

// __byte_perm without its masking: a selector from 8 up spreads its byte's top bit.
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

template <DataType kType>
BLOCKSCALE_DEVICE uint32_t round_pair(float low, float high) {
  if constexpr (kType == DataType::BFLOAT16) return round_to_bf16(low, high);
  uint32_t pair = 0;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

BLOCKSCALE_DEVICE uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  uint32_t pair = 0;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

BLOCKSCALE_DEVICE uint8_t* block_memory() {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays,bugprone-dynamic-static-initializers)
  extern __shared__ __align__(1024) uint8_t dynamic_memory[];
  return dynamic_memory;
}

BLOCKSCALE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

BLOCKSCALE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Its two halves, but they order no memory.
BLOCKSCALE_DEVICE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

BLOCKSCALE_DEVICE void wait_for_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

BLOCKSCALE_DEVICE int cluster_index() {
  int index = 0;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

BLOCKSCALE_DEVICE uint32_t rank_in_cluster() {
  uint32_t rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same place in the shared memory of the cluster's block `rank`.
BLOCKSCALE_DEVICE uint32_t in_block(int rank, uint32_t own) {
  uint32_t theirs = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(own), "r"(rank));
  return theirs;
}

BLOCKSCALE_DEVICE uint32_t load_word_in_cluster(uint32_t address) {
  uint32_t word = 0;
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

BLOCKSCALE_DEVICE float2 load_two_in_cluster(uint32_t address) {
  float2 two;
  asm volatile("ld.shared::cluster.v2.f32 {%0, %1}, [%2];"
               : "=f"(two.x), "=f"(two.y)
               : "r"(address)
               : "memory");
  return two;
}

BLOCKSCALE_DEVICE float4 load_four_in_cluster(uint32_t address) {
  float4 four;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "r"(address)
               : "memory");
  return four;
}

// Among the kCount threads that use this barrier. Number 0 is the whole thread block's.
template <int kCount>
BLOCKSCALE_DEVICE void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kCount) : "memory");
}

// The same without the wait.
template <int kCount>
BLOCKSCALE_DEVICE void arrive_among_threads(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kCount) : "memory");
}

// The same with it, and whether all of them gave true.
template <int kCount>
BLOCKSCALE_DEVICE bool all_threads(int barrier, bool is_true) {
  uint32_t all = is_true;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.and.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "+r"(all)
      : "r"(barrier), "n"(kCount)
      : "memory");
  return all != 0;
}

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
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    if constexpr (kIsHopperOrLater)
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  BLOCKSCALE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Once the thread's earlier copy_async() calls have landed.
  BLOCKSCALE_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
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
#define BLOCKSCALE_WAIT(how)                                      \
  asm volatile("{ .reg .pred done; again: mbarrier." how          \
               ".parity.shared.b64 done, [%0], %1;\n"             \
               "@!done bra again; }" ::"r"(shared_address(this)), \
               "r"(parity)                                        \
               : "memory")
    // NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare assembly text.
    if constexpr (kIsHopperOrLater) {
      BLOCKSCALE_WAIT("try_wait");
    } else {
      BLOCKSCALE_WAIT("test_wait");
    }
#undef BLOCKSCALE_WAIT
  }
};

// For pointers that the compiler cannot trace to global memory.
template <class Item>
BLOCKSCALE_DEVICE void store_global(Item* at, const std::type_identity_t<Item>& item) {
  __builtin_assume(__isGlobal(at));
  *at = item;
}

// The compiler splits some stores of words that it has made one by one.
BLOCKSCALE_DEVICE void store_words(void* at, const uint4& words) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w));
}

template <class Item>
BLOCKSCALE_DEVICE Item load_global(const Item* at) {
  __builtin_assume(__isGlobal(at));
  return *at;
}

// The warp has 8 x 8 numbers of 16 bits, a row in every four lanes.
BLOCKSCALE_DEVICE uint32_t transposed_square(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

BLOCKSCALE_DEVICE void prefetch(const void* line) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(line));
}

BLOCKSCALE_DEVICE void prefetch_to_l2(const void* sector) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(sector));
}

// The compiler leaves it where it stands, ahead of its use.
BLOCKSCALE_DEVICE void load_signed_byte(int& value, const uint8_t* global, bool is_wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.L2::128B.s8 %0, [%1]; }"
               : "+r"(value)
               : "l"(global), "r"(static_cast<uint32_t>(is_wanted))
               : "memory");
}

// Copies `count` of kBytes bytes, and zeroes the others.
template <int kBytes>
BLOCKSCALE_DEVICE void copy_async(uint32_t to, const void* from, int count) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(count)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(to), "l"(from),
                 "r"(count), "n"(kBytes)
                 : "memory");
  }
}

BLOCKSCALE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

BLOCKSCALE_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// For data that L2 need not keep.
BLOCKSCALE_DEVICE uint64_t evict_first_policy() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

BLOCKSCALE_DEVICE uint64_t ordinary_policy() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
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

BLOCKSCALE_DEVICE void load_box(void* to, const CUtensorMap& map, int column, int row, int matrix,
                                Barrier& full, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(shared_address(&full)), "l"(policy)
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
  if constexpr (kIsHopperOrLater) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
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

BLOCKSCALE_DEVICE Fragment load_matrices_transposed(uint32_t row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
               : "r"(row)
               : "memory");
  return f;
}

// d (16 x 8) += a (16 x 16) times b (8 x 16), on the tensor cores of any GPU.
template <DataType kType>
// NOLINTNEXTLINE(readability-non-const-parameter): the assembly writes d.
BLOCKSCALE_DEVICE void multiply_in_warp(float* d, const Fragment& a, uint32_t b_low,
                                        uint32_t b_high) {
#define BLOCKSCALE_MMA(type)                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare assembly text.
  if constexpr (kType == DataType::HALF) {
    BLOCKSCALE_MMA("f16");
  } else {
    BLOCKSCALE_MMA("bf16");
  }
#undef BLOCKSCALE_MMA
}

BLOCKSCALE_DEVICE void store_matrices_transposed(uint32_t row, const Fragment& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3])
               : "memory");
}

}  // namespace blockscale::cuda
