// Matmul in FP64: for any operands, and for the rows that a fast route could not take.
#include "engines/cuda/kernels/exact_tile.cuh"

namespace blockscale::cuda {
namespace {

// By a thread block.
BLOCKSCALE_DEVICE bool has_flags(const uint8_t* first, uint32_t count) {
  uint32_t any = 0;
#pragma unroll 4
  for (uint32_t at = threadIdx.x; at < count; at += kThreads) any |= first[at];
  return __syncthreads_or(static_cast<int>(any)) != 0;
}

BLOCKSCALE_DEVICE bool is_unfit(const UnfitRows& unfit, const Shape& shape, int64_t batch,
                                int64_t row) {
  return has_flags(unfit.tiles.base + matrix_at(unfit.tiles, shape, batch).row(row).origin,
                   unfit.pieces);
}

BLOCKSCALE_DEVICE void multiply_tile(const MatmulProblem& p, int bits, const ResultTile& tile) {
  __shared__ ExactTiles shared;
  const bool has_products = tile.batch < p.shape.batches();
  const Matrix c = matrix_at(p.c, p.shape, tile.batch);
  const Line bias = matrix_at(p.bias, p.shape, tile.batch).row(0);
  const TypeInfo type = type_info(c.type);
  sum_tile_exactly(
      p, tile, 0, has_products ? p.k : 0, shared, [&](int down, int across, double sum) {
        const int64_t row = tile.row + down;
        const int64_t column = tile.column + across;
        if (row >= tile.end_row || column >= p.n()) return;
        const float added = has_products && p.bias.is_present() ? bias.load(column) : 0;
        store_whole_code(c.base, c.origin + row * c.down.stride + column * c.across.stride, bits,
                         encode(type, static_cast<float>(sum + added)));
      });
}

__global__ void __launch_bounds__(kThreads, 2)
    general_matmul(const __grid_constant__ UnfitRows a, const __grid_constant__ UnfitRows b,
                   int bits, const __grid_constant__ MatmulProblem p) {
  const bool repairs = a.count + b.count > 0;
  follow_previous_kernel();
  if (repairs && !has_flags(a.tiles.base, a.count) && !has_flags(b.tiles.base, b.count)) return;
  const int64_t down = ceil_div(p.m(), kTile);
  const int64_t across = ceil_div(p.n(), kTile);
  for (int64_t index = blockIdx.x;; index += gridDim.x) {
    // Staggered, so that one unfit column does not fall to a few blocks.
    const ResultTile tile = p.is_grouped()
                                ? grouped_tile(p, index)
                                : ResultTile{index / (down * across), index / across % down * kTile,
                                             p.m(), (index + index / across) % across * kTile};
    if (p.is_grouped() ? tile.row >= tile.end_row : tile.batch >= p.shape.batches()) return;
    if (!repairs || is_unfit(a, p.shape, tile.batch, tile.row) ||
        is_unfit(b, p.shape, tile.batch, tile.column))
      multiply_tile(p, bits, tile);
  }
}

}  // namespace

void launch_general_matmul(const MatmulProblem& problem, int bits, cudaStream_t stream) {
  launch_blocks(general_matmul, most_tiles(problem), stream, UnfitRows{}, UnfitRows{}, bits,
                problem);
}

void launch_repair(const MatmulProblem& problem, int bits, const UnfitRows& a, const UnfitRows& b,
                   int multiprocessors, const Queue& queue) {
  const int64_t blocks = std::min(most_tiles(problem), int64_t{2} * multiprocessors);
  Launch{queue.stream, queue.overlaps, static_cast<unsigned>(blocks), kThreads}(general_matmul, a,
                                                                                b, bits, problem);
}

}  // namespace blockscale::cuda
