// How problems address memory. A problem has one index space, its Shape; each tensor is a View
// that maps an index to the element at sum(index[axis] / block[axis] * stride[axis]). That one rule
// covers layouts, broadcasting (stride 0), block scales and grouped batches (block > 1).
#pragma once

#include <array>
#include <cstdint>

#include "base/sizes.hpp"
#include "format/codec.hpp"
#include "format/packing.hpp"

namespace blockscale {

using PerAxis = std::array<int64_t, kMaxRank>;

// A batch of matrices: rank is at least 2 in a finished problem.
struct Shape {
  int rank = 0;
  PerAxis dims{};

  BLOCKSCALE_INLINE int64_t rows() const { return dims[rank - 2]; }
  BLOCKSCALE_INLINE int64_t columns() const { return dims[rank - 1]; }
  BLOCKSCALE_INLINE int64_t batches() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank - 2; ++axis) count *= dims[axis];
    return count;
  }
  BLOCKSCALE_INLINE int64_t volume() const { return batches() * rows() * columns(); }
  bool operator==(const Shape&) const = default;
};

struct View {
  // Null until bind(), and for a view with no buffer, which reads as `constant` everywhere.
  uint8_t* base = nullptr;
  int slot = -1;                      // Which of the plan's buffers.
  DataType type = DataType::NOT_SET;  // NOT_SET for an optional tensor that is absent.
  float constant = 1;
  int alignment = 1;   // Of the buffer's address, in bytes.
  int64_t offset = 0;  // From there to the first element, in bytes.
  PerAxis stride{};
  PerAxis block{1, 1, 1, 1, 1, 1, 1, 1};

  BLOCKSCALE_INLINE bool is_present() const { return type != DataType::NOT_SET; }
  bool operator==(const View&) const = default;
};

// A tensor whose real values are data * scale * global.
struct Operand {
  View data;
  View scale;
  View global;

  bool operator==(const Operand&) const = default;
};

inline bool is_constant_along(const Operand& operand, int axis) {
  return operand.data.stride[axis] == 0 && operand.scale.stride[axis] == 0 &&
         operand.global.stride[axis] == 0;
}

// The quotient of non-negative numbers. 64-bit division is slow, on GPUs above all.
BLOCKSCALE_INLINE int64_t quotient(int64_t value, int64_t divisor) {
  if (divisor == 1) return value;
  if (((value | divisor) >> 32) == 0) {
    return static_cast<uint32_t>(value) / static_cast<uint32_t>(divisor);
  }
  return value / divisor;
}

struct Axis {
  int64_t stride = 0;
  int64_t block = 1;

  BLOCKSCALE_INLINE int64_t offset(int64_t index) const { return quotient(index, block) * stride; }
};

// A bound view with every index fixed but one.
struct Line {
  uint8_t* base;
  DataType type;
  float constant;
  int64_t origin;
  Axis axis;

  BLOCKSCALE_INLINE int64_t offset(int64_t index) const { return origin + axis.offset(index); }

  BLOCKSCALE_INLINE float load(int64_t index) const {
    if (base == nullptr) return constant;
    const TypeInfo info = type_info(type);
    return decode(info, load_code(base, offset(index), info.bits));
  }
};

// A bound view with its batch indices fixed.
struct Matrix {
  uint8_t* base;
  DataType type;
  float constant;
  int64_t origin;
  Axis down;
  Axis across;

  BLOCKSCALE_INLINE Line row(int64_t index) const {
    return {base, type, constant, origin + down.offset(index), across};
  }
  BLOCKSCALE_INLINE Matrix transposed() const {
    return {base, type, constant, origin, across, down};
  }
};

BLOCKSCALE_INLINE int64_t batch_origin(const View& view, const Shape& shape, int64_t batch) {
  int64_t origin = 0;
  BLOCKSCALE_ROLLED
  for (int at = shape.rank - 3; at >= 0; --at) {
    const int64_t outer = quotient(batch, shape.dims[at]);
    origin += Axis{view.stride[at], view.block[at]}.offset(batch - outer * shape.dims[at]);
    batch = outer;
  }
  return origin;
}

BLOCKSCALE_INLINE Matrix matrix_at(const View& view, const Shape& shape, int64_t batch) {
  const auto axis = [&](int at) { return Axis{view.stride[at], view.block[at]}; };
  return {view.base,
          view.type,
          view.constant,
          batch_origin(view, shape, batch),
          axis(shape.rank - 2),
          axis(shape.rank - 1)};
}

struct OperandMatrix {
  Matrix data;
  Matrix scale;
  Matrix global;

  BLOCKSCALE_INLINE OperandMatrix transposed() const {
    return {data.transposed(), scale.transposed(), global.transposed()};
  }
  // FP64 holds every product of the three factors that FP32 could not.
  BLOCKSCALE_INLINE double real_value(int64_t row, int64_t column) const {
    return static_cast<double>(data.row(row).load(column)) * scale.row(row).load(column) *
           global.row(row).load(column);
  }
};

BLOCKSCALE_INLINE OperandMatrix matrix_at(const Operand& operand, const Shape& shape,
                                          int64_t batch) {
  return {matrix_at(operand.data, shape, batch), matrix_at(operand.scale, shape, batch),
          matrix_at(operand.global, shape, batch)};
}

}  // namespace blockscale
