// An operand of a matmul, turned so that its lines run the way memory does. Kernels read it in
// square tiles, and each thread a patch of one: a chunk of each of a few lines.
#pragma once

#include <vector>

#include "problem/widening.hpp"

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
  int terms = 1;  // The BF16 numbers that add up to each value.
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
  bool defers_scales = false;  // Values have only the early part of split_scale().
  float constant_global = 1;
  Plane global;

  void bind(const Operand& operand) {
    data.base = operand.data.base;
    scale.base = operand.scale.base;
    global.base = operand.global.base;
    constant_global = operand.global.constant;
  }
};

// `shape` is the operand's own. A kernel that can apply a scale to the sums of each step along K
// gives the rows of its tiles.
Sheet sheet_of(const Operand& operand, const Shape& shape, int tile_rows = 0);

// The terms to multiply, smallest product first. Those of order 3 and up lie below FP32's last
// place, and are left out.
std::vector<std::array<int, 2>> term_pairs(int of_a, int of_b);

// A power of two, and a factor of at least 1 and less than 2. The second is finite and never zero.
BLOCKSCALE_INLINE SplitGlobal split_scale(float scale) {
  const bool is_usual = scale != 0 && magnitude_bits(scale) < kInfinityBits;
  return is_usual ? split_global(scale) : SplitGlobal{scale, 1};
}

}  // namespace blockscale::cuda
