// Kernels in which each output element depends on the inputs at its own index.
#include "engines/cuda/kernels/chunk.cuh"
#include "format/scale_rules.hpp"

namespace blockscale::cuda {
namespace {

__global__ void __launch_bounds__(kThreads)
    dequantize(PieceGrid grid, const __grid_constant__ DequantizeProblem p, int bits) {
  grid.for_each([&](const Piece& piece) {
    Chunk values = piece.load(p.x.data, p.shape);
    const Chunk scales = piece.load(p.x.scale, p.shape);
    const Chunk globals = piece.load(p.x.global, p.shape);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = dequantized(values[i], scales[i], globals[i]);
    piece.store(p.y, p.shape, bits, values);
  });
}

__global__ void __launch_bounds__(kThreads)
    pointwise(PieceGrid grid, const __grid_constant__ PointwiseProblem p, int bits) {
  grid.for_each([&](const Piece& piece) {
    Chunk x = piece.load(p.in[0], p.shape);
    const Chunk y = piece.load(p.in[1], p.shape);
    const Chunk z = piece.load(p.in[2], p.shape);
    with_function(p.op, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[i] = function(x[i], y[i], z[i]);
    });
    piece.store(p.out, p.shape, bits, x);
  });
}

__global__ void __launch_bounds__(kThreads)
    run_epilogue(PieceGrid grid, const __grid_constant__ MatmulProblem p,
                 const __grid_constant__ View sums) {
  const Epilogue& epilogue = p.epilogue;
  grid.for_each([&](const Piece& piece) {
    const auto load = [&](const Line& line) {
      return load_chunk(line, piece.first, static_cast<int>(piece.count));
    };
    std::array<SumPair, kChunk> pairs{};
#pragma unroll 1
    for (int side = epilogue.is_gated() ? 1 : 0; side >= 0; --side) {
      const auto load_side = [&](const View& view) {
        return load(epilogue.side_of(piece.line(view, p.shape), side));
      };
      const std::array terms{load_side(sums), load_side(epilogue.scale), load_side(epilogue.bias)};
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        pairs[i] = {fmaf(terms[0][i], terms[1][i], terms[2][i]), pairs[i][0]};
    }
    activate(epilogue, pairs);
    Chunk results = load(piece.line(epilogue.last, p.shape));
#pragma unroll
    for (int i = 0; i < kChunk; ++i) results[i] = epilogue.with_last(pairs[i][0], results[i]);
    piece.store(p.c, p.shape, type_info(p.c.type).bits, results);
  });
}

// A thread builds one byte of the output.
__global__ void __launch_bounds__(kThreads)
    pack(PieceGrid grid, const uint8_t* staged, int64_t first, int64_t last, uint8_t* output,
         int bits) {
  grid.for_each([&](const Piece& piece) {
    const int64_t byte = first_byte(first, bits) + piece.first;
    uint32_t mask = 0;
    uint32_t value = 0;
    // Division truncates towards zero, so look one element further each way.
    const int64_t near = byte * 8 / bits;
    for (int64_t element = std::max(first, near - 1); element <= std::min(last, near + 2);
         ++element) {
      const auto shift = static_cast<int>(element * bits - byte * 8);
      if (shift <= -bits || shift >= 8 || staged[element] == kUnwritten) continue;
      mask |= ((1U << bits) - 1) << (shift + 8) >> 8;
      value |= uint32_t{staged[element]} << (shift + 8) >> 8;
    }
    if (mask != 0) output[byte] = static_cast<uint8_t>((output[byte] & ~mask) | value);
  });
}

}  // namespace

void launch(const DequantizeProblem& problem, int bits, cudaStream_t stream) {
  launch_pieces(dequantize, PieceGrid::over(problem.shape, kChunk, problem.x.data), stream, problem,
                bits);
}

void launch(const PointwiseProblem& problem, int bits, cudaStream_t stream) {
  launch_pieces(pointwise, PieceGrid::over(problem.shape, kChunk, problem.in[0]), stream, problem,
                bits);
}

void launch_epilogue(const MatmulProblem& problem, const View& sums, cudaStream_t stream) {
  Shape results = problem.result_shape();
  if (problem.is_grouped()) results.dims[0] = 1;
  launch_pieces(run_epilogue, PieceGrid::over(results, kChunk, sums), stream, problem, sums);
}

void launch_pack(const uint8_t* staged, int64_t first, int64_t last, uint8_t* output, int bits,
                 cudaStream_t stream) {
  const PieceGrid bytes{1, 1, end_byte(last, bits) - first_byte(first, bits), 1};
  launch_pieces(pack, bytes, stream, staged, first, last, output, bits);
}

}  // namespace blockscale::cuda
