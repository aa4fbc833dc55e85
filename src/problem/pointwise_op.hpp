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

// x / (1 + 2^exponent), within a few units of the last place. Loops over it vectorise.
BLOCKSCALE_INLINE float over_one_plus_power(float x, float exponent) {
#ifdef __CUDA_ARCH__
  float power = 0;
  float reciprocal = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + power));
  return x * reciprocal;
#else
  constexpr float kRounder = 0x1.8p23F;
  const float bounded = exponent < -126 ? -126 : (exponent > 128 ? 128 : exponent);
  const float whole = bounded + kRounder;
  // Taylor's series, for at most ln(2) / 2.
  const float t = (bounded - (whole - kRounder)) * 0.693147181F;
  const float tail = 1 / 24.F + t * (1 / 120.F + t * (1 / 720.F + t * (1 / 5040.F)));
  const float series = 1 + t * (1 + t * (0.5F + t * (1 / 6.F + t * tail)));
  return x / (1 + series * float_of((bits_of(whole) + 127) << 23));
#endif
}

// NaN stays NaN.
BLOCKSCALE_INLINE float clamped(float x, float lower, float upper) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(lower));
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(upper));
  return x;
#else
  const float capped = x >= upper ? upper : x;
  return x <= lower ? lower : capped;
#endif
}

struct Gelu {
  BLOCKSCALE_INLINE float operator()(float x) const { return 0.5F * x * erfcf(-0.70710678F * x); }
};

// Calls `use` with the function of one float, so that the choice stays out of its loop. False for a
// mode that is none of the activations that an epilogue can have.
template <class Use>
BLOCKSCALE_INLINE bool with_activation(PointwiseMode mode, float beta, const Use& use) {
  using enum PointwiseMode;
  // sigmoid(t) is 1 / (1 + 2^(t * kSigmoid)).
  constexpr float kSigmoid = -1.44269504F;
  if (mode == IDENTITY) return false;
  if (mode == SWISH_FWD) {
    use([rate = beta * kSigmoid](float x) { return over_one_plus_power(x, rate * x); });
  } else if (mode == GELU_APPROX_TANH_FWD) {
    // (1 + tanh u) / 2 is sigmoid(2u), which does not cancel for negative u.
    use([](float x) {
      return over_one_plus_power(x,
                                 x * (1.59576912F * kSigmoid + 0.0713548163F * kSigmoid * x * x));
    });
  } else if (mode == GELU_FWD) {
    use(Gelu());
  } else {
    return false;
  }
  return true;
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

// The same for every mode, with a function of three floats. NaN passes through all arithmetic.
template <class Use>
BLOCKSCALE_INLINE bool with_function(const PointwiseOp& op, const Use& use) {
  using enum PointwiseMode;
  const FunctionUser<Use> user{use};
  const float c = op.coefficient;
  // clang-format off
  switch (op.mode) {
    case ADD:         return user.binary([](float x, float y) { return x + y; });
    case MUL:         return user.binary([](float x, float y) { return x * y; });
    case MAX:         return user.binary([](float x, float y) { return x > y || x != x ? x : y; });
    case MIN:         return user.binary([](float x, float y) { return x < y || x != x ? x : y; });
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
    case RELU_FWD:
      return user.unary([op](float x) {
        const float below =
            op.slope == 0 ? op.lower_clip : op.lower_clip + op.slope * (x - op.lower_clip);
        const float capped = x >= op.upper_clip ? op.upper_clip : x;
        return x <= op.lower_clip ? below : capped;
      });
    case SOFTPLUS_FWD:
      return user.unary(
          [c](float x) { return (c * x > 0 ? x : 0) + log1pf(expf(-fabsf(c * x))) / c; });
    case BINARY_SELECT:
      use([](float x, float y, float condition) { return condition != 0 ? x : y; });
      return true;
    default:
      return with_activation(op.mode, c, [&](const auto& function) { user.unary(function); });
  }
}

}  // namespace blockscale
