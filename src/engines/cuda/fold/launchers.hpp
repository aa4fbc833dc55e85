// The host's way into the fold's kernels, which run on compute capability 9.0 only.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "engines/cuda/fold/schedule.hpp"
#include "engines/engine.hpp"
#include "problem/fold_table.hpp"

namespace blockscale::cuda::fold {

// An operand as the fold leaves it. Rows are dense, and numbered through all batches.
struct FoldedRows {
  DataType element = DataType::NOT_SET;  // Before the fold.
  int lift = 0;                          // lift_of(element).
  int blocks = 0;                        // A row.
  View first_row;                        // Its offset for a batch is that batch's first row.
  uint8_t* codes = nullptr;
  uint8_t* scales = nullptr;  // Where weights that are folded in place have theirs.
  uint8_t* table = nullptr;
  FoldTableLayout layout;

  template <class Item>
  BLOCKSCALE_INLINE Item* at(int64_t offset) const {
    return reinterpret_cast<Item*>(table + offset);
  }
  BLOCKSCALE_INLINE WeightSummary* summary() const { return at<WeightSummary>(layout.summary); }
  BLOCKSCALE_INLINE uint32_t* loud_anywhere() const { return at<uint32_t>(layout.loud_anywhere); }
  BLOCKSCALE_INLINE uint16_t* row_info() const { return at<uint16_t>(layout.row_info); }
  BLOCKSCALE_INLINE uint32_t* kept(int word) const {
    return at<uint32_t>(layout.kept) + word * layout.row_pitch;
  }
  BLOCKSCALE_INLINE uint32_t* shifts(int stage) const {
    return at<uint32_t>(layout.shifts) + stage * layout.row_pitch;
  }
};

// In a tame row of weights, a block's byte of `shifts` is its distance from the row's scale times
// kShiftUnit, which is what the shift takes from a normal E4M3 code, plus kLoudShift if it lies
// above. In a wild row, and in a row of tokens that keeps blocks, it is the block's own scale.
constexpr int kLoudShift = 1;
constexpr int kShiftUnit = 8;
constexpr int kShiftToZero = 31;

// The rows to fold. `data` is contiguous along K, with rows aligned to 16 bytes (FP6: 8).
struct RowSource {
  Shape shape;  // The operand's own batches, rows and K.
  View data;
  View scale;  // Absent if `data` is plain, and is quantized to `element` on the way.
  DataType element = data.type;
  ScaleRule rule = ScaleRule::RCEIL;
};

// Copies codes from any layout into `dense`, which is laid out as a RowSource's data must be.
void launch_repack(const Shape& shape, const View& data, const View& dense, cudaStream_t stream);

// FP4 weights stay packed, and all others become FP8. The source may be the destination.
void launch_fold_weights(const RowSource& source, const FoldedRows& weights, cudaStream_t stream);

// Also zeroes `flag_count` words at `flags`, for the product that follows.
void launch_fold_tokens(const RowSource& source, const FoldedRows& tokens,
                        const FoldedRows& weights, uint32_t* flags, int flag_count,
                        cudaStream_t stream);

// A warp that hands its sums to another cluster has a flag, and room for them.
constexpr int kSummingWarps = 8;
constexpr int64_t kHandOverBytes = int64_t{4} * kTileTokens * kTileWeights;

// The shape of one store of BF16 results through the copy engine. Narrow parts may end within the
// usual one.
BLOCKSCALE_INLINE constexpr int store_tokens(int part_width) {
  return part_width % 32 == 0 ? 32 : 16;
}
constexpr int kStoreWeights = 64;

// Which of a tile's rows of weights a thread has. With a gate they are the two sides of a result.
struct WeightRows {
  int each_warp = 16;
  int each_lane = 1;  // For every four lanes.
  int second = 8;     // From its first row.
  // If the sides are halves of b, so are a tile's rows, and the second half of b starts here.
  int second_half = 0;

  BLOCKSCALE_INLINE int box_rows() const {
    return second_half == 0 ? kTileWeights : kTileWeights / 2;
  }
};

struct Product {
  CUtensorMap token_map;
  CUtensorMap weight_map;
  CUtensorMap c_map;
  bool has_c_map;
  bool has_epilogue;
  bool has_last_in_words;
  WeightRows weight_rows;
  Shape shape;
  View c;
  FoldedRows tokens;
  FoldedRows weights;
  int part_width;
  Schedule schedule;
  float* handed_over;
  uint32_t* flags;
  Tally* tallies;  // One a thread block.
  Epilogue epilogue;
  ResultTarget target;  // Absent unless the kernel writes it.
};

// Readies the kernel for these element types and this width on the current device, and says how
// many clusters of it run at once.
int product_clusters(DataType tokens, DataType weights, int part_width);
void launch_product(const Product& product, cudaStream_t stream);

}  // namespace blockscale::cuda::fold
