// Where each tile lies, and where its sums go. The product and the kernel after it work this out
// alike.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "engines/cuda/fused/launchers.hpp"
#include "engines/cuda/kernels/ptx.cuh"
#include "problem/groups.hpp"

namespace blockscale::cuda::fused {

#if 1
BLOCKSCALE_DEVICE void stamp(const Product& p, int at) {
  if (p.trace && blockIdx.x < 132) {
    uint32_t t;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(t)::"memory");
    p.trace[blockIdx.x * 64 + at] = t;
  }
}
#define TRACE(at) \
  if (threadIdx.x == 0) stamp(p, at)
#define TRACE_L(at) \
  if (threadIdx.x == 512) stamp(p_, at)
#define TRACE_STAGE() \
  if (traced < 48 && (traced++ & 3) == 0) TRACE(16 + traced / 4)
#else
#define TRACE(at)
#define TRACE_L(at)
#define TRACE_STAGE()
#endif

// Each line of a kernel's parameters is slow the first time. The warps fetch them side by side.
BLOCKSCALE_DEVICE void warm_parameters(const Product& p) {
  constexpr unsigned kLineWords = 16;
  uint32_t any = 0;
#pragma unroll 2
  for (unsigned at = threadIdx.x / 32 * kLineWords; at < sizeof p / 4;
       at += blockDim.x / 32 * kLineWords)
    any |= reinterpret_cast<const uint32_t*>(&p)[at];
  // The assembler drops loads whose results nothing uses.
  if (uniform(any) == 0x5eed5eed) __nanosleep(0);
}

template <class Combine>
BLOCKSCALE_DEVICE int over_earlier_lanes(int own, const Combine& combine) {
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    const int theirs = __shfl_up_sync(kWholeWarp, own, distance);
    if (lane >= distance) own = combine(own, theirs);
  }
  const int earlier = __shfl_up_sync(kWholeWarp, own, 1);
  return lane == 0 ? 0 : earlier;
}

// batch_origin(), quickly where there is at most one batch axis.
BLOCKSCALE_DEVICE int64_t origin_of(const View& view, const Shape& shape, int batch) {
  if (shape.rank == 2) return 0;
  return shape.rank == 3 && view.block[0] == 1 ? batch * view.stride[0]
                                               : batch_origin(view, shape, batch);
}

class TileMap {
 public:
  // `table` has group_table_bytes() of shared memory.
  BLOCKSCALE_DEVICE TileMap(const Product& p, void* table)
      : p_(p), groups_(static_cast<Group*>(table)) {}

  // A warpgroup reads the offsets, if there are any.
  BLOCKSCALE_DEVICE void scan() const {
    if (!p_.problem.is_grouped()) return;
    const auto thread = static_cast<int>(threadIdx.x % 128);
    sync_threads<128>(1);
    for (int group = thread; group < count(); group += 128)
      groups_[group + 1].row = stored_end(group);
    sync_threads<128>(1);
    if (thread < 32) scan_in_warp(thread);
    sync_threads<128>(1);
  }

  // Whether the offsets are in order, and as scan() found them. For the same warpgroup.
  BLOCKSCALE_DEVICE bool is_current() const {
    if (!p_.problem.is_grouped()) return true;
    bool is_same = true;
    for (auto group = static_cast<int>(threadIdx.x % 128); group < count(); group += 128)
      is_same &= stored_end(group) == groups_[group + 1].row;
    return uniform(all_threads<128>(1, is_same)) != 0;
  }

  BLOCKSCALE_DEVICE Schedule schedule() const {
    return p_.problem.is_grouped()
               ? p_.tiling.schedule(groups_[count()].tile * p_.tiling.weight_tiles())
               : p_.schedule;
  }

  BLOCKSCALE_DEVICE int first_spare_row() const {
    return p_.problem.is_grouped() ? groups_[count()].row : rows();
  }

  BLOCKSCALE_DEVICE Place place_of(int tile) const {
    const int across = p_.tiling.weight_tiles();
    if (p_.problem.shape.rank == 2) return p_.tiling.place_of(tile, 0, 0, rows());
    const int down = tile / across;
    int batch = 0;
    Group first{};
    int own_rows = rows();
    if (p_.problem.is_grouped()) {
      for (int after = count(); after - batch > 1;) {
        const int middle = (batch + after) / 2;
        (groups_[middle].tile <= down ? batch : after) = middle;
      }
      first = groups_[batch];
      own_rows = groups_[batch + 1].row - first.row;
    } else {
      batch = down / p_.tiling.token_tiles(own_rows);
      first.tile = batch * p_.tiling.token_tiles(own_rows);
    }
    return p_.tiling.place_of(tile - first.tile * across, batch, first.row, own_rows);
  }

