// What becomes of a matmul's FP32 sums before they are rounded: a short chain of pointwise stages.
// A gate pairs two sums into one result. Until it joins them, they are a result's two sides.
#pragma once

#include <array>

#include "problem/pointwise_op.hpp"
#include "problem/view.hpp"

namespace blockscale {

// A stage's second input, if it is not one of the operands.
constexpr int8_t kConstantInput = -1;
constexpr int8_t kSecondSideInput = -2;

constexpr uint8_t kBothSides = 3;

struct EpilogueStage {
  PointwiseOp op;
  float constant = 0;
  int8_t input = kConstantInput;
  uint8_t sides = kBothSides;   // A bit for each that it changes.
  bool is_before_gate = false;  // Its operand has a column for each sum, not for each result.

  bool operator==(const EpilogueStage&) const = default;
};

struct Epilogue {
  static constexpr int kMostStages = 10;
  static constexpr int kMostOperands = 3;

  int count = 0;
  // With a gate, result j pairs column j * gate_step with the one gate_distance after it. The pairs
  // are neighbours (2 and 1), or the same place in each half (1 and N / 2).
  int gate_step = 0;
  int64_t gate_distance = 0;
  std::array<EpilogueStage, kMostStages> stages;
  std::array<View, kMostOperands> operands;  // FP32, FP16 or BF16.

  BLOCKSCALE_INLINE bool is_present() const { return count > 0; }
  BLOCKSCALE_INLINE bool is_gated() const { return gate_step > 0; }
  BLOCKSCALE_INLINE bool pairs_halves() const { return gate_step == 1; }
  BLOCKSCALE_INLINE int64_t results(int64_t sums) const { return is_gated() ? sums / 2 : sums; }
  BLOCKSCALE_INLINE int64_t sum_column(int64_t result, int side) const {
    return is_gated() ? result * gate_step + side * gate_distance : result;
  }
  // A row with a column for each sum, as one with a column for each result.
  BLOCKSCALE_INLINE Line side_of(Line row, int side) const {
    row.origin = row.offset(sum_column(0, side));
    row.axis.stride *= gate_step;
    return row;
  }
  bool operator==(const Epilogue&) const = default;
};

// Two sums of one row: any two, or with a gate the sides of a result.
using SumPair = std::array<float, 2>;

// The first stage's input is `pairs`, and the last leaves the results there; with a gate, on the
// first side. load(stage, into) fills pairs with the values of a stage's operand.
template <size_t kCount, class Load>
BLOCKSCALE_INLINE void apply_epilogue(const Epilogue& epilogue, std::array<SumPair, kCount>& pairs,
                                      const Load& load) {
  BLOCKSCALE_ROLLED
  for (int index = 0; index < epilogue.count; ++index) {
    const EpilogueStage& stage = epilogue.stages[index];
    std::array<SumPair, kCount> inputs{};
    if (stage.input >= 0) {
      load(stage, inputs);
    } else if (is_binary_epilogue_mode(stage.op.mode)) {
      BLOCKSCALE_UNROLLED
      for (size_t at = 0; at < kCount; ++at)
        inputs[at] = {stage.input == kConstantInput ? stage.constant : pairs[at][1],
                      stage.constant};
    }
    with_epilogue_function(stage.op, [&](const auto& function) {
      BLOCKSCALE_UNROLLED
      for (int side = 0; side < 2; ++side) {
        if ((stage.sides >> side & 1) == 0) continue;
        BLOCKSCALE_UNROLLED
        for (size_t at = 0; at < kCount; ++at)
          pairs[at][side] = function(pairs[at][side], inputs[at][side], 0.F);
      }
    });
  }
}

}  // namespace blockscale
