// Where each tile lies, and where its sums go. The product and the kernel after it work this out
// alike.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "engines/cuda/fused/launchers.hpp"
#include "engines/cuda/kernels/ptx.cuh"
#include "problem/groups.hpp"

namespace blockscale::cuda::fused {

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

class TileMap {
 public:
  // `table` has group_table_bytes() of shared memory.
  BLOCKSCALE_DEVICE TileMap(const Product& p, void* table)
      : p_(p), groups_(static_cast<Group*>(table)) {}

  // A warpgroup reads the offsets, if there are any.
  BLOCKSCALE_DEVICE void scan() const {
    if (!p_.problem.is_grouped()) return;
    const View& ends = p_.problem.group_ends;
    const auto thread = static_cast<int>(threadIdx.x % 128);
    sync_threads<128>(1);
    for (int group = thread; group < count(); group += 128) {
      const int stored = __ldcg(reinterpret_cast<const int*>(ends.base) + group * ends.stride[0]);
      groups_[group + 1].row = static_cast<int>(clamped_group_end(stored, 0, p_.problem.m()));
    }
    sync_threads<128>(1);
    if (thread < 32) scan_in_warp(thread);
    sync_threads<128>(1);
  }

  BLOCKSCALE_DEVICE int tiles() const {
    const int down = p_.problem.is_grouped() ? groups_[count()].tile
                                             : static_cast<int>(p_.problem.shape.batches()) *
                                                   p_.tiling.token_tiles(rows());
    return down * p_.tiling.weight_tiles();
  }

  BLOCKSCALE_DEVICE int first_spare_row() const {
    return p_.problem.is_grouped() ? groups_[count()].row : rows();
  }

  BLOCKSCALE_DEVICE Place place_of(int tile) const {
    const int across = p_.tiling.weight_tiles();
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

// Rows of tokens by weights: a tile of c, or partial sums.
struct Destination {
  void* first;
  int64_t pitch;
  int64_t step;
  DataType type;
  bool is_paired;

  BLOCKSCALE_DEVICE static Destination in_c(const Product& p, const Place& place) {
    const Matrix c = matrix_at(p.problem.c, p.problem.shape, place.batch);
    const int64_t offset = c.origin + place.token * c.down.stride + place.weight * c.across.stride;
    return {c.base + offset * (c.type == DataType::FLOAT ? 4 : 2), c.down.stride, c.across.stride,
            c.type, p.has_paired_results};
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
      if constexpr (std::is_same_v<Item, float>) {
        __stwb(reinterpret_cast<float2*>(at), {x, y});
      } else if constexpr (std::is_same_v<Item, __half>) {
        __stwb(reinterpret_cast<__half2*>(at), __floats2half2_rn(x, y));
      } else {
        __stwb(reinterpret_cast<__nv_bfloat162*>(at), __floats2bfloat162_rn(x, y));
      }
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
