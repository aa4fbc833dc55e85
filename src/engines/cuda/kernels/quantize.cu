// Quantize, and the search for a global scale.
#include "engines/cuda/kernels/chunk.cuh"
#include "format/scale_rules.hpp"

namespace blockscale::cuda {
namespace {

template <class Use>
__device__ __forceinline__ void for_each_chunk(const Line& line, const Piece& piece,
                                               const Use& use) {
#pragma unroll 1
  for (int64_t at = 0; at < piece.count; at += kChunk) {
    const auto count = static_cast<int>(std::min(int64_t{kChunk}, piece.count - at));
    use(piece.first + at, count, load_chunk(line, piece.first + at, count));
  }
}

// A thread takes one block and reads it twice, the second time from cache.
__global__ void __launch_bounds__(kThreads)
    quantize(PieceGrid grid, const __grid_constant__ QuantizeProblem p, int bits) {
  grid.for_each([&](const Piece& block) {
    const Line x = block.line(p.x, p.shape);
    uint32_t amax = 0;
    for_each_chunk(x, block, [&](int64_t, int, const Chunk& values) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) amax = max(amax, magnitude_bits(values[i]));
    });
    const TypeInfo scale_type = type_info(p.scale.type);
    const BlockScale scale = block_scale(type_info(p.y.type), scale_type, p.rule, amax,
                                         block.line(p.global, p.shape).load(0));
    store_whole_code(p.scale.base, block.line(p.scale, p.shape).offset(block.first),
                     scale_type.bits, scale.code);
    const Line y = block.line(p.y, p.shape);
    for_each_chunk(x, block, [&](int64_t first, int count, Chunk values) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] = apply_scale(scale, values[i]);
      store_chunk(y, bits, first, count, values);
    });
  });
}

__device__ uint32_t* maximum_at(const GlobalScaleProblem& p, const Shape& shape,
                                const Piece& piece) {
  return reinterpret_cast<uint32_t*>(p.global.base) + piece.line(p.global, shape).origin;
}

__global__ void __launch_bounds__(kThreads)
    search(PieceGrid grid, const __grid_constant__ GlobalScaleProblem p) {
  grid.for_each([&](const Piece& piece) {
    uint32_t largest = 0;
    for_each_chunk(piece.line(p.x, p.shape), piece, [&](int64_t, int, const Chunk& values) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) largest = max(largest, finite_magnitude_bits(values[i]));
    });
    raise_maximum(maximum_at(p, p.shape, piece), largest);
  });
}

__global__ void __launch_bounds__(kThreads)
    start_or_finish_search(PieceGrid grid, const __grid_constant__ GlobalScaleProblem p,
                           const __grid_constant__ Shape groups, bool finishes) {
  grid.for_each([&](const Piece& group) {
    uint32_t* word = maximum_at(p, groups, group);
    *word = finishes ? bits_of(global_scale(type_info(p.element), *word)) : 0;
  });
}

void launch_for_each_group(const GlobalScaleProblem& problem, bool finishes, cudaStream_t stream) {
  const Shape groups = problem.groups();
  launch_pieces(start_or_finish_search, PieceGrid::over(groups, 1, problem.global), stream, problem,
                groups, finishes);
}

}  // namespace

void launch(const QuantizeProblem& problem, int bits, cudaStream_t stream) {
  launch_pieces(quantize, PieceGrid::over(problem.shape, problem.block_size(), problem.x), stream,
                problem, bits);
}

void launch_start_search(const GlobalScaleProblem& problem, cudaStream_t stream) {
  launch_for_each_group(problem, false, stream);
}

void launch_finish_search(const GlobalScaleProblem& problem, cudaStream_t stream) {
  launch_for_each_group(problem, true, stream);
}

void launch(const GlobalScaleProblem& problem, cudaStream_t stream) {
  launch_start_search(problem, stream);
  launch_pieces(search, PieceGrid::over(problem.shape, int64_t{4} * kChunk, problem.x), stream,
                problem);
  launch_finish_search(problem, stream);
}

}  // namespace blockscale::cuda
