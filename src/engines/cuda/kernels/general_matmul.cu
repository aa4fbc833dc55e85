// Matmul for any types, layouts and scale bytes. FP64 holds every scaled value and product, so
// nothing here needs a range check.
#include "engines/cuda/kernels/chunk.cuh"
#include "problem/groups.hpp"
#include "problem/widening.hpp"

namespace blockscale::cuda {
namespace {

constexpr int kTile = kGeneralTile;
constexpr int kDepth = 32;
constexpr int kSide = 16;  // Threads along each side of a tile.
constexpr int kEach = kTile / kSide;

using SharedTile = std::array<std::array<double, kTile + 1>, kDepth>;

// Each thread brings one chunk, in the direction that memory runs. Places past the operand are
// zero.
__device__ __noinline__ void load_tile(const Operand& operand, const Shape& shape, int64_t batch,
                                       int64_t first_row, int64_t rows, int64_t first_k,
                                       int64_t depth, SharedTile& tile) {
  const bool along_k = runs_along_k(operand, shape);
  const int chunks = (along_k ? kDepth : kTile) / kChunk;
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

__device__ bool is_unfit(const UnfitRows& unfit, const Shape& shape, int64_t batch, int64_t row) {
  return unfit.tiles.base[matrix_at(unfit.tiles, shape, batch).row(row).origin] != 0;
}

// The batch after the last has no products, and stands for the rows that no group takes.
__device__ __forceinline__ void multiply_tile(const MatmulProblem& p, int bits, int64_t batch,
                                              int64_t first_row, int64_t end_row,
                                              int64_t first_column) {
  __shared__ SharedTile a;
  __shared__ SharedTile b;
  const int down = static_cast<int>(threadIdx.x) / kSide;
  const int across = static_cast<int>(threadIdx.x) % kSide;
  std::array<std::array<double, kEach>, kEach> sums{};
  const bool has_products = batch < p.shape.batches();
  for (int64_t first_k = 0; has_products && first_k < p.k; first_k += kDepth) {
    load_tile(p.a, p.shape, batch, first_row, end_row, first_k, p.k, a);
    load_tile(p.b, p.shape, batch, first_column, p.n(), first_k, p.k, b);
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int at = 0; at < kEach * kEach; ++at) {
        double& sum = sums[at / kEach][at % kEach];
        sum = fma(a[k][down + at / kEach * kSide], b[k][across + at % kEach * kSide], sum);
      }
    }
    __syncthreads();
  }
  const Matrix c = matrix_at(p.c, p.shape, batch);
  const Line bias = matrix_at(p.bias, p.shape, batch).row(0);
  const TypeInfo type = type_info(c.type);
#pragma unroll
  for (int at = 0; at < kEach * kEach; ++at) {
    const int64_t row = first_row + (down + at / kEach * kSide);
    const int64_t column = first_column + (across + at % kEach * kSide);
    if (row >= end_row || column >= p.n()) continue;
    const float added = has_products && p.bias.is_present() ? bias.load(column) : 0;
    store_whole_code(c.base, c.origin + row * c.down.stride + column * c.across.stride, bits,
                     encode(type, static_cast<float>(sums[at / kEach][at % kEach] + added)));
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    general_matmul(const __grid_constant__ MatmulProblem p, int bits,
                   const __grid_constant__ UnfitRows a, const __grid_constant__ UnfitRows b) {
  const bool repairs = a.any != nullptr;
  if (repairs && *a.any == 0) return;
  const int64_t down = ceil_div(p.m(), kTile);
  const int64_t across = ceil_div(p.n(), kTile);
  for (int64_t tile = blockIdx.x; tile < p.shape.batches() * down * across; tile += gridDim.x) {
    const int64_t batch = tile / (down * across);
    const int64_t row = tile / across % down * kTile;
    // Staggered, so that one unfit column does not fall to a few blocks.
    const int64_t column = (tile + tile / across) % across * kTile;
    if (repairs && !is_unfit(a, p.shape, batch, row) && !is_unfit(b, p.shape, batch, column))
      continue;
    multiply_tile(p, bits, batch, row, p.m(), column);
  }
}

// Thread blocks take the tiles of all groups in turn.
__global__ void __launch_bounds__(kThreads, 2)
    general_grouped_matmul(const __grid_constant__ MatmulProblem p, int bits) {
  const int64_t across = ceil_div(p.n(), kTile);
  int64_t tile = blockIdx.x;
  for (int64_t group = 0, begin = 0; begin < p.m(); ++group) {
    const int64_t end = group < p.shape.batches()
                            ? clamped_group_end(stored_group_end(p, group), begin, p.m())
                            : p.m();
    const int64_t tiles = ceil_div(end - begin, kTile) * across;
    for (; tile < tiles; tile += gridDim.x)
      multiply_tile(p, bits, group, begin + tile / across * kTile, end, tile % across * kTile);
    tile -= tiles;
    begin = end;
  }
}

int64_t tile_count(const MatmulProblem& p) {
  return p.shape.batches() * ceil_div(p.m(), kTile) * ceil_div(p.n(), kTile);
}

}  // namespace

void launch_general_matmul(const MatmulProblem& problem, int bits, cudaStream_t stream) {
  if (problem.is_grouped()) {
    const int64_t down =
        ceil_div(problem.m(), kTile) + std::min(problem.m(), problem.shape.batches());
    launch_blocks(general_grouped_matmul, down * ceil_div(problem.n(), kTile), stream, problem,
                  bits);
    return;
  }
  launch_blocks(general_matmul, tile_count(problem), stream, problem, bits, UnfitRows{},
                UnfitRows{});
}

void launch_repair(const MatmulProblem& problem, int bits, const UnfitRows& a, const UnfitRows& b,
                   int multiprocessors, cudaStream_t stream) {
  launch_blocks(general_matmul,
                std::min<int64_t>(tile_count(problem), int64_t{2} * multiprocessors), stream,
                problem, bits, a, b);
}

}  // namespace blockscale::cuda
