// An operand of a matmul, turned so that its lines run the way memory does. Kernels read it in
// square tiles, and each thread a patch of one: a chunk of each of a few lines.
#pragma once

#include "problem/problem.hpp"

namespace blockscale::cuda {

constexpr int kPatchLines = 4;

// A step is in elements, from one block of 1 << shift indices to the next.
struct SheetAxis {
  int step = 0;
  int shift = 0;

  BLOCKSCALE_INLINE int64_t offset(int index) const { return int64_t{index >> shift} * step; }
};

struct Plane {
  const uint8_t* base = nullptr;
  SheetAxis rows;
  SheetAxis k;
  SheetAxis within;  // The one of them along which it changes within a patch.
};

struct Sheet {
  Plane data;
  Plane scale;
  int rows = 0;
  int depth = 0;
  int terms = 1;
  DataType type = DataType::NOT_SET;
  DataType scale_type = DataType::NOT_SET;
  bool along_k = true;
  // The planes describe it. Else only the general functions on its views can read it.
  bool is_regular = false;
  bool is_packed = false;           // Whole chunks are aligned.
  bool has_column_factors = false;  // A patch has a scale for each column, not for each line.
  bool has_global = false;
  bool has_one_global = false;  // For a whole matrix.
  bool defers_global = false;
  float constant_global = 1;
  Plane global;

  void bind(const Operand& operand) {
    data.base = operand.data.base;
    scale.base = operand.scale.base;
    global.base = operand.global.base;
    constant_global = operand.global.constant;
  }
};

// The BF16 numbers that add up to each of its values.
int term_count(const Operand& operand, const Shape& shape);

// `shape` is the operand's own.
Sheet sheet_of(const Operand& operand, const Shape& shape);

}  // namespace blockscale::cuda
