// Results that the tensor cores may have got wrong, computed again.
#pragma once

#include "engines/cuda/fused/tiles.cuh"
#include "engines/cuda/kernels/chunk.cuh"

namespace blockscale::cuda::fused {

// By a whole warp.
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

// The block's first warps compute in FP64 each suspect weight's results, for every `token_step`-th
// token.
template <class IsSuspect>
BLOCKSCALE_DEVICE void recompute(const Product& p, const Place& place, int warps, int first_token,
                                 int token_step, const IsSuspect& is_suspect) {
  const Destination to = Destination::in_c(p, place);
  auto turn = static_cast<int>(threadIdx.x / 32);
  for (int weight = 0; weight < place.weights; ++weight) {
    if (!is_suspect(weight)) continue;
    for (int token = first_token; token < place.tokens; token += token_step) {
      if (++turn % warps != 0) continue;
      const double sum =
          exact_sum(p.problem, place.batch, place.token + token, place.weight + weight) +
          bias_of(p, place, weight);
      to.with_type([&](auto* first) {
        to.store(first + token * to.pitch + weight * to.step, threadIdx.x % 32 == 0 ? 1 : 0,
                 static_cast<float>(sum), 0);
      });
    }
  }
}

}  // namespace blockscale::cuda::fused