 private:
  // A group's first row and first tile of tokens.
  struct Group {
    int row;
    int tile;
  };

  BLOCKSCALE_DEVICE int count() const { return static_cast<int>(p_.problem.shape.dims[0]); }
  BLOCKSCALE_DEVICE int rows() const { return static_cast<int>(p_.problem.m()); }

  BLOCKSCALE_DEVICE int stored_end(int group) const {
    const View& ends = p_.problem.group_ends;
    const int stored = __ldcg(reinterpret_cast<const int*>(ends.base) + group * ends.stride[0]);
    return static_cast<int>(clamped_group_end(stored, 0, p_.problem.m()));
  }

  // Each lane takes a run of groups.
  BLOCKSCALE_DEVICE void scan_in_warp(int lane) const {
    const int each = (count() + 31) / 32;
    const int begin = lane * each + 1;
    const int end = min(begin + each, count() + 1);
    int row = 0;
#pragma unroll 1
    for (int at = begin; at < end; ++at) row = max(row, groups_[at].row);
    row = over_earlier_lanes(row, [](int a, int b) { return max(a, b); });
    int tile = 0;
#pragma unroll 1
    for (int at = begin; at < end; ++at) {
      const int next = max(row, groups_[at].row);
      tile += p_.tiling.token_tiles(next - row);
      groups_[at] = {row = next, tile};
    }
    tile = over_earlier_lanes(tile, [](int a, int b) { return a + b; });
#pragma unroll 1
    for (int at = begin; at < end; ++at) groups_[at].tile += tile;
    if (lane == 0) groups_[0] = {};
  }

  const Product& p_;
  Group* groups_;
};

// The place among the suspects of one block's share of a tile. Shares of one tile are neighbours.
BLOCKSCALE_DEVICE int share_index(const Schedule& schedule, int tile, int block) {
  return tile < schedule.whole_tiles ? tile : tile + block;
}

BLOCKSCALE_DEVICE float* partial_sums_of(const Product& p, const Schedule& schedule, int share) {
  return p.partial_sums + int64_t{share - schedule.whole_tiles} * p.tiling.tokens * kTileWeights;
}

BLOCKSCALE_DEVICE void store_pair(float* at, float x, float y) {
  __stwb(reinterpret_cast<float2*>(at), {x, y});
}
BLOCKSCALE_DEVICE void store_pair(__half* at, float x, float y) {
  __stwb(reinterpret_cast<__half2*>(at), __floats2half2_rn(x, y));
}
BLOCKSCALE_DEVICE void store_pair(__nv_bfloat16* at, float x, float y) {
  __stwb(reinterpret_cast<__nv_bfloat162*>(at), __floats2bfloat162_rn(x, y));
}

// Rows of tokens by weights: a tile of c, or partial sums.
struct Destination {
  void* first;
  int64_t pitch;
  int64_t step;
  DataType type;
  bool is_paired;

  BLOCKSCALE_DEVICE static Destination in_c(const Product& p, const Place& place) {
    const View& c = p.problem.c;
    const int64_t offset = origin_of(c, p.problem.shape, place.batch) + place.token * p.c_pitch +
                           place.weight * p.c_step;
    return {c.base + offset * (c.type == DataType::FLOAT ? 4 : 2), p.c_pitch, p.c_step, c.type,
            p.has_paired_results};
  }

  // Calls use(the first element, typed).
  template <class Use>
  BLOCKSCALE_DEVICE void with_type(const Use& use) const {
    if (type == DataType::FLOAT) {
      use(static_cast<float*>(first));
    } else if (type == DataType::BFLOAT16) {
      use(static_cast<__nv_bfloat16*>(first));
    } else {
      use(static_cast<__half*>(first));
    }
  }

  // The first `count` of two neighbours, from an even weight on.
  template <class Item>
  BLOCKSCALE_DEVICE void store(Item* at, int count, float x, float y) const {
    if (is_paired && count > 1) {
      store_pair(at, x, y);
    } else {
      if (count > 0) __stwb(at, Item(x));
      if (count > 1) __stwb(at + step, Item(y));
    }
  }
};

// 0 without a bias, and past the tile.
BLOCKSCALE_DEVICE float bias_of(const Product& p, const Place& place, int weight) {
  const View& bias = p.problem.bias;
  if (!bias.is_present() || weight >= place.weights) return 0;
  return Line{bias.base, bias.type, bias.constant, place.batch * bias.stride[0], {bias.stride[2]}}
      .load(place.weight + weight);
}

}  // namespace blockscale::cuda::fused
