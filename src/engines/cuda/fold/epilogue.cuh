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

// Results change hands in shared memory, so that two neighbouring threads have a block. With a
// gate, the pairs' second sides are the next box's results.
template <size_t kCount, int kWeightBits>
BLOCKSCALE_DEVICE void quantize_box(const Product& p, Shared<kWeightBits>& shared,
                                    const Tile& corner, const std::array<SumPair, kCount>& pairs) {
  constexpr int kTokens = 4 * kCount;
  const int thread = unhoisted(static_cast<int>(threadIdx.x));
  const int warpgroup = thread / 128;
  auto* rows = reinterpret_cast<std::array<float, kStoreWeights>*>(&shared.results[warpgroup]);
  static_assert(kTokens * sizeof *rows <= sizeof shared.results[0]);
  const auto place = [&](int token, int column) { return &rows[token][column ^ token % 8 * 4]; };
  const bool is_gated = p.epilogue.is_gated();
  const int own_column = thread / 32 % 4 * (is_gated ? 8 : 16) + thread % 32 / 4;
  sync_warpgroup(warpgroup);
#pragma unroll
  for (int at = 0; at < int{kCount}; ++at) {
    const int token = thread % 4 * 2 + at % 2;
    place(token, own_column)[at / 2 * 8 * kStoreWeights] = pairs[at][0];
    place(token, own_column + (is_gated ? 32 : 8))[at / 2 * 8 * kStoreWeights] = pairs[at][1];
  }
  sync_warpgroup(warpgroup);

  const int row = thread % 128 / 4;
  std::array<float, kResultPiece> values;
#pragma unroll
  for (int at = 0; at < kResultPiece; at += 4) {
    const auto four =
        *reinterpret_cast<const float4*>(place(row % kTokens, thread % 4 * kResultPiece + at));
    values[at] = four.x;
    values[at + 1] = four.y;
    values[at + 2] = four.z;
    values[at + 3] = four.w;
  }
  const int token = corner.token + row + (is_gated ? thread % 4 / 2 * kTokens : 0);
  const int column = corner.weight + (thread & (is_gated ? 1 : 3)) * kResultPiece;
  const bool is_real = row < kTokens && token < static_cast<int>(p.shape.rows()) &&
                       column < static_cast<int>(p.shape.columns()) >> (is_gated ? 1 : 0);
  const auto row_in = [&](const View& view) {
    return corner.batch * view.stride[0] + token * view.stride[p.shape.rank - 2];
  };
  const auto& [codes, scales, rule] = p.target;
  quantize_into_row(codes, row_in(codes), scales.base + row_in(scales), rule, values,
                    column / kResultPiece, is_real);
}

// For a last operand in words. A warp loads squares of 8, and turns each to lie as the sums do.
template <size_t kCount>
BLOCKSCALE_DEVICE void add_last_words(const Product& p, const Tile& tile,
                                      std::array<SumPair, kCount>& pairs) {
  const View& last = p.epilogue.last;
  const Spot spot = spot_in(p, tile, summing_warp(), lane_index() / 4, lane_index() % 4 * 2);
  const auto pitch = static_cast<int>(row_bytes_of(last, p.shape.rank));
  const uint8_t* first =
      operand_at(last, p.shape.rank, spot.batch, spot.columns[0]) + int64_t{spot.row} * pitch;
  std::array<uint32_t, kCount> words{};
#pragma unroll
  for (int at = 0; at < int{kCount}; ++at) {
    const auto* row = reinterpret_cast<const uint32_t*>(first + int64_t{at / 2} * 8 * pitch);
    if (at / 2 * 8 < spot.rows && at % 2 < spot.count)
      words[at] = load_global(row + (at % 2 == 0 ? 0 : 4));
  }
#pragma unroll
  for (int at = 0; at < int{kCount}; ++at) {
    add_last_word(p.epilogue, transposed_square(words[at]), pairs[at / 2 * 2][at % 2],
                  pairs[at / 2 * 2 + 1][at % 2]);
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
  apply_terms_and_activate(p.epilogue, terms, results);
  if (p.has_last_in_words) {
    add_last_words(p, tile, results);
  } else {
    apply_last(p.epilogue, p.shape.rank, spot, results, AccumulatorRows());
  }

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
  const bool takes_two = p.target.is_present() && p.epilogue.is_gated();
#pragma unroll 1
  for (int box = 0; box < kBoxes;
       box += takes_two ? 2 : 1, spot.row += kTokens, spot.rows -= kTokens) {
    with_index<kBoxes>(box, [&]<int kBox>() {
      take(kBox);
#pragma unroll
      for (int at = 0; kBox % 2 == 0 && at < kTokens / 4; ++at) {
        if (takes_two) pairs[at][1] = results[(kBox | 1) * (kTokens / 4) + at][0];
      }
    });
    p.target.is_present() ? quantize_box(p, shared, corner_of(box), pairs)
                          : store_pairs(p, spot, pairs);
  }
}

}  // namespace blockscale::cuda::fold
