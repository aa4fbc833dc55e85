// Real sums through the epilogue, and into c. A thread has two neighbouring weights.
#pragma once

#include "engines/cuda/fused/tiles.cuh"
#include "engines/cuda/kernels/epilogue.cuh"

namespace blockscale::cuda::fused {

// `weight` and `token` count within the tile.
BLOCKSCALE_DEVICE Spot spot_of(const Product& p, const Place& place, int weight, int token) {
  const int column = place.weight + weight;
  return {place.batch, place.token + token, place.tokens - token,
          p.is_gated ? std::array{column / 2, column / 2} : std::array{column, column + 1},
          place.weights - weight};
}

BLOCKSCALE_DEVICE void prefetch_operands(const Product& p, const Place& place, int strip) {
  if (p.has_epilogue)
    prefetch_operands(p.problem.epilogue, p.problem.shape.rank,
                      spot_of(p, place, strip * kStripWeights, 0));
}

BLOCKSCALE_DEVICE ColumnTerms terms_of(const Product& p, const Place& place, int weight) {
  return load_terms(p.problem.epilogue, p.problem.shape.rank, spot_of(p, place, weight, 0));
}

// A suspect's results are left to recompute_strip(), since an operand may lie where they go.
BLOCKSCALE_DEVICE Spot unless_suspect(Spot spot, uint32_t strip_suspects, int weight) {
  if ((strip_suspects >> weight % kStripWeights & 3) != 0) spot.count = 0;
  return spot;
}

// For a last operand in words. The loads for kBatch pairs go out together.
template <int kBatch, size_t kCount>
BLOCKSCALE_DEVICE void add_last_words(const Product& p, const Spot& spot,
                                      std::array<SumPair, kCount>& pairs) {
  static_assert(kCount % kBatch == 0);
  const View& last = p.problem.epilogue.last;
  const int rank = p.problem.shape.rank;
  const auto pitch = static_cast<int>(row_bytes_of(last, rank));
  const uint8_t* first =
      operand_at(last, rank, spot.batch, spot.columns[0]) + int64_t{spot.row} * pitch;
  const int rows = spot.count > 0 ? spot.rows : 0;
#pragma unroll
  for (int done = 0; done < int{kCount}; done += kBatch) {
    // The branch also keeps these loads apart from the last batch's uses, which would wait for
    // them.
    if (done > 0 && uniform(AccumulatorRows()(done) < spot.rows) == 0) break;
    std::array<uint32_t, kBatch> words{};
#pragma unroll
    for (int at = 0; at < kBatch; ++at) {
      const int row = AccumulatorRows()(done + at);
      if (row < rows)
        words[at] = load_global(reinterpret_cast<const uint32_t*>(first + int64_t{row} * pitch));
    }
#pragma unroll
    for (int at = 0; at < kBatch; ++at)
      add_last_word(p.problem.epilogue, words[at], pairs[done + at][0], pairs[done + at][1]);
  }
}

template <size_t kCount, class RowOf>
BLOCKSCALE_DEVICE void finish_pairs(const Product& p, const Spot& spot, const ColumnTerms& terms,
                                    std::array<SumPair, kCount>& pairs, const RowOf& row_of) {
  apply_terms_and_activate(p.problem.epilogue, terms, pairs);
  apply_last(p.problem.epilogue, p.problem.shape.rank, spot, pairs, row_of);
  const Destination to = Destination::in_c(
      p, {.batch = spot.batch, .token = spot.row, .weight = unhoisted(spot.columns[0])});
  const auto pitch = unhoisted(static_cast<int>(to.pitch));
  const int rows = spot.count > 0 ? spot.rows : 0;
  to.with_type([&]<class Item>(Item* first) {
    const auto store_each = [&](const auto& store) {
#pragma unroll
      for (int at = 0; at < int{kCount}; ++at) {
        if (row_of(at) < rows) store(first + int64_t{row_of(at)} * pitch, pairs[at]);
      }
    };
    if (!p.is_gated && to.run > 1 && spot.count > 1) {
      store_each([](Item* at, const SumPair& pair) { store_pair(at, pair[0], pair[1]); });
    } else {
      store_each([&](Item* at, const SumPair& pair) {
        store_global(at, Item(pair[0]));
        if (!p.is_gated && spot.count > 1) store_global(at + to.step, Item(pair[1]));
      });
    }
  });
}

BLOCKSCALE_DEVICE void finish_pair(const Product& p, const Place& place, int weight, int token,
                                   const SumPair& sums) {
  std::array<SumPair, 1> pairs{sums};
  finish_pairs(p, spot_of(p, place, weight, token), terms_of(p, place, weight), pairs,
               [](int) { return 0; });
}

// Adds a split tile's shares to `bias` for every `step`-th token from the spot, and finishes them.
// load(share, token from the spot) gives a float2, and suspects() those of the strip.
template <class Load, class Suspects>
BLOCKSCALE_DEVICE void finish_shares(const Product& p, Spot spot, int weight, int step, int shares,
                                     const SumPair& bias, const ColumnTerms& terms,
                                     const Load& load, const Suspects& suspects) {
  constexpr int kTokens = 8;
  constexpr int kShares = 4;
  const int rows = spot.rows;
#pragma unroll 1
  for (int done = 0; done < rows; done += kTokens * step) {
    std::array<SumPair, kTokens> sums;
    sums.fill(bias);
#pragma unroll 1
    for (int first = 0; first < shares; first += kShares) {
      std::array<float2, size_t{kTokens} * kShares> loaded{};
#pragma unroll
      for (int at = 0; at < kTokens * kShares; ++at) {
        const int token = done + at % kTokens * step;
        if (token < rows && first + at / kTokens < shares)
          loaded[at] = load(first + at / kTokens, token);
      }
#pragma unroll
      for (int at = 0; at < kTokens * kShares; ++at) {
        sums[at % kTokens][0] += loaded[at].x;
        sums[at % kTokens][1] += loaded[at].y;
      }
    }
    finish_pairs(p, unless_suspect(spot, suspects(), weight), terms, sums,
                 [&](int index) { return index * step; });
    spot.row += kTokens * step;
    spot.rows -= kTokens * step;
  }
}

}  // namespace blockscale::cuda::fused
