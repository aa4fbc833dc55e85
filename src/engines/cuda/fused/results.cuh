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

  // The tokens' global scales, for a tile whose first is `skipped` into the source.
  template <DataType kWide>
  BLOCKSCALE_DEVICE void apply_late_globals(const Product& p, const Source& source,
                                            int skipped = 0) const {
    if (kWide == DataType::HALF || p.tokens.late_globals == nullptr) return;
    const float* factors = p.tokens.late_globals + source.token_row + skipped;
    for_each_token([&](int token, float& x, float& y) {
      x *= factors[own_token() + token];
      y *= factors[own_token() + token];
    });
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

  // Through the epilogue, a few tokens at a time. The thread's weights are `weight` and the next.
  BLOCKSCALE_DEVICE void finish(const Product& p, const Place& place, int weight, uint32_t suspects,
                                const BothRows& units, const BothRows& bias) const {
    constexpr int kTokens = kFlavour == Flavour::kPaired ? 32 : 16;  // As registers allow.
    Spot spot = unless_suspect(spot_of(p, place, weight, own_token()), suspects, weight);
    spot.rows = tokens_ - own_token();
#pragma unroll 1
    for (int first = 0; first < tokens_;
         first += kTokens, spot.row += kTokens, spot.rows -= kTokens) {
      std::array<SumPair, kTokens / 4> pairs;
      with_index<most_tokens(kFlavour) / kTokens>(first / kTokens, [&]<int kIndex>() {
#pragma unroll
        for (int at = 0; at < kTokens / 2; ++at) {
          const int row = at / 2 % 2;
          pairs[at / 4 * 2 + at % 2][row] =
              fmaf(sums_[kIndex * kTokens / 2 + at], units[row], bias[row]);
        }
      });
      finish_pairs(p, spot, pairs, AccumulatorRows());
    }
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
