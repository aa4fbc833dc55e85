// The arithmetic of every pointwise mode, once, for host and device.
#pragma once

#include <cmath>

#include "format/codec.hpp"

namespace blockscale {

struct PointwiseOp {
  PointwiseMode mode = PointwiseMode::IDENTITY;
  float lower_clip = 0;
  float upper_clip = float_of(kInfinityBits);
  float slope = 0;
  float coefficient = 1;  // Swish's and softplus's beta, ELU's alpha.

  bool operator==(const PointwiseOp&) const = default;
};

// Calls `use` with the mode's function of three floats, so that the choice stays out of its loop.
// NaN passes through every arithmetic mode.
template <class Use>
BLOCKSCALE_INLINE void with_function(const PointwiseOp& op, const Use& use) {
  using enum PointwiseMode;
  const auto unary = [&](auto f) { use([f](float x, float, float) -> float { return f(x); }); };
  const auto binary = [&](auto f) {
    use([f](float x, float y, float) -> float { return f(x, y); });
  };
  const float c = op.coefficient;
  // clang-format off
  switch (op.mode) {
    case ADD:         return binary([](float x, float y) { return x + y; });
    case SUB:         return binary([](float x, float y) { return x - y; });
    case MUL:         return binary([](float x, float y) { return x * y; });
    case DIV:         return binary([](float x, float y) { return x / y; });
    case ADD_SQUARE:  return binary([](float x, float y) { return x + y * y; });
    case MAX:         return binary([](float x, float y) { return x > y || x != x ? x : y; });
    case MIN:         return binary([](float x, float y) { return x < y || x != x ? x : y; });
    case CMP_EQ:      return binary([](float x, float y) { return x == y; });
    case CMP_NEQ:     return binary([](float x, float y) { return x != y; });
    case CMP_GE:      return binary([](float x, float y) { return x >= y; });
    case CMP_GT:      return binary([](float x, float y) { return x > y; });
    case CMP_LE:      return binary([](float x, float y) { return x <= y; });
    case CMP_LT:      return binary([](float x, float y) { return x < y; });
    case LOGICAL_AND: return binary([](float x, float y) { return x != 0 && y != 0; });
    case LOGICAL_OR:  return binary([](float x, float y) { return x != 0 || y != 0; });
    case LOGICAL_NOT: return unary([](float x) { return x == 0; });
    case ABS:         return unary([](float x) { return fabsf(x); });
    case NEG:         return unary([](float x) { return -x; });
    case CEIL:        return unary([](float x) { return ceilf(x); });
    case FLOOR:       return unary([](float x) { return floorf(x); });
    case RECIPROCAL:  return unary([](float x) { return 1 / x; });
    case SQRT:        return unary([](float x) { return sqrtf(x); });
    case RSQRT:       return unary([](float x) { return 1 / sqrtf(x); });
    case EXP:         return unary([](float x) { return expf(x); });
    case LOG:         return unary([](float x) { return logf(x); });
    case ERF:         return unary([](float x) { return erff(x); });
    case SIN:         return unary([](float x) { return sinf(x); });
    case TAN:         return unary([](float x) { return tanf(x); });
    case TANH_FWD:    return unary([](float x) { return tanhf(x); });
    case SIGMOID_FWD: return unary([](float x) { return 1 / (1 + expf(-x)); });
    case SWISH_FWD:   return unary([c](float x) { return x / (1 + expf(-c * x)); });
    case ELU_FWD:     return unary([c](float x) { return x > 0 ? x : c * expm1f(x); });
    case GELU_FWD:    return unary([](float x) { return 0.5F * x * erfcf(-0.70710678F * x); });
    // clang-format on
    case GELU_APPROX_TANH_FWD:
      // (1 + tanh u) / 2 is sigmoid(2u), which does not cancel for negative u.
      return unary(
          [](float x) { return x / (1 + expf(-1.59576912F * (x + 0.044715F * x * x * x))); });
    case SOFTPLUS_FWD:
      return unary([c](float x) { return (c * x > 0 ? x : 0) + log1pf(expf(-fabsf(c * x))) / c; });
    case RELU_FWD:
      return unary([op](float x) {
        const float below =
            op.slope == 0 ? op.lower_clip : op.lower_clip + op.slope * (x - op.lower_clip);
        const float capped = x >= op.upper_clip ? op.upper_clip : x;
        return x <= op.lower_clip ? below : capped;
      });
    case BINARY_SELECT:
      return use([](float x, float y, float condition) { return condition != 0 ? x : y; });
    default:
      return unary([](float x) { return x; });
  }
}

}  // namespace blockscale
