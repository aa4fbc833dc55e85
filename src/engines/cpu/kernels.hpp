// The inner loops of the cpu engine, compiled once for each instruction set. Everything that calls
// them (routes, tiling, threads) is written once and knows nothing of vectors.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "problem/forms.hpp"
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

// Part of a matrix.
struct Patch {
  int64_t batch;
  int64_t first_row;
  int64_t rows;
  int64_t first_column;
  int64_t columns;
};

struct Sums {
  float* first;
  int64_t pitch;

  float* row(int64_t index) const { return first + index * pitch; }
};

// Matmul operands are packed into 32-bit words.
using Word = uint32_t;

// Decoders take this many values at a time: an MX block, or two of NVFP4's.
constexpr int kBlock = 32;
// As integers, a block is 8 words of bytes, its scale, and a word that cancels the other operand's
// offset.
constexpr int kIntegerBlockWords = 10;

enum class Packing : uint8_t {
  kFloats,
  kPairs,           // The BF16 of two neighbours along K.
  kOffsetIntegers,  // FP4, doubled and made positive. For strips only, with the scales apart.
  kIntegers,
};

constexpr int words_for(Packing packing, int depth) {
  if (packing == Packing::kFloats) return depth;
  return packing == Packing::kPairs ? (depth + 1) / 2 : depth / kBlock * kIntegerBlockWords;
}

// A part of an operand: `rows` rows from `first_row`, and `depth` values of K from `first_k`.
struct PackJob {
  OperandMatrix operand;
  int64_t first_row;
  int64_t rows;
  int64_t first_k;
  int64_t depth;
  Packing packing;
  float smallest;  // Values below this are unfit; see checked_product().

  // With rows and K in each other's place.
  BLOCKSCALE_INLINE PackJob transposed() const {
    return {operand.transposed(), first_k, depth, first_row, rows, packing, smallest};
  }
};

// One operand reaches a microkernel as a strip of rows, which stays in the first cache. The other
// is turned into panels, in which each word of K has `width` rows side by side.
constexpr int kStripWords = 512;
constexpr int64_t kStripPitch = kStripWords + 16;  // So that rows fall into different cache sets.

// Lines of memory that the next strip is packed from. Microkernels ask for them a few at a time, so
// that they arrive during the products.
struct Lookahead {
  uintptr_t next = 0;
  uintptr_t row_end = 0;
  int64_t row_bytes = 0;
  int64_t pitch = 0;
  int rows = 0;

  BLOCKSCALE_INLINE void ask(int lines) {
    for (; lines > 0 && rows > 0; --lines) {
      __builtin_prefetch(reinterpret_cast<void*>(next), 0, 2);  // NOLINT(performance-no-int-to-ptr)
      next += 64;
      if (next < row_end) continue;
      row_end += pitch;
      next = (row_end - row_bytes) / 64 * 64;
      --rows;
    }
  }
};

// sums[rows][columns] = or += strip[rows][words] * panels[columns / width][words][width]. All three
// have room for the microkernel's whole height and width.
struct Products {
  int rows;
  int columns;
  int words;
  const Word* strip;
  const Word* panels;
  int width;  // One or two vectors.
  int64_t panel_size;
  float* sums;
  int64_t sums_pitch;
  bool accumulates;
};

// sums[rows][columns] = or += values * of_rows * of_columns. Columns go in whole vectors.
struct ScaledSums {
  int rows;
  int columns;
  const float* values;
  int64_t pitch;
  const float* of_rows;
  const float* of_columns;
  float* sums;
  int64_t sums_pitch;
  bool accumulates;
};

// A few packed rows times many that are decoded in registers, and so read only once.
struct Stream {
  PackJob decoded;
  int rows;
  const Word* packed;
  int64_t pitch;
  Word* room;  // For kMostStreamRows rows of floats, with the depth rounded up to 4 blocks.
  float* sums;
  int64_t packed_step;  // In the sums, from one row to the next.
  int64_t decoded_step;
  bool accumulates;
};
constexpr int kMostStreamRows = 8;

struct Microkernel {
  Packing strip_packing = Packing::kFloats;
  Packing panel_packing = Packing::kFloats;
  int rows = 0;
  int lanes = 0;
  int strip_depth = 0;  // It fills at most kStripWords.
  int word_step = 2;    // `words` is a multiple of this.
  int stream_rows = 0;  // The most for which a stream is the faster.
  // Each task packs its own operands, so tiles are large to keep that cheap next to the products.
  int most_sums = 512 * 1024;
  // Each may be null.
  void (*multiply)(const Products& products, Lookahead& lookahead) = nullptr;
  void (*stream)(const Stream& stream) = nullptr;
  void (*finish_panel)(Word* panel, int words, int width) = nullptr;
};

struct Kernels {
  std::string_view name;

  void (*load)(const Line& line, int64_t first, int count, float* values);
  // For up to kSpanLength columns, as quantize_rows() is.
  void (*store_rows)(const Matrix& to, const Patch& patch, const float* values, int64_t pitch);
  // From a span's sums to its results, which take the first side's place.
  void (*apply_epilogue)(const MatmulProblem& problem, const Span& span,
                         const std::array<float*, 2>& sides);
  // Takes `values` for x.
  void (*quantize_rows)(const QuantizeProblem& problem, const Patch& patch, const float* values,
                        int64_t pitch);

  void (*dequantize)(const DequantizeProblem& problem, const Patch& patch);
  void (*quantize)(const QuantizeProblem& problem, const Patch& patch);
  void (*pointwise)(const PointwiseProblem& problem, const Patch& patch);
  uint32_t (*largest_finite)(const GlobalScaleProblem& problem, const Patch& patch);

  // For any operand, as floats or pairs. Both return whether every value was fit. The first writes
  // words[row][k], and the second words[k][row], for up to kSpanLength rows.
  bool (*pack_along_k)(const PackJob& job, Word* words, int64_t pitch);
  bool (*pack_across_k)(const PackJob& job, Word* words, int64_t pitch);
  // Both matrices need room for extents rounded up to 16.
  void (*transpose)(const Word* from, int64_t from_pitch, Word* to, int64_t to_pitch, int rows,
                    int columns);
  // `words` rows of a panel's width.
  void (*copy_panel)(const Word* from, int64_t pitch, Word* to, int width, int words);
  // Both write whole vectors. The first returns whether the new sums are finite. The second, which
  // takes a factor for each column, returns whether the old ones were.
  bool (*add_scaled)(const ScaledSums& job);
  bool (*scale_sums)(Sums sums, int rows, int columns, const float* factors);
  // For operands that pass can_decode(); null without vectors. The second writes words[row][k] and
  // leaves global scales out. What it and streams give holds only if the first is true.
  bool (*has_tame_scales)(const PackJob& job);
  void (*decode)(const PackJob& job, Word* words, int64_t pitch);
  // As pack_across_k(), for those whose transposes pass.
  void (*decode_across_k)(const PackJob& job, Word* words, int64_t pitch);

  Microkernel fp32;
  Microkernel bf16;
  Microkernel integer;
};

// The instruction sets that this build and this machine have, best first.
std::span<const Kernels> available_kernels();

}  // namespace blockscale::cpu
