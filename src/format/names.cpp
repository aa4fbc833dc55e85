// The names of the public enumerations.
#include <array>
#include <ostream>
#include <span>

#include "blockscale/types.hpp"
#include "format/type_table.hpp"

namespace blockscale {
namespace {

template <class Enum>
struct Named {
  Enum value;
  std::string_view name;
};

std::span<const Named<DataType>> table(DataType /*tag*/) {
  using enum DataType;
  // clang-format off
  static constexpr auto kNames = std::to_array<Named<DataType>>({
      {NOT_SET, "unset"}, {FLOAT, "float"}, {HALF, "half"}, {BFLOAT16, "bfloat16"},
      {DOUBLE, "double"}, {UINT8, "uint8"}, {INT32, "int32"}, {INT8, "int8"},
      {FP8_E4M3, "fp8_e4m3"}, {FP8_E5M2, "fp8_e5m2"}, {FP8_E8M0, "fp8_e8m0"},
      {FP4_E2M1, "fp4_e2m1"}, {INT4, "int4"}, {FP6_E2M3, "fp6_e2m3"}, {FP6_E3M2, "fp6_e3m2"},
      {INT64, "int64"}, {BOOLEAN, "boolean"}, {FP8_E4M3_FNUZ, "fp8_e4m3_fnuz"},
      {FP8_E5M2_FNUZ, "fp8_e5m2_fnuz"}, {MXINT8, "mxint8"}});
  // clang-format on
  return kNames;
}

std::span<const Named<PointwiseMode>> table(PointwiseMode /*tag*/) {
  using enum PointwiseMode;
  // clang-format off
  static constexpr auto kNames = std::to_array<Named<PointwiseMode>>({
      {NOT_SET, "unset"}, {ABS, "abs"}, {ADD, "add"}, {ADD_SQUARE, "add_square"},
      {BINARY_SELECT, "binary_select"}, {CEIL, "ceil"}, {CMP_EQ, "cmp_eq"}, {CMP_GE, "cmp_ge"},
      {CMP_GT, "cmp_gt"}, {CMP_LE, "cmp_le"}, {CMP_LT, "cmp_lt"}, {CMP_NEQ, "cmp_neq"},
      {DIV, "div"}, {ELU_BWD, "elu_bwd"}, {ELU_FWD, "elu_fwd"}, {ERF, "erf"}, {EXP, "exp"},
      {FLOOR, "floor"}, {GELU_APPROX_TANH_BWD, "gelu_approx_tanh_bwd"},
      {GELU_APPROX_TANH_FWD, "gelu_approx_tanh_fwd"}, {GELU_BWD, "gelu_bwd"},
      {GELU_FWD, "gelu_fwd"}, {GEN_INDEX, "gen_index"}, {IDENTITY, "identity"}, {LOG, "log"},
      {LOGICAL_AND, "logical_and"}, {LOGICAL_NOT, "logical_not"}, {LOGICAL_OR, "logical_or"},
      {MAX, "max_op"}, {MIN, "min_op"}, {MUL, "mul"}, {NEG, "neg"}, {RECIPROCAL, "reciprocal"},
      {RELU_BWD, "relu_bwd"}, {RELU_FWD, "relu_fwd"}, {RSQRT, "rsqrt"},
      {SIGMOID_BWD, "sigmoid_bwd"}, {SIGMOID_FWD, "sigmoid_fwd"}, {SIN, "sin"},
      {SOFTPLUS_BWD, "softplus_bwd"}, {SOFTPLUS_FWD, "softplus_fwd"}, {SQRT, "sqrt"}, {SUB, "sub"},
      {SWISH_BWD, "swish_bwd"}, {SWISH_FWD, "swish_fwd"}, {TAN, "tan"}, {TANH_BWD, "tanh_bwd"},
      {TANH_FWD, "tanh_fwd"}});
  // clang-format on
  return kNames;
}

std::span<const Named<ScaleRule>> table(ScaleRule /*tag*/) {
  using enum ScaleRule;
  static constexpr auto kNames = std::to_array<Named<ScaleRule>>(
      {{RCEIL, "rceil"}, {FLOOR, "floor"}, {EVEN, "even"}, {CEIL, "ceil"}});
  return kNames;
}

std::span<const Named<ScaleLayout>> table(ScaleLayout /*tag*/) {
  using enum ScaleLayout;
  static constexpr auto kNames =
      std::to_array<Named<ScaleLayout>>({{PLAIN, "plain"}, {SWIZZLED, "swizzled"}});
  return kNames;
}

template <class Enum>
std::string name_of(Enum value) {
  for (const auto& entry : table(value)) {
    if (entry.value == value) return std::string(entry.name);
  }
  return "unknown (" + std::to_string(static_cast<int>(value)) + ")";
}

}  // namespace

std::string to_string(DataType type) { return name_of(type); }
std::string to_string(PointwiseMode mode) { return name_of(mode); }
std::string to_string(ScaleRule rule) { return name_of(rule); }
std::string to_string(ScaleLayout layout) { return name_of(layout); }

std::ostream& operator<<(std::ostream& out, DataType type) { return out << name_of(type); }
std::ostream& operator<<(std::ostream& out, PointwiseMode mode) { return out << name_of(mode); }
std::ostream& operator<<(std::ostream& out, ScaleRule rule) { return out << name_of(rule); }
std::ostream& operator<<(std::ostream& out, ScaleLayout layout) { return out << name_of(layout); }

template <class Enum>
std::optional<Enum> from_string(std::string_view name) {
  for (const auto& entry : table(Enum{})) {
    if (entry.name == name) return entry.value;
  }
  return std::nullopt;
}

template <class Enum>
std::string known_names() {
  std::string names;
  for (const auto& entry : table(Enum{}))
    names.append(names.empty() ? "" : ", ").append(entry.name);
  return names;
}

template BLOCKSCALE_API std::optional<DataType> from_string(std::string_view);
template BLOCKSCALE_API std::optional<PointwiseMode> from_string(std::string_view);
template BLOCKSCALE_API std::optional<ScaleRule> from_string(std::string_view);
template BLOCKSCALE_API std::optional<ScaleLayout> from_string(std::string_view);
template BLOCKSCALE_API std::string known_names<DataType>();
template BLOCKSCALE_API std::string known_names<PointwiseMode>();
template BLOCKSCALE_API std::string known_names<ScaleRule>();
template BLOCKSCALE_API std::string known_names<ScaleLayout>();

int bit_width(DataType type) { return type_info(type).bits; }

}  // namespace blockscale
