// What becomes of a matmul's FP32 sums before they are rounded. Its form is fixed, so that kernels
// need not interpret it: scale, bias, clamp, activation, shift, gate, and one last operand. A gate
// multiplies two sums, its sides, into one result.
#pragma once

#include <array>
#include <numeric>

#include "problem/pointwise_op.hpp"
#include "problem/view.hpp"

namespace blockscale {

struct EpilogueSide {
  float lower = -float_of(kInfinityBits);
  float upper = float_of(kInfinityBits);
  PointwiseMode activation = PointwiseMode::IDENTITY;
  float beta = 1;
  float shift = 0;
  bool clamps = false;

  // Calls use(a function of one float) for each step that it has, in order.
  template <class Use>
  BLOCKSCALE_INLINE void for_each_step(const Use& use) const {
    if (clamps) use([low = lower, high = upper](float x) { return clamped(x, low, high); });
    with_activation(activation, beta, use);
    if (shift != 0) use([more = shift](float x) { return x + more; });
  }
  bool operator==(const EpilogueSide&) const = default;
};

// Its views are FP32, FP16 or BF16. Those that are absent read as a constant that changes nothing.
struct Epilogue {
  bool is_present = false;
  bool last_multiplies = false;  // Or else it is added.
  // With a gate, result j pairs column j * gate_step with the one gate_distance after it. The pairs
  // are neighbours (2 and 1), or the same place in each half (1 and N / 2).
  int gate_step = 0;
  int64_t gate_distance = 0;
  std::array<EpilogueSide, 2> sides;  // Alike without a gate.
  // These two have a column for each sum, and the last one for each result.
  View scale;
  View bias{.constant = -0.F};
  View last{.constant = -0.F};

  BLOCKSCALE_INLINE bool is_gated() const { return gate_step > 0; }
  BLOCKSCALE_INLINE bool pairs_halves() const { return gate_step == 1; }
  BLOCKSCALE_INLINE int64_t results(int64_t sums) const { return is_gated() ? sums / 2 : sums; }
  BLOCKSCALE_INLINE int64_t sum_column(int64_t result, int side) const {
    return is_gated() ? result * gate_step + side * gate_distance : result;
  }
  // A row with a column for each sum, as one with a column for each result.
  BLOCKSCALE_INLINE Line side_of(Line row, int side) const {
    if (!is_gated()) return row;
    row.origin = row.offset(sum_column(0, side));
    row.axis.stride *= gate_step;
    return row;
  }
  BLOCKSCALE_INLINE float with_last(float result, float operand) const {
    return last_multiplies ? result * operand : result + operand;
  }
  bool operator==(const Epilogue&) const = default;
};

// Two sums of one row: any two, or with a gate the sides of a result.
using SumPair = std::array<float, 2>;

// All between the bias and the last operand. A gate leaves its results on the first side.
template <size_t kCount>
BLOCKSCALE_INLINE void activate(const Epilogue& epilogue, std::array<SumPair, kCount>& pairs) {
  BLOCKSCALE_UNROLLED
  for (int side = 0; side < 2; ++side) {
    epilogue.sides[side].for_each_step([&]<class Step>(const Step& step) {
      // A long step is compiled for a few values only, and the others move up to their places.
      constexpr size_t kFew = std::is_same_v<Step, Gelu> ? std::gcd(kCount, 4) : kCount;
      BLOCKSCALE_ROLLED
      for (size_t done = 0; done < kCount; done += kFew) {
        const std::array<SumPair, kCount> old = pairs;
        BLOCKSCALE_UNROLLED
        for (size_t at = 0; at < kCount; ++at) {
          const float value = old[(at + kFew) % kCount][side];
          pairs[at][side] = at + kFew < kCount ? value : step(value);
        }
      }
    });
  }
  if (!epilogue.is_gated()) return;
  BLOCKSCALE_UNROLLED
  for (size_t at = 0; at < kCount; ++at) pairs[at][0] *= pairs[at][1];
}

}  // namespace blockscale
