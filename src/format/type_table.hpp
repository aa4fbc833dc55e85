// One row a data type. The codec and the scale rules derive everything from these rows.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "blockscale/types.hpp"

#ifdef __CUDACC__
#define BLOCKSCALE_HOST_DEVICE __host__ __device__
#else
#define BLOCKSCALE_HOST_DEVICE
#endif

// Before a loop that would bloat kernels if it were unrolled, and one that indexes registers.
#ifdef __CUDA_ARCH__
#define BLOCKSCALE_ROLLED _Pragma("unroll 1")
#define BLOCKSCALE_UNROLLED _Pragma("unroll")
#else
#define BLOCKSCALE_ROLLED
#define BLOCKSCALE_UNROLLED
#endif

// Always inlined, so that a constant row folds away and callers' loops vectorise.
#define BLOCKSCALE_INLINE BLOCKSCALE_HOST_DEVICE inline __attribute__((always_inline))

namespace blockscale {

enum class Encoding : uint8_t {
  kUnsupported,     // More than FP32 can hold.
  kIeee,            // The top exponent holds Inf and NaN.
  kNanAtTop,        // No Inf; the all-ones magnitude is NaN.
  kNanAtMinusZero,  // No Inf; the code of -0 is NaN.
  kFinite,          // Neither Inf nor NaN.
  kExponent,        // 2^(code - bias); all ones is NaN.
  kSigned,          // Two's complement times 2^-bias.
  kUnsigned,
  kBoolean,
};

struct TypeInfo {
  int bits = 0;
  Encoding encoding = Encoding::kUnsupported;
  int mantissa_bits = 0;  // Significant bits after the leading one.
  int bias = 0;
  float lowest = 0;
  float max = 0;
};

BLOCKSCALE_INLINE constexpr TypeInfo type_info(DataType type) {
  using enum Encoding;
  // clang-format off
  switch (type) {
    case DataType::FLOAT:         return {32, kIeee, 23, 127, -0x1.fffffep127F, 0x1.fffffep127F};
    case DataType::BFLOAT16:      return {16, kIeee, 7, 127, -0x1.fep127F, 0x1.fep127F};
    case DataType::HALF:          return {16, kIeee, 10, 15, -65504, 65504};
    case DataType::FP8_E4M3:      return {8, kNanAtTop, 3, 7, -448, 448};
    case DataType::FP8_E5M2:      return {8, kIeee, 2, 15, -57344, 57344};
    case DataType::FP8_E4M3_FNUZ: return {8, kNanAtMinusZero, 3, 8, -240, 240};
    case DataType::FP8_E5M2_FNUZ: return {8, kNanAtMinusZero, 2, 16, -57344, 57344};
    case DataType::FP6_E2M3:      return {6, kFinite, 3, 1, -7.5F, 7.5F};
    case DataType::FP6_E3M2:      return {6, kFinite, 2, 3, -28, 28};
    case DataType::FP4_E2M1:      return {4, kFinite, 1, 1, -6, 6};
    case DataType::FP8_E8M0:      return {8, kExponent, 0, 127, 0x1p-127F, 0x1p127F};
    case DataType::MXINT8:        return {8, kSigned, 6, 6, -127.F / 64, 127.F / 64};
    case DataType::INT8:          return {8, kSigned, 6, 0, -128, 127};
    case DataType::INT4:          return {4, kSigned, 2, 0, -8, 7};
    case DataType::UINT8:         return {8, kUnsigned, 7, 0, 0, 255};
    case DataType::BOOLEAN:       return {8, kBoolean, 0, 0, 0, 1};
    case DataType::INT32:         return {.bits = 32};
    case DataType::INT64:
    case DataType::DOUBLE:        return {.bits = 64};
    default:                      return {};
  }
  // clang-format on
}

// FLOAT, HALF and BFLOAT16: the types that overflow to Inf. All others saturate.
BLOCKSCALE_INLINE constexpr bool is_wide_float(const TypeInfo& type) {
  return type.encoding == Encoding::kIeee && type.bits >= 16;
}

constexpr bool is_wide_float(DataType type) { return is_wide_float(type_info(type)); }

template <DataType kType>
using TypeTag = std::integral_constant<DataType, kType>;

// Lifts a run-time type to a compile-time one: calls `visit.template operator()<T>()` for the
// listed T that equals `type`, and returns whether there was one.
template <DataType... kTypes, class Visitor>
BLOCKSCALE_INLINE bool visit_type(DataType type, const Visitor& visit) {
  return ((type == kTypes && (visit.template operator()<kTypes>(), true)) || ...);
}

// The same over the element types of the named formats.
template <class Visitor>
BLOCKSCALE_INLINE bool visit_element_type(DataType type, const Visitor& visit) {
  using enum DataType;
  return visit_type<FP8_E4M3, FP4_E2M1, FP8_E5M2, FP6_E2M3, FP6_E3M2, MXINT8>(type, visit);
}

}  // namespace blockscale
