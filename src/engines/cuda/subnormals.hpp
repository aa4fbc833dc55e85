// How far below their type's normal range the tensor cores' operands may lie.
//
// An instruction lines its 16 products and the sum up by their exponents, and keeps 25 bits below
// the largest. A subnormal factor counts with the least normal exponent. So one that lies s binades
// lower costs each other term 2^(s - 25) of its own product, of the K * 2^-23 that the rules allow.
#pragma once

#include <algorithm>
#include <bit>

#include "problem/problem.hpp"

namespace blockscale::cuda {

constexpr int kInstructionDepth = 16;

// In binades, when all 16 other terms can lose bits. The rest of the allowance is for normal sums.
constexpr int subnormal_room(int64_t k) {
  return 63 - std::countl_zero(static_cast<uint64_t>(std::max<int64_t>(k, 64) * 5 / 32));
}

// Whether an instruction's values share a scale, and span at most `binades`.
inline bool has_narrow_blocks(const Operand& operand, const Shape& shape, int binades) {
  const auto is_shared = [k = shape.rank - 1](const View& view) {
    return view.stride[k] == 0 || view.block[k] % kInstructionDepth == 0;
  };
  const TypeInfo element = type_info(operand.data.type);
  const int scale_bits = type_info(operand.scale.type).mantissa_bits;
  return element.bits <= 8 && is_shared(operand.scale) &&
         operand.global.stride[shape.rank - 1] == 0 &&
         exponent_of(element.max) - exponent_of(decode(element, 1)) +
                 (scale_bits > 0 ? scale_bits + 1 : 0) <=
             binades;
}

// By how many binades a plain operand's least numbers lie too low, beside `other`. `keeps_order`:
// each instruction takes neighbours along K.
inline int subnormal_excess(const MatmulProblem& problem, DataType type, const Operand& other,
                            bool keeps_order) {
  const int lowest = type_info(type).mantissa_bits;
  // Beside narrow blocks all products are exact, and only the sum loses bits.
  const bool is_narrow = keeps_order && has_narrow_blocks(other, problem.shape, 25 - lowest);
  return std::max(lowest - subnormal_room(problem.k) - (is_narrow ? 4 : 0), 0);
}

}  // namespace blockscale::cuda
