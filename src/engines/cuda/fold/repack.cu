// Brings codes into rows that are contiguous along K, which FP8 tensor cores need.
#include "engines/cuda/fold/launchers.hpp"
#include "engines/cuda/kernels/chunk.cuh"
#include "engines/cuda/kernels/ptx.cuh"

namespace blockscale::cuda::fold {
namespace {

// A thread copies one block.
__global__ void __launch_bounds__(kThreads)
    repack_any(PieceGrid grid, const __grid_constant__ Shape shape,
               const __grid_constant__ View data, const __grid_constant__ View dense) {
  grid.for_each([&](const Piece& piece) {
    const Line from = piece.line(data, shape);
    const int64_t to = piece.line(dense, shape).origin + piece.first;
    const auto copy = [&]<int kBits>() {
      struct alignas(kBits == 6 ? 8 : 16) Block {
        std::array<PackedChunk<kBits>, kFoldBlock / kChunk> chunks;
      } block;
      int64_t element = from.origin + piece.first * from.axis.stride;
#pragma unroll
      for (PackedChunk<kBits>& chunk : block.chunks) {
        Codes codes;
#pragma unroll
        for (int at = 0; at < kChunk; ++at, element += from.axis.stride)
          codes[at] = load_code(from.base, element, kBits);
        chunk = PackedChunk<kBits>::of(codes);
      }
      *reinterpret_cast<Block*>(dense.base + first_byte(to, kBits)) = block;
    };
    with_width(type_info(data.type).bits, [&]<int kBits>() {
      if constexpr (kBits <= 8) copy.template operator()<kBits>();
    });
  });
}

// For bytes that are contiguous across K. A thread turns a square of them in its registers. A warp
// reads whole lines and writes pairs of sectors.
constexpr int kSquare = 16;
constexpr int kSquaresDeep = 4;
constexpr int kTileDepth = kSquaresDeep * kSquare;
constexpr int kTileRows = kThreads / kSquaresDeep * kSquare;

__global__ void __launch_bounds__(kThreads)
    transpose_bytes(const __grid_constant__ Shape shape, const __grid_constant__ View data,
                    const __grid_constant__ View dense) {
  const int64_t down = ceil_div(shape.rows(), kTileRows);
  const int64_t across = ceil_div(shape.columns(), kTileDepth);
  // Backwards, so that the rows that are folded first are still in L2.
  const int64_t tile = gridDim.x - 1 - blockIdx.x;
  const int64_t line = quotient(tile, across);
  const int64_t batch = quotient(line, down);
  const int64_t row =
      (line - batch * down) * kTileRows + int64_t{kSquare} * (threadIdx.x / kSquaresDeep);
  const int64_t k =
      (tile - line * across) * kTileDepth + int64_t{kSquare} * (threadIdx.x % kSquaresDeep);
  const Matrix from = matrix_at(data, shape, batch);
  const Matrix to = matrix_at(dense, shape, batch);
  follow_previous_kernel();
  if (row >= shape.rows() || k >= shape.columns()) return;
  std::array<Fragment, kSquare> columns;
#pragma unroll
  for (int at = 0; at < kSquare; ++at) {
    const uint4 words = *reinterpret_cast<const uint4*>(from.base + from.origin + row +
                                                        (k + at) * from.across.stride);
    columns[at] = {words.x, words.y, words.z, words.w};
  }
#pragma unroll
  for (int at = 0; at < kSquare; ++at) {
    const auto pair = [&](int first) {
      return __byte_perm(columns[first][at / 4], columns[first + 1][at / 4],
                         at % 4 < 2 ? 0x5140 : 0x7362);
    };
    const auto word = [&](int first) {
      return __byte_perm(pair(first), pair(first + 2), at % 2 == 0 ? 0x5410 : 0x7632);
    };
    *reinterpret_cast<uint4*>(to.base + to.origin + (row + at) * to.down.stride + k) = {
        word(0), word(4), word(8), word(12)};
  }
}

bool is_transposed_bytes(const Shape& shape, const View& data) {
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (axis == shape.rank - 2 ? data.stride[axis] != 1 : data.stride[axis] % kSquare != 0)
      return false;
  }
  return type_info(data.type).bits == 8 && data.alignment >= kSquare && shape.rows() % kSquare == 0;
}

}  // namespace

void launch_repack(const Shape& shape, const View& data, const View& dense, cudaStream_t stream) {
  if (is_transposed_bytes(shape, data)) {
    const int64_t tiles =
        shape.batches() * ceil_div(shape.rows(), kTileRows) * ceil_div(shape.columns(), kTileDepth);
    launch_overlapped(transpose_bytes, tiles, kThreads, 0, stream, shape, data, dense);
  } else {
    launch_pieces(repack_any, PieceGrid::over(shape, kFoldBlock, data), stream, shape, data, dense);
  }
}

}  // namespace blockscale::cuda::fold
