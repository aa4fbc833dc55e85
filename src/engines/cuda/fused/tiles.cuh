// Where each tile lies, and where its sums go. The product and the kernel after it work this out
// alike.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "engines/cuda/fused/launchers.hpp"
#include "engines/cuda/kernels/ptx.cuh"
#include "problem/groups.hpp"

namespace blockscale::cuda::fused {

// Each line of a kernel's parameters is slow the first time. The block's first `threads` fetch them
// side by side.
BLOCKSCALE_DEVICE void warm_parameters(const Product& p, unsigned threads) {
  const unsigned bytes =
      p.quantizes_output
          ? sizeof p
          : offsetof(Product, problem) + (p.has_epilogue ? offsetof(MatmulProblem, a_source)
                                                         : offsetof(MatmulProblem, epilogue));
  warm_constants(&p, bytes, threads);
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

class TileMap {
 public:
  // `table` has group_table_bytes() of shared memory.
  BLOCKSCALE_DEVICE TileMap(const Product& p, void* table)
      : p_(p), groups_(static_cast<Group*>(table)) {}

  // A warpgroup reads the offsets, if there are any.
  BLOCKSCALE_DEVICE void scan() const {
    if (!p_.problem.is_grouped()) return;
    const auto thread = static_cast<int>(threadIdx.x % kThreads);
    sync_threads<kThreads>(1);
#pragma unroll 1
    for (int first = 0; first < count(); first += kThreads) {
      if (first + thread < count()) groups_[first + thread + 1].row = stored_end(first + thread);
    }
    sync_threads<kThreads>(1);
    if (uniform(thread < 32) != 0) scan_in_warp(thread);
    sync_threads<kThreads>(1);
  }

  // Whether the offsets are in order, and as scan() found them. For the same warpgroup.
  BLOCKSCALE_DEVICE bool is_current() const {
    if (!p_.problem.is_grouped()) return true;
    bool is_same = true;
#pragma unroll 1
    for (int first = 0; first < count(); first += kThreads) {
      const int group = min(first + static_cast<int>(threadIdx.x % kThreads), count() - 1);
      is_same &= stored_end(group) == groups_[group + 1].row;
    }
    return uniform(all_threads<kThreads>(1, is_same)) != 0;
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
    const Batch batch = batch_of(tile / across);
    return p_.tiling.place_of(tile - batch.first.tile * across, batch.index, batch.first.row,
                              batch.rows);
  }

 private:
  static constexpr int kThreads = 128;

  // A group's first row and first tile of tokens.
  struct Group {
    int row;
    int tile;
  };

  struct Batch {
    int index;
    Group first;
    int rows;
  };

  BLOCKSCALE_DEVICE Batch batch_of(int token_tile) const {
    if (!p_.problem.is_grouped()) {
      const int each = p_.tiling.token_tiles(rows());
      return {token_tile / each, {0, token_tile / each * each}, rows()};
    }
    int index = 0;
#pragma unroll 1
    for (int step = 1 << (31 - __clz(count())); step > 0; step /= 2)
      index += groups_[min(index + step, count())].tile <= token_tile ? step : 0;
    return {index, groups_[index], groups_[index + 1].row - groups_[index].row};
  }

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
    // Loops of one length keep the warp together, which the assembler needs to see.
    const auto for_each_own = [&](const auto& visit) {
#pragma unroll 1
      for (int at = 0; at < each; ++at) {
        if (lane * each + at < count()) visit(groups_[lane * each + at + 1]);
      }
    };
    int row = 0;
    for_each_own([&](const Group& group) { row = max(row, group.row); });
    row = over_earlier_lanes(row, [](int a, int b) { return max(a, b); });
    int tile = 0;
    for_each_own([&](Group& group) {
      const int next = max(row, group.row);
      tile += p_.tiling.token_tiles(next - row);
      group = {row = next, tile};
    });
    tile = over_earlier_lanes(tile, [](int a, int b) { return a + b; });
    for_each_own([&](Group& group) { group.tile += tile; });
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

BLOCKSCALE_DEVICE void add_to(float4& sum, const float4& more) {
  sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
}

// The pointer only names the type.
BLOCKSCALE_DEVICE float2 pair_of(const float*, float x, float y) { return {x, y}; }
BLOCKSCALE_DEVICE __half2 pair_of(const __half*, float x, float y) {
  return __floats2half2_rn(x, y);
}
BLOCKSCALE_DEVICE __nv_bfloat162 pair_of(const __nv_bfloat16*, float x, float y) {
  return __floats2bfloat162_rn(x, y);
}

template <class Item>
BLOCKSCALE_DEVICE void store_pair(Item* at, float x, float y) {
  store_global(reinterpret_cast<decltype(pair_of(at, x, y))*>(at), pair_of(at, x, y));
}

// Rows of tokens by weights: a tile of c, or partial sums.
struct Destination {
  void* first;
  int64_t pitch;
  int64_t step;
  DataType type;
  int16_t run;  // How many neighbours can be stored at once.

  BLOCKSCALE_DEVICE static Destination in_c(const Product& p, const Place& place) {
    const View& c = p.problem.c;
    const int64_t offset =
        place.batch * c.stride[0] + place.token * p.c_pitch + place.weight * p.c_step;
    return {c.base + offset * (c.type == DataType::FLOAT ? 4 : 2), p.c_pitch, p.c_step, c.type,
            p.c_run};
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
    if (run > 1 && count > 1) {
      store_pair(at, x, y);
    } else {
      if (count > 0) store_global(at, Item(x));
      if (count > 1) store_global(at + step, Item(y));
    }
  }

  // The same for four, from a multiple of four on.
  template <class Item>
  BLOCKSCALE_DEVICE void store_four(Item* at, int count, const float4& four) const {
    if (run < 4 || count < 4) {
      store(at, count, four.x, four.y);
      store(at + 2 * step, count - 2, four.z, four.w);
    } else if constexpr (std::is_same_v<Item, float>) {
      store_global(reinterpret_cast<float4*>(at), four);
    } else {
      const std::array pairs{pair_of(at, four.x, four.y), pair_of(at, four.z, four.w)};
      store_global(reinterpret_cast<uint2*>(at), {reinterpret_cast<const uint32_t&>(pairs[0]),
                                                  reinterpret_cast<const uint32_t&>(pairs[1])});
    }
  }
};

// The row of b that has a weight.
BLOCKSCALE_DEVICE int row_of_weight(const Product& p, int weight) {
  return p.second_half == 0 ? weight : (weight >> 1) + (weight & 1) * p.second_half;
}

// 0 without a bias, and past the tile.
BLOCKSCALE_DEVICE float bias_of(const Product& p, const Place& place, int weight) {
  const View& bias = p.problem.bias;
  if (!bias.is_present() || weight >= place.weights) return 0;
  return Line{bias.base, bias.type, bias.constant, place.batch * bias.stride[0], {bias.stride[2]}}
      .load(row_of_weight(p, place.weight + weight));
}

}  // namespace blockscale::cuda::fused
