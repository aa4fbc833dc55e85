// Suspects are the weights whose results the tensor cores may have got wrong. They are computed
// again.
#pragma once

#include "engines/cuda/fused/epilogue.cuh"
#include "engines/cuda/fused/stage.cuh"
#include "engines/cuda/kernels/chunk.cuh"

namespace blockscale::cuda::fused {

// By a whole warp, like all of these.
BLOCKSCALE_DEVICE bool has_unfit_tokens(const Product& p, const Source& source) {
  const int count = source.place.tokens * p.tokens.pieces;
  const uint8_t* flags = p.tokens.unfit + int64_t{source.token_row} * p.tokens.pieces;
  uint32_t is_unfit = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += 8 * 32) {
#pragma unroll
    for (int at = 0; at < 8; ++at)
      is_unfit |= flags[min(first + 32 * at + static_cast<int>(threadIdx.x % 32), count - 1)];
  }
  return uniform(is_unfit) != 0;
}

// A bit for each suspect among a strip's first `count` weights, from one for each of the thread's.
BLOCKSCALE_DEVICE uint32_t strip_suspects(uint32_t rows, bool has_unfit_tokens, int count) {
  const uint32_t real = (1U << __vimin_s32_relu(count, kStripWeights)) - 1;
  return (has_unfit_tokens ? real : uniform(rows << (threadIdx.x % 32 / 4 * 2))) & real;
}

BLOCKSCALE_DEVICE double exact_sum(const MatmulProblem& p, int batch, int token, int weight) {
  double sum = 0;
  for (int64_t k = int64_t{kChunk} * (threadIdx.x % 32); k < p.k; k += int64_t{32} * kChunk) {
    std::array<double, kChunk> products;
    products.fill(1);
#pragma unroll 1
    for (int factor = 0; factor < 6; ++factor) {
      const View& view = view_of(factor < 3 ? p.a : p.b, factor % 3);
      if (!view.is_present()) continue;
      const Chunk values =
          load_chunk(matrix_at(view, p.shape, batch).row(factor < 3 ? token : weight), k, kChunk);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) products[i] *= values[i];
    }
#pragma unroll
    for (const double product : products) sum += product;
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  return sum;
}

// In FP64, each with its neighbour, for every `token_step`-th token. Not inlined, so that it costs
// the usual path no registers.
inline __device__ __noinline__ void recompute_strip(const Product& p, Place place, int strip,
                                                    uint32_t suspects, int first_token,
                                                    int token_step) {
  __syncwarp();
  for (suspects = (suspects | suspects >> 1) & 0x5555; suspects != 0; suspects &= suspects - 1) {
    const int first = strip * kStripWeights + __ffs(static_cast<int>(suspects)) - 1;
    for (int token = first_token; token < place.tokens; token += token_step) {
      SumPair sums{};
#pragma unroll 1
      for (int side = 1; side >= 0; --side) {
        const int weight = min(first + side, place.weights - 1);
        const double sum = exact_sum(p.problem, place.batch, place.token + token,
                                     row_of_weight(p, place.weight + weight));
        sums = {static_cast<float>(sum + bias_of(p, place, weight)), sums[0]};
      }
      if (lane_index() == 0) finish_pair(p, place, first, token, sums);
      __syncwarp();
    }
  }
}

}  // namespace blockscale::cuda::fused
