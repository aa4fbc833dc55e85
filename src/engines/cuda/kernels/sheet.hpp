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
  int64_t batch_step = 0;
};

struct Sheet {
  Plane data;
  Plane scale;
  int rows = 0;
  int depth = 0;
  int terms = 1;  // The 16-bit numbers that add up to each value.
  DataType type = DataType::NOT_SET;
  DataType scale_type = DataType::NOT_SET;
  float least_value = 0x1p-126F;  // Other than zero, that the terms hold.
  int lift = 0;                   // Plain FP16 is raised by this many binades. See subnormals.hpp.
  // With a factor of a size between these, the terms hold every element.
  float least_factor = 0x1p-80F;
  float most_factor = 0x1p80F;
  bool along_k = true;
  // The planes describe it. Else only the general functions on its views can read it.
  bool is_regular = false;
  bool has_batch_steps = false;     // Else the views give each batch's origin.
  bool is_packed = false;           // Whole chunks are aligned.
  bool has_column_factors = false;  // A patch has a scale for each column, not for each line.
  bool defers_global = false;
  // A row's values are multiplied by an early factor, and its sums by a late one.
  bool has_row_factors = false;
  bool has_one_global = false;  // For all batches and rows.
  bool defers_scales = false;   // Values have only the early part of split_global() of them.
  bool is_half = false;         // Its one term is FP16. Else terms are BF16.
  bool needs_check = false;     // Plain BF16 whose subnormals the tensor cores must not see.
  float constant_global = 1;
  Plane global;

  // Each row is moved into FP16's range by a power of two.
  BLOCKSCALE_INLINE bool is_shifted() const { return is_half && type != DataType::HALF; }
  // Its row factors differ, so a kernel works them out first.
  BLOCKSCALE_INLINE bool has_factor_table() const {
    return is_shifted() || (defers_global && !(is_regular && has_one_global));
  }
  DataType term_type() const { return is_half ? DataType::HALF : DataType::BFLOAT16; }

  void bind(const Operand& operand) {
    data.base = operand.data.base;
    scale.base = operand.scale.base;
    global.base = operand.global.base;
    constant_global = operand.global.constant;
  }
};

using Sheets = std::array<Sheet, 2>;

// Of a and b. A kernel that can apply a scale to the sums of each step along K gives the rows of
// its tiles.
Sheets sheets_of(const MatmulProblem& problem, int tile_rows = 0);

// Both as FP16, if one is that and the other has few enough bits. Else as they are.
Sheets as_half_if_possible(const MatmulProblem& problem, Sheets sheets);

// Which of them the tensor cores can read where they lie, if lines must start and end on multiples
// of `alignment` elements.
std::array<bool, 2> operands_in_place(const MatmulProblem& problem, const Sheets& sheets,
                                      int alignment);

// The terms to multiply, smallest product first. Those of order 3 and up lie below FP32's last
// place, and are left out.
std::vector<std::array<int, 2>> term_pairs(const Sheets& sheets);

// Tensor cores truncate as they add, so a long sum of like signs drifts by more than an FP16 or
// FP32 result may. Those are summed in slices of K, which are added with rounding to nearest.
int64_t longest_slice(const MatmulProblem& problem);

}  // namespace blockscale::cuda
