// Matmul in FP64: for any operands, and for the rows that a fast route could not take.
#include "engines/cuda/kernels/exact_tile.cuh"

namespace blockscale::cuda {
namespace {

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
    general_matmul(const __grid_constant__ UnfitRows unfit, int bits,
                   const __grid_constant__ MatmulProblem p) {
  const bool repairs = unfit.count > 0;
  admit_next_then_wait();
  const UnfitBits own = own_unfit_bits(unfit);
  if (repairs && !any_in_common(own, {~0U, ~0U})) return;
  const int64_t down = ceil_div(p.m(), kTile);
  const int64_t across = ceil_div(p.n(), kTile);
  for (int64_t index = blockIdx.x;; index += gridDim.x) {
    // Staggered, so that one unfit column does not fall to a few blocks.
    const ResultTile tile = p.is_grouped()
                                ? grouped_tile(p, index)
                                : ResultTile{index / (down * across), index / across % down * kTile,
                                             p.m(), (index + index / across) % across * kTile};
    if (p.is_grouped() ? tile.row >= tile.end_row : tile.batch >= p.shape.batches()) return;
    if (!repairs || any_in_common(own, bits_of_tile(unfit, tile))) multiply_tile(p, bits, tile);
  }
}

}  // namespace

void launch_general_matmul(const MatmulProblem& problem, int bits, cudaStream_t stream) {
  launch_blocks(general_matmul, most_tiles(problem), stream, UnfitRows{}, bits, problem);
}

void launch_repair(const MatmulProblem& problem, int bits, const UnfitRows& unfit,
                   int multiprocessors, const Queue& queue) {
  // As a rule it finds nothing to do, and then a second block on each multiprocessor only delays.
  const int64_t tiles = most_tiles(problem);
  const int64_t blocks = std::min(
      tiles, std::clamp<int64_t>(tiles / 16, multiprocessors, int64_t{2} * multiprocessors));
  Launch{queue.stream, queue.overlaps, static_cast<unsigned>(blocks), kThreads}(
      general_matmul, unfit, bits, problem);
}

}  // namespace blockscale::cuda
