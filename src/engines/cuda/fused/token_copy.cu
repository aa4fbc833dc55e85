// Tokens that the product cannot read where they lie, as dense rows of 16-bit numbers.
#include "engines/cuda/fused/launchers.hpp"
#include "engines/cuda/kernels/chunk.cuh"
#include "engines/cuda/kernels/ptx.cuh"

namespace blockscale::cuda::fused {
namespace {

constexpr int kCopyThreads = 128;

// A thread block takes one piece of a row. It is small enough to start beside a narrow product.
__global__ void __maxnreg__(48)
    copy_tokens(const __grid_constant__ Operand source, const __grid_constant__ Tokens tokens) {
  admit_next_kernel();
  const Shape& shape = tokens.shape;
  const uint32_t index = blockIdx.x / tokens.pieces;
  const uint32_t piece = blockIdx.x % tokens.pieces;
  const int64_t batch = quotient(index, shape.rows());
  const int64_t row = index - batch * shape.rows();
  const OperandMatrix from = matrix_at(source, shape, batch);
  auto* to = reinterpret_cast<PackedChunk<16>*>(tokens.rows.base) + index * tokens.pitch / kChunk;
  const auto chunks = static_cast<uint32_t>(shape.columns() / kChunk);
  wait_for_previous_kernel();
  uint32_t unfit = 0;
#pragma unroll 1
  for (uint32_t at = piece * kCopyThreads + threadIdx.x; at < chunks;
       at += tokens.pieces * kCopyThreads) {
    const Chunk values = widened_chunk(from, true, row, int64_t{at} * kChunk, kChunk, unfit);
    Codes codes;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      codes[i] = tokens.rows.type == DataType::HALF ? encode(type_info(DataType::HALF), values[i])
                                                    : bits_of(values[i]) >> 16;
    }
    to[at] = PackedChunk<16>::of(codes);
  }
  unfit = __syncthreads_or(static_cast<int>(unfit));
  if (threadIdx.x != 0) return;
  tokens.unfit[blockIdx.x] = unfit != 0;
  if (piece == 0 && tokens.late_globals != nullptr)
    tokens.late_globals[index] = late_global(from.global, row);
}

}  // namespace

void prepare_token_copy() { prefer_shared_memory(copy_tokens); }

void launch_token_copy(const Operand& source, const Tokens& tokens, const Launch& launch) {
  launch_kernel(copy_tokens, launch.overlaps,
                tokens.shape.batches() * tokens.shape.rows() * tokens.pieces, kCopyThreads, 0,
                launch.stream, source, tokens);
}

}  // namespace blockscale::cuda::fused
