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

// x * sigmoid(t). A GPU's own exponential and reciprocal are within a few units of the last place.
BLOCKSCALE_INLINE float times_sigmoid(float x, float t) {
#ifdef __CUDA_ARCH__
  float power = 0;
  float reciprocal = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(t * -1.44269504F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + power));
  return x * reciprocal;
#else
  return x / (1 + expf(-t));
#endif
}

// Lifts functions of one or two floats to the three that `use` wants.
template <class Use>
struct FunctionUser {
  const Use& use;

  template <class Function>
  BLOCKSCALE_INLINE bool unary(Function f) const {
    use([f](float x, float, float) -> float { return f(x); });
    return true;
  }
  template <class Function>
  BLOCKSCALE_INLINE bool binary(Function f) const {
    use([f](float x, float y, float) -> float { return f(x, y); });
    return true;
  }
};

BLOCKSCALE_INLINE bool is_binary_epilogue_mode(PointwiseMode mode) {
  using enum PointwiseMode;
  return mode == ADD || mode == MUL || mode == MAX || mode == MIN;
}

// Calls `use` with the mode's function of three floats, so that the choice stays out of its loop.
// NaN passes through every arithmetic mode. False for a mode that matmul kernels do not carry.
template <class Use>
BLOCKSCALE_INLINE bool with_epilogue_function(const PointwiseOp& op, const Use& use) {
  using enum PointwiseMode;
  const FunctionUser<Use> user{use};
  const float c = op.coefficient;
  // clang-format off
  switch (op.mode) {
    case ADD:       return user.binary([](float x, float y) { return x + y; });
    case MUL:       return user.binary([](float x, float y) { return x * y; });
    case MAX:       return user.binary([](float x, float y) { return x > y || x != x ? x : y; });
    case MIN:       return user.binary([](float x, float y) { return x < y || x != x ? x : y; });
    case SWISH_FWD: return user.unary([c](float x) { return times_sigmoid(x, c * x); });
    case GELU_FWD:  return user.unary([](float x) { return 0.5F * x * erfcf(-0.70710678F * x); });
    // clang-format on
    case GELU_APPROX_TANH_FWD:
      // (1 + tanh u) / 2 is sigmoid(2u), which does not cancel for negative u.
      return user.unary(
          [](float x) { return times_sigmoid(x, x * (1.59576912F + 0.0713548163F * x * x)); });
    case RELU_FWD:
      return user.unary([op](float x) {
        const float below =
            op.slope == 0 ? op.lower_clip : op.lower_clip + op.slope * (x - op.lower_clip);
        const float capped = x >= op.upper_clip ? op.upper_clip : x;
        return x <= op.lower_clip ? below : capped;
      });
    default:
      return false;
  }
}

// The same for every mode.
template <class Use>
BLOCKSCALE_INLINE bool with_function(const PointwiseOp& op, const Use& use) {
  using enum PointwiseMode;
  const FunctionUser<Use> user{use};
  const float c = op.coefficient;
  // clang-format off
  switch (op.mode) {
    case SUB:         return user.binary([](float x, float y) { return x - y; });
    case DIV:         return user.binary([](float x, float y) { return x / y; });
    case ADD_SQUARE:  return user.binary([](float x, float y) { return x + y * y; });
    case CMP_EQ:      return user.binary([](float x, float y) { return x == y; });
    case CMP_NEQ:     return user.binary([](float x, float y) { return x != y; });
    case CMP_GE:      return user.binary([](float x, float y) { return x >= y; });
    case CMP_GT:      return user.binary([](float x, float y) { return x > y; });
    case CMP_LE:      return user.binary([](float x, float y) { return x <= y; });
    case CMP_LT:      return user.binary([](float x, float y) { return x < y; });
    case LOGICAL_AND: return user.binary([](float x, float y) { return x != 0 && y != 0; });
    case LOGICAL_OR:  return user.binary([](float x, float y) { return x != 0 || y != 0; });
    case LOGICAL_NOT: return user.unary([](float x) { return x == 0; });
    case IDENTITY:    return user.unary([](float x) { return x; });
    case ABS:         return user.unary([](float x) { return fabsf(x); });
    case NEG:         return user.unary([](float x) { return -x; });
    case CEIL:        return user.unary([](float x) { return ceilf(x); });
    case FLOOR:       return user.unary([](float x) { return floorf(x); });
    case RECIPROCAL:  return user.unary([](float x) { return 1 / x; });
    case SQRT:        return user.unary([](float x) { return sqrtf(x); });
    case RSQRT:       return user.unary([](float x) { return 1 / sqrtf(x); });
    case EXP:         return user.unary([](float x) { return expf(x); });
    case LOG:         return user.unary([](float x) { return logf(x); });
    case ERF:         return user.unary([](float x) { return erff(x); });
    case SIN:         return user.unary([](float x) { return sinf(x); });
    case TAN:         return user.unary([](float x) { return tanf(x); });
    case TANH_FWD:    return user.unary([](float x) { return tanhf(x); });
    case SIGMOID_FWD: return user.unary([](float x) { return 1 / (1 + expf(-x)); });
    case ELU_FWD:     return user.unary([c](float x) { return x > 0 ? x : c * expm1f(x); });
    // clang-format on
    case SOFTPLUS_FWD:
      return user.unary(
          [c](float x) { return (c * x > 0 ? x : 0) + log1pf(expf(-fabsf(c * x))) / c; });
    case BINARY_SELECT:
      use([](float x, float y, float condition) { return condition != 0 ? x : y; });
      return true;
    default:
      return with_epilogue_function(op, use);
  }
}

}  // namespace blockscale
