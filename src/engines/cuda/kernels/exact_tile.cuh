// One tile of a matmul, for any types, layouts and scale bytes. FP64 holds every scaled value and
// product, so nothing here needs a range check.
#pragma once

#include "engines/cuda/kernels/chunk.cuh"
#include "problem/groups.hpp"

namespace blockscale::cuda {

constexpr int kExactDepth = 32;
using ExactTile = std::array<std::array<double, kTile + 1>, kExactDepth>;
using ExactTiles = std::array<ExactTile, 2>;

struct ResultTile {
  int64_t batch;
  int64_t row;
  int64_t end_row;  // Of the matrix or the group.
  int64_t column;
};

// The bits of a tile's rows and columns.
BLOCKSCALE_DEVICE UnfitBits bits_of_tile(const UnfitRows& unfit, const ResultTile& tile) {
  return {unfit_bit(unfit.counts_batches[0] ? tile.batch : 0, tile.row),
          unfit_bit(unfit.counts_batches[1] ? tile.batch : 0, tile.column)};
}

// Each thread of a block looks at its share.
BLOCKSCALE_DEVICE UnfitBits own_unfit_bits(const UnfitRows& unfit) {
  constexpr uint32_t kAtOnce = 5;
  UnfitBits all{};
  for (uint32_t first = threadIdx.x; first < unfit.count; first += kAtOnce * kThreads) {
#pragma unroll
    for (uint32_t at = 0; at < kAtOnce; ++at) {
      const uint32_t index = first + at * kThreads;
      const UnfitBits bits = index < unfit.count ? load_global(unfit.bits + index) : UnfitBits{};
      all = {all.a | bits.a, all.b | bits.b};
    }
  }
  return all;
}

// A thread block's first kThreads do the work here. Any further warps take no part.
BLOCKSCALE_DEVICE void sync_workers() { sync_threads<kThreads>(0); }

// By the workers, with each one's own bits.
BLOCKSCALE_DEVICE bool any_in_common(const UnfitBits& own, const UnfitBits& wanted) {
  return !all_threads<kThreads>(0, ((own.a & wanted.a) | (own.b & wanted.b)) == 0);
}

// Counts through the tiles of all groups. The batch after the last has no products, and stands for
// the rows that no group takes. Past those, a tile has no rows.
BLOCKSCALE_DEVICE ResultTile grouped_tile(const MatmulProblem& p, int64_t index) {
  const int64_t across = ceil_div(p.n(), kTile);
  int64_t line = quotient(index, across);
  const int64_t column = (index - line * across) * kTile;
  for (int64_t group = 0, begin = 0; begin < p.m(); ++group) {
    const int64_t end = group < p.shape.batches()
                            ? clamped_group_end(stored_group_end(p, group), begin, p.m())
                            : p.m();
    if (begin + line * kTile < end) return {group, begin + line * kTile, end, column};
    line -= ceil_div(end - begin, kTile);
    begin = end;
  }
  return {};
}

// Each thread brings one chunk, in the direction that memory runs. Places past the operand are
// zero.
inline __device__ __noinline__ void load_exact_tile(const Operand& operand, const Shape& shape,
                                                    int64_t batch, int64_t first_row, int64_t rows,
                                                    int64_t first_k, int64_t depth,
                                                    ExactTile& tile) {
  const bool along_k = runs_along_k(operand, shape);
  const int chunks = (along_k ? kExactDepth : kTile) / kChunk;
  const int line = static_cast<int>(threadIdx.x) / chunks;
  const int place = static_cast<int>(threadIdx.x) % chunks * kChunk;
  const int64_t line_index = (along_k ? first_row : first_k) + line;
  const int64_t first = (along_k ? first_k : first_row) + place;
  const int count = line_index < (along_k ? rows : depth)
                        ? static_cast<int>(std::clamp((along_k ? depth : rows) - first, int64_t{0},
                                                      int64_t{kChunk}))
                        : 0;
  std::array<double, kChunk> values;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = 1;
#pragma unroll 1
  for (int part = 0; part < 3 && count > 0; ++part) {
    const View& view = view_of(operand, part);
    if (!view.is_present()) continue;
    const Matrix matrix = matrix_at(view, shape, batch);
    const Chunk factors =
        load_chunk((along_k ? matrix : matrix.transposed()).row(line_index), first, count);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] *= factors[i];
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    (along_k ? tile[place + i][line] : tile[line][place + i]) = i < count ? values[i] : 0;
  }
}

// By the workers. Calls use(row, column, sum) for all of the tile, when `shared` is free again.
template <class Use>
BLOCKSCALE_DEVICE void sum_tile_exactly(const MatmulProblem& p, const ResultTile& tile,
                                        int64_t first_k, int64_t end_k, ExactTiles& shared,
                                        const Use& use) {
  constexpr int kSide = 16;  // Threads along each side of a tile.
  constexpr int kEach = kTile / kSide;
  auto& [a, b] = shared;
  const int down = static_cast<int>(threadIdx.x) / kSide;
  const int across = static_cast<int>(threadIdx.x) % kSide;
  std::array<std::array<double, kEach>, kEach> sums{};
  for (; first_k < end_k; first_k += kExactDepth) {
    load_exact_tile(p.a, p.shape, tile.batch, tile.row, tile.end_row, first_k, end_k, a);
    load_exact_tile(p.b, p.shape, tile.batch, tile.column, p.n(), first_k, end_k, b);
    sync_workers();
#pragma unroll 4
    for (int k = 0; k < kExactDepth; ++k) {
#pragma unroll
      for (int at = 0; at < kEach * kEach; ++at) {
        double& sum = sums[at / kEach][at % kEach];
        sum = fma(a[k][down + at / kEach * kSide], b[k][across + at % kEach * kSide], sum);
      }
    }
    sync_workers();
  }
#pragma unroll
  for (int at = 0; at < kEach * kEach; ++at)
    use(down + at / kEach * kSide, across + at % kEach * kSide, sums[at / kEach][at % kEach]);
}

}  // namespace blockscale::cuda
