// Enumerations and their names. Numbers are those of hipDNN's frontend; names, those of its JSON.
#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>

#include "blockscale/export.hpp"

namespace blockscale {

enum class DataType {
  NOT_SET = 0,
  FLOAT = 1,
  HALF = 2,
  BFLOAT16 = 3,
  DOUBLE = 4,
  UINT8 = 5,
  INT32 = 6,
  INT8 = 7,
  FP8_E4M3 = 8,
  FP8_E5M2 = 9,
  FP8_E8M0 = 10,
  FP4_E2M1 = 11,
  INT4 = 12,
  FP6_E2M3 = 13,
  FP6_E3M2 = 14,
  INT64 = 15,
  BOOLEAN = 16,
  FP8_E4M3_FNUZ = 17,
  FP8_E5M2_FNUZ = 18,
  MXINT8 = 100,  // Ours: two's complement times 2^-6. Numbered clear of hipDNN's growing list.
};

enum class PointwiseMode {
  NOT_SET,
  ABS,
  ADD,
  ADD_SQUARE,
  BINARY_SELECT,
  CEIL,
  CMP_EQ,
  CMP_GE,
  CMP_GT,
  CMP_LE,
  CMP_LT,
  CMP_NEQ,
  DIV,
  ELU_BWD,
  ELU_FWD,
  ERF,
  EXP,
  FLOOR,
  GELU_APPROX_TANH_BWD,
  GELU_APPROX_TANH_FWD,
  GELU_BWD,
  GELU_FWD,
  GEN_INDEX,
  IDENTITY,
  LOG,
  LOGICAL_AND,
  LOGICAL_NOT,
  LOGICAL_OR,
  MAX,
  MIN,
  MUL,
  NEG,
  RECIPROCAL,
  RELU_BWD,
  RELU_FWD,
  RSQRT,
  SIGMOID_BWD,
  SIGMOID_FWD,
  SIN,
  SOFTPLUS_BWD,
  SOFTPLUS_FWD,
  SQRT,
  SUB,
  SWISH_BWD,
  SWISH_FWD,
  TAN,
  TANH_BWD,
  TANH_FWD,
};

// How a block's largest magnitude becomes its E8M0 scale.
enum class ScaleRule {
  RCEIL,  // The smallest power of two that clips nothing.
  FLOOR,  // OCP Microscaling 1.0.
  EVEN,   // FLOOR, after rounding the magnitude to the element's precision.
  CEIL,   // FLOOR, after rounding the magnitude up to a power of two.
};

// How a block-scale node's scales lie in memory.
enum class ScaleLayout {
  PLAIN,
  // The 128x4 tiles of cuBLAS, cuDNN and torchao. The last two dims are rounded up: the blocked one
  // to 4, and the other to 128. Quantize writes zeros there.
  SWIZZLED,
};

enum class HeuristicMode { FALLBACK };
enum class BuildPlanPolicy { HEURISTICS_CHOICE, ALL };

using DataType_t = DataType;
using PointwiseMode_t = PointwiseMode;
using HeurMode_t = HeuristicMode;
using BuildPlanPolicy_t = BuildPlanPolicy;

BLOCKSCALE_API std::string to_string(DataType type);
BLOCKSCALE_API std::string to_string(PointwiseMode mode);
BLOCKSCALE_API std::string to_string(ScaleRule rule);
BLOCKSCALE_API std::string to_string(ScaleLayout layout);

// The inverse of to_string, for DataType, PointwiseMode, ScaleRule and ScaleLayout.
template <class Enum>
BLOCKSCALE_API std::optional<Enum> from_string(std::string_view name);

// Every name that from_string knows, separated by commas.
template <class Enum>
BLOCKSCALE_API std::string known_names();

BLOCKSCALE_API std::ostream& operator<<(std::ostream& out, DataType type);
BLOCKSCALE_API std::ostream& operator<<(std::ostream& out, PointwiseMode mode);
BLOCKSCALE_API std::ostream& operator<<(std::ostream& out, ScaleRule rule);
BLOCKSCALE_API std::ostream& operator<<(std::ostream& out, ScaleLayout layout);

// Bits of storage an element; 0 for NOT_SET.
BLOCKSCALE_API int bit_width(DataType type);

}  // namespace blockscale
