// A quantized result. Its blocks span several warps' weights, and suspects change them afterwards.
// So the FP32 results go to c as ever, and their thread block reads them back while L2 has them.
#pragma once

#include "engines/cuda/fused/tiles.cuh"
#include "engines/cuda/kernels/block_codes.cuh"

namespace blockscale::cuda::fused {

// Every `token_step`-th token of a place, from `first_token`. Whole warps call it, after a barrier.
// Each thread has kLoads pieces on their way at once.
template <int kLoads>
BLOCKSCALE_DEVICE void quantize_results(const Product& p, const Place& place, int first_token,
                                        int token_step, int thread, int threads) {
  using Piece = std::array<float, kResultPiece>;
  const int sum_columns = kResultPiece << (p.is_gated ? 1 : 0);
  const int across = max(place.weights, 0) / sum_columns;
  const int count = (place.tokens - first_token + token_step - 1) / token_step * across;
  const auto piece_of = [&](int index) { return place.weight / sum_columns + index % across; };
  const auto row_in = [&](const View& view, int index) {
    const int token = place.token + first_token + index / across * token_step;
    return place.batch * view.stride[0] + token * view.stride[p.problem.shape.rank - 2];
  };
  const auto& [codes, scales, rule] = p.problem.c_target;
#pragma unroll 1
  for (int done = 0; done < count; done += kLoads * threads) {
    std::array<Piece, kLoads> pieces{};
#pragma unroll
    for (int at = 0; at < kLoads; ++at) {
      const int index = done + at * threads + thread;
      if (index >= count) continue;
      const float* from = reinterpret_cast<const float*>(p.problem.c.base) +
                          row_in(p.problem.c, index) + piece_of(index) * kResultPiece;
#pragma unroll
      for (int first = 0; first < kResultPiece; first += 4) {
        const float4 four = __ldcg(reinterpret_cast<const float4*>(from + first));
        pieces[at][first] = four.x;
        pieces[at][first + 1] = four.y;
        pieces[at][first + 2] = four.z;
        pieces[at][first + 3] = four.w;
      }
    }
#pragma unroll 1
    for (int first = done; first < min(count, done + kLoads * threads); first += threads) {
      const int index = first + thread;
      quantize_into_row(codes, row_in(codes, index), scales.base + row_in(scales, index), rule,
                        pieces[0], piece_of(index), index < count);
#pragma unroll
      for (int at = 1; at < kLoads; ++at) pieces[at - 1] = pieces[at];
    }
  }
}

// Barriers 0 and 1 are taken.
BLOCKSCALE_DEVICE int warpgroup_barrier() { return 2 + static_cast<int>(threadIdx.x / 128); }

// By a warpgroup, for the column of a tile that has its strips.
template <int kLoads>
BLOCKSCALE_DEVICE void quantize_column(const Product& p, Place place, int strip, int first_token,
                                       int token_step) {
  const int weight = strip / 4 * kColumnWeights;
  place.weight += weight;
  place.weights = min(place.weights - weight, kColumnWeights);
  __syncwarp();
  sync_threads<128>(warpgroup_barrier());
  place.weights = static_cast<int>(uniform(max(place.weights, 0)));
  place.tokens = static_cast<int>(uniform(place.tokens));
  quantize_results<kLoads>(p, place, first_token, token_step, static_cast<int>(threadIdx.x % 128),
                           128);
}

}  // namespace blockscale::cuda::fused
