// A summing warpgroup's sums through the epilogue, and into c.
#pragma once

#include "engines/cuda/fold/results.cuh"

namespace blockscale::cuda::fold {

template <size_t kCount>
BLOCKSCALE_DEVICE void store_pairs(const Product& p, const Spot& spot,
                                   const std::array<SumPair, kCount>& pairs) {
  const int64_t pitch = unhoisted(p.c.stride[p.shape.rank - 2]);
  const int64_t step = unhoisted(p.c.stride[p.shape.rank - 1]);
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

// Results change hands in shared memory, so that four neighbouring threads have a block.
template <size_t kCount, int kWeightBits>
BLOCKSCALE_DEVICE void quantize_box(const Product& p, Shared<kWeightBits>& shared,
                                    const Tile& corner, const std::array<SumPair, kCount>& pairs) {
  const int thread = unhoisted(static_cast<int>(threadIdx.x));
  const int warpgroup = thread / 128;
  const int warp = thread / 32 % 4;
  const int lane = thread % 32;
  auto* rows = reinterpret_cast<std::array<float, kStoreWeights>*>(&shared.results[warpgroup]);
  static_assert(4 * kCount * sizeof *rows <= sizeof shared.results[0]);
  const auto place = [&](int token, int column) { return &rows[token][column ^ token % 8 * 4]; };
  const int shift = p.epilogue.is_gated() ? 1 : 0;
  const int own_column = (warp * 16 >> shift) + lane / 4;
  sync_warpgroup(warpgroup);
#pragma unroll
  for (int at = 0; at < int{kCount}; ++at) {
    const int token = lane % 4 * 2 + AccumulatorRows()(at);
    *place(token, own_column) = pairs[at][0];
    if (shift == 0) *place(token, own_column + 8) = pairs[at][1];
  }
  sync_warpgroup(warpgroup);

  const int rank = unhoisted(p.shape.rank);
  const int column = (lane & 7 >> shift) * kChunk;
  const bool has_column = corner.weight + column < static_cast<int>(p.shape.columns()) >> shift;
  // Each warp has four or eight tokens at a time.
#pragma unroll 1
  for (auto first = static_cast<int>(uniform(warp * 4 << shift)); first < 4 * int{kCount};
       first += 16 << shift) {
    const int token = first + (lane >> (3 - shift));
    const auto low = *reinterpret_cast<const float4*>(place(token, column));
    const auto high = *reinterpret_cast<const float4*>(place(token, column + 4));
    const auto row_in = [&](const View& view) {
      return (rank == 2 ? 0 : corner.batch * view.stride[0]) +
             (corner.token + token) * view.stride[rank - 2];
    };
    const View& codes = p.target.codes;
    const int64_t first_code = row_in(codes);
    uint8_t* scales = p.target.scales.base + row_in(p.target.scales);
    const bool is_real = has_column && corner.token + token < static_cast<int>(p.shape.rows());
    visit_element_type(codes.type, [&]<DataType kElement>() {
      const QuantizedChunk<kElement> chunk = quantize_chunk<kElement>(
          {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, p.target.rule, kWholeWarp);
      if (is_real)
        store_quantized(chunk, codes.base + first_byte(first_code, type_info(kElement).bits),
                        scales, (corner.weight + column) / kChunk);
    });
    __syncwarp();
  }
}

template <int kWidth, int kWeightBits>
BLOCKSCALE_DEVICE void finish_tile(const Product& p, Shared<kWeightBits>& shared, const Tile& tile,
                                   const TileSums& sums, const FinalFactors& factors) {
  constexpr int kTokens = store_tokens(kWidth);
  constexpr int kBoxes = kParts * kWidth / kTokens;
  Spot spot = spot_in(p, tile, summing_warp(), lane_index() % 4 * 2, lane_index() / 4);
  const ColumnTerms terms = load_terms(p.epilogue, p.shape.rank, spot);
  std::array<SumPair, size_t{kParts} * kWidth / 4> results;
#pragma unroll
  for (int at = 0; at < kParts * kWidth / 2; ++at)
    accumulator(results, at) = factors.result(sums, at / (kWidth / 2), at % (kWidth / 2));
  apply_epilogue<32>(p.epilogue, p.shape.rank, spot, terms, results, AccumulatorRows());

  const auto corner_of = [&](int box) {
    const int weight = tile.weight + summing_warp() / 4 * kStoreWeights;
    return Tile{tile.batch, tile.token + box * kTokens, weight >> (p.epilogue.is_gated() ? 1 : 0)};
  };
  std::array<SumPair, kTokens / 4> pairs;
  const auto take = [&](int box) {
#pragma unroll
    for (int at = 0; at < kTokens / 4; ++at) pairs[at] = results[box * (kTokens / 4) + at];
  };
  if (p.has_c_map) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      take(box);
      send_box(p, shared, box, corner_of(box),
               [&](uint32_t buffer) { fill_box(p, buffer, pairs); });
    }
    return;
  }
#pragma unroll 1
  for (int box = 0; box < kBoxes; ++box, spot.row += kTokens, spot.rows -= kTokens) {
    with_index<kBoxes>(box, [&]<int kBox>() { take(kBox); });
    p.target.is_present() ? quantize_box(p, shared, corner_of(box), pairs)
                          : store_pairs(p, spot, pairs);
  }
}

}  // namespace blockscale::cuda::fold
