// The inner loops of the cpu engine, compiled once for each instruction set. Everything that calls
// them (tiling, threads) is written once and knows nothing of vectors.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "problem/problem.hpp"

namespace blockscale::cpu {

// The longest run that a kernel keeps on its stack.
constexpr int kSpanLength = 512;

// Consecutive columns of one row.
struct Span {
  int64_t batch;
  int64_t row;
  int64_t first;
  int64_t count;
};

// Matmul operands are packed into 32-bit words: one FP32, or the BF16 of two neighbours along K.
using Word = uint32_t;

struct Microkernel {
  int values_per_word = 0;  // 0 where the instruction set has no such kernel.
  int rows = 0;
  int columns = 0;
  int word_step = 1;  // `words` is a multiple of this.
  // c[rows][columns] = or += a[rows][words] * b[words][columns], for up to `rows` rows.
  // a and c have room for all of them, whatever the count.
  void (*multiply)(int rows, int words, const Word* a, int64_t a_pitch, const Word* b, float* c,
                   int64_t c_pitch, bool accumulate) = nullptr;
};

// A block of an operand: `rows` rows from `first_row`, and `depth` values of K from `first_k`.
struct PackJob {
  OperandMatrix operand;
  int64_t first_row;
  int rows;
  int64_t first_k;
  int depth;
  int values_per_word;
  float smallest;  // Values below this are unfit; see checked_product().
};

struct Kernels {
  std::string_view name;

  void (*load)(const Line& line, int64_t first, int count, float* values);
  void (*store)(const Line& line, int64_t first, int count, const float* values);
  // From a span's sums to its results, which take the first side's place.
  void (*apply_epilogue)(const MatmulProblem& problem, const Span& span,
                         const std::array<float*, 2>& sides);
  // Takes `values` for x, and overwrites them.
  void (*quantize_values)(const QuantizeProblem& problem, const Span& span, float* values);

  // Spans have at most kSpanLength columns, or one block where that is longer.
  void (*dequantize)(const DequantizeProblem& problem, const Span& span);
  void (*quantize)(const QuantizeProblem& problem, const Span& span);
  void (*pointwise)(const PointwiseProblem& problem, const Span& span);
  uint32_t (*largest_finite)(const GlobalScaleProblem& problem, const Span& span);

  // Both return whether every value was fit. The first writes words[row][k], the second
  // words[k][row].
  bool (*pack_along_k)(const PackJob& job, Word* words, int64_t pitch);
  bool (*pack_across_k)(const PackJob& job, Word* words, int64_t pitch);
  // Works in 4 x 4 squares, so both matrices need room for extents rounded up to 4.
  void (*transpose)(const Word* from, int64_t from_pitch, Word* to, int64_t to_pitch, int rows,
                    int columns);

  Microkernel fp32;
  Microkernel bf16;
};

// The instruction sets that this build and this machine have, best first.
std::span<const Kernels> available_kernels();

}  // namespace blockscale::cpu
