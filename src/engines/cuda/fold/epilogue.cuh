// A summing warpgroup's sums through the epilogue, and into c. They go a box at a time, in a loop
// that stays rolled.
#pragma once

#include "engines/cuda/fold/results.cuh"
#include "engines/cuda/kernels/epilogue.cuh"

namespace blockscale::cuda::fold {

template <size_t kCount>
BLOCKSCALE_DEVICE void store_pairs(const Product& p, const Spot& spot,
                                   const std::array<SumPair, kCount>& pairs) {
  const int64_t pitch = p.c.stride[p.shape.rank - 2];
  const int64_t step = p.c.stride[p.shape.rank - 1];
  with_result_type(p.c.type, [&]<class Stored>(const auto& convert) {
    Stored* first = reinterpret_cast<Stored*>(p.c.base) + spot.batch * p.c.stride[0] +
                    spot.row * pitch + spot.columns[0] * step;
#pragma unroll
    for (int at = 0; at < int{kCount}; ++at) {
      const int row = AccumulatorRows()(at);
      if (row < spot.rows && spot.count > 0) first[row * pitch] = convert(pairs[at][0]);
      if (row < spot.rows && spot.count > 1 && !p.epilogue.is_gated())
        first[row * pitch + 8 * step] = convert(pairs[at][1]);
    }
  });
}

template <size_t kCount>
BLOCKSCALE_DEVICE void fill_box(const Product& p, uint32_t box,
                                const std::array<SumPair, kCount>& pairs) {
  const auto packed = [&](int at, int side) {
    return round_to_bf16(pairs[at][side], pairs[at + 1][side]);
  };
  if (!p.epilogue.is_gated()) {
#pragma unroll
    for (int at = 0; at < int{kCount}; at += 4) {
      store_matrices_transposed(
          box + own_box_row() + at * 4 * 128,
          {packed(at, 0), packed(at, 1), packed(at + 2, 0), packed(at + 2, 1)});
    }
  } else if constexpr (kCount == 8) {
    // Its rows are half as long.
    const uint32_t lane = threadIdx.x % 32;
    store_matrices_transposed(box + lane * 64 + ((summing_warp() % 4 ^ lane / 2 % 4) << 4),
                              {packed(0, 0), packed(2, 0), packed(4, 0), packed(6, 0)});
  }
}

template <int kWidth, int kWeightBits>
BLOCKSCALE_DEVICE void finish_tile(const Product& p, Shared<kWeightBits>& shared, const Tile& tile,
                                   const TileSums& sums, const FinalFactors& factors) {
  constexpr int kTokens = store_tokens(kWidth);
  constexpr int kBoxes = kParts * kWidth / kTokens;
  const bool is_gated = p.epilogue.is_gated();
  const int shift = is_gated ? 1 : 0;
  const int columns = static_cast<int>(p.shape.columns()) >> shift;
  const auto spot_at = [&](int token, int lane_column) {
    const int column = ((tile.weight + 16 * summing_warp()) >> shift) + lane_column;
    const int second = is_gated ? column : column + 8;
    return Spot{tile.batch,
                tile.token + token,
                min(static_cast<int>(p.shape.rows()) - tile.token, kParts * kWidth) - token,
                {column, second},
                second < columns ? 2 : (column < columns ? 1 : 0)};
  };
  prefetch_operands(p.epilogue, p.shape.rank, spot_at(0, 0));
  Spot spot = spot_at(lane_index() % 4 * 2, lane_index() / 4);
#pragma unroll 1
  for (int box = 0; box < kBoxes; ++box, spot.row += kTokens, spot.rows -= kTokens) {
    std::array<SumPair, kTokens / 4> pairs;
    with_index<kBoxes>(box, [&]<int kBox>() {
#pragma unroll
      for (int at = 0; at < kTokens / 2; ++at) {
        constexpr int kToken = kBox * kTokens;
        pairs[at / 4 * 2 + at % 2][weight_of_sum(at)] =
            factors.result(sums, kToken / kWidth, kToken % kWidth / 2 + at);
      }
    });
    apply_epilogue(p.epilogue, p.shape.rank, spot, pairs, AccumulatorRows());
    if (p.has_c_map) {
      send_box(p, shared, box,
               {tile.batch, tile.token + box * kTokens,
                (tile.weight + summing_warp() / 4 * kStoreWeights) >> shift},
               [&](uint32_t buffer) { fill_box(p, buffer, pairs); });
    } else {
      store_pairs(p, spot, pairs);
    }
  }
}

}  // namespace blockscale::cuda::fold
