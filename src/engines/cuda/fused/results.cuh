// Where a thread's sums go: to partial sums, or into c. A thread has two neighbouring weights, and
// two of every 8 tokens.
#pragma once

#include "engines/cuda/fused/epilogue.cuh"
#include "engines/cuda/fused/stage.cuh"

namespace blockscale::cuda::fused {

BLOCKSCALE_DEVICE BothRows biases_of(const Product& p, const Place& place, int weight) {
  BothRows bias{};
#pragma unroll 1
  for (int row = 0; row < 2 && p.problem.bias.is_present(); ++row)
    bias = {bias[1], bias_of(p, place, weight + row)};
  return bias;
}

// The global scales of a tile's tokens, or null if they have none.
template <DataType kWide>
BLOCKSCALE_DEVICE const float* late_globals_of(const Product& p, const Source& source) {
  const float* all = p.tokens.late_globals;
  return kWide == DataType::HALF || all == nullptr ? nullptr : all + source.token_row;
}

template <Flavour kFlavour>
class Results {
  using Sums = TileSums<kFlavour>;

 public:
  BLOCKSCALE_DEVICE Results(Sums& sums, int tokens) : sums_(sums), tokens_(tokens) {}

  // A bit for each row that has a sum below kLeastSafeSum, other than zero.
  template <DataType kWide>
  BLOCKSCALE_DEVICE uint32_t tiny_rows() const {
    if constexpr (kWide == DataType::HALF) return 0;
    // Zero wraps round to the largest.
    const auto order = [](float sum) { return 2 * bits_of(sum) - 1; };
    std::array<uint32_t, 2> least{~0U, ~0U};
    for_each_token(
        [&](int, float x, float y) { least = {min(least[0], order(x)), min(least[1], order(y))}; });
    return (least[0] < order(kLeastSafeSum) ? 1 : 0) | (least[1] < order(kLeastSafeSum) ? 2 : 0);
  }

  BLOCKSCALE_DEVICE void apply_late_globals(const float* factors) const {
    if (factors == nullptr) return;
    // Sums past the tile change too. If only some did, the compiler would copy and spill them.
#pragma unroll
    for (int at = 0; at < most_tokens(kFlavour) / 4; ++at) {
      const float factor = factors[min(own_token() + AccumulatorRows()(at), tokens_ - 1)];
      sums_[at / 2 * 4 + at % 2] *= factor;
      sums_[at / 2 * 4 + 2 + at % 2] *= factor;
    }
  }

  // Into shared memory, as rows of tokens. `first` is the place of the thread's first weight.
  BLOCKSCALE_DEVICE void lay_out(float* first, const BothRows& units) const {
    for_each_token([&](int token, float x, float y) {
      *reinterpret_cast<float2*>(first + (own_token() + token) * kSumRowFloats) = {x * units[0],
                                                                                   y * units[1]};
    });
  }

  // The first `count` of the two weights from `weight`. With `adds`, `to` holds the bias.
  BLOCKSCALE_DEVICE void store(const Destination to, int weight, int count, const BothRows& units,
                               BothRows bias, bool adds) const {
    if (count <= 0) return;
    const auto pitch = static_cast<int>(to.pitch);
    to.with_type([&]<class Item>(Item* first) {
      first += own_token() * to.pitch + weight * to.step;
      const auto store_each = [&](const auto& store_two) {
        for_each_token(
            [&](int token, float x, float y) { store_two(first + int64_t{token} * pitch, x, y); });
      };
      if (to.run > 1 && count > 1 && !adds) {
        store_each([&](Item* at, float x, float y) {
          store_pair(at, fmaf(x, units[0], bias[0]), fmaf(y, units[1], bias[1]));
        });
        return;
      }
      store_each([&](Item* at, float x, float y) {
        if constexpr (std::is_same_v<Item, float>) {
          if (adds) bias = {at[0], count > 1 ? at[to.step] : 0};
        }
        store_global(at, Item(fmaf(x, units[0], bias[0])));
        if (count > 1) store_global(at + to.step, Item(fmaf(y, units[1], bias[1])));
      });
    });
  }

  // In place, so that what is left to store has no units and no bias.
  BLOCKSCALE_DEVICE void finish(const Product& p, const Spot& spot, const BothRows& units,
                                const BothRows& bias, const ColumnTerms& terms) const {
    constexpr int kSums = most_tokens(kFlavour) / 2;
    std::array<SumPair, kSums / 2> pairs;
#pragma unroll
    for (int at = 0; at < kSums; ++at)
      accumulator(pairs, at) = fmaf(sums_[at], units[at / 2 % 2], bias[at / 2 % 2]);
    apply_terms_and_activate(p.problem.epilogue, terms, pairs);
    if (kSums > 16 && p.has_last_in_words) {
      add_last_words<kSums / (kSums > 32 ? 8 : 4)>(p, spot, pairs);  // As registers allow.
    } else {
      apply_last(p.problem.epilogue, p.problem.shape.rank, spot, pairs, AccumulatorRows());
    }
#pragma unroll
    for (int at = 0; at < kSums; ++at) sums_[at] = accumulator(pairs, at);
  }

  // Stores the thread's weights, `weight` and the next. With an epilogue, that is into c.
  BLOCKSCALE_DEVICE void finish_and_store(const Product& p, const Place& place, Destination to,
                                          int weight, uint32_t suspects, BothRows units,
                                          BothRows bias, bool adds, bool has_epilogue,
                                          const ColumnTerms& terms) const {
    int count = place.weights - weight;
    if (has_epilogue) {
      Spot spot = unless_suspect(spot_of(p, place, weight, own_token()), suspects, weight);
      spot.rows = tokens_ - own_token();
      finish(p, spot, units, bias, terms);
      to = Destination::in_c(p, {.batch = place.batch, .token = place.token});
      weight = spot.columns[0];
      count = p.is_gated ? min(spot.count, 1) : spot.count;
      units = {1, 1};
      bias = {-0.F, -0.F};
    }
    store(to, weight, count, units, bias, adds);
  }

 private:
  BLOCKSCALE_DEVICE static int own_token() { return static_cast<int>(threadIdx.x % 4 * 2); }

  // Calls visit(token less own_token(), its sums with the two weights) for those in the tile.
  template <class Visit>
  BLOCKSCALE_DEVICE void for_each_token(const Visit& visit) const {
    const int own = tokens_ - own_token();
#pragma unroll
    for (int at = 0; at < most_tokens(kFlavour) / 4; ++at) {
      const int token = at / 2 * 8 + at % 2;
      if (token % kTokenStep == 0 && token > 0 && token >= tokens_) break;
      if (token < own) visit(token, sums_[at / 2 * 4 + at % 2], sums_[at / 2 * 4 + 2 + at % 2]);
    }
  }

  Sums& sums_;
  int tokens_;
};

}  // namespace blockscale::cuda::fused
