// The host's way into the fused route's kernels.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "engines/cuda/fused/decoding.hpp"
#include "engines/cuda/fused/tiling.hpp"
#include "engines/cuda/kernels/launchers.hpp"

namespace blockscale::cuda::fused {

// What one block's share of a tile could not multiply exactly: a bit for each weight.
using Suspects = std::array<uint16_t, kTileWeights / kStripWeights>;

// Tokens as the product reads them: rows of BF16 or FP16.
struct Tokens {
  Shape shape;  // The operand's own batches, rows and K.
  View rows;
  int64_t pitch = 0;
  // If the rows are a copy, they are dense. Each then has a flag for each of its pieces, set where
  // 16 bits could not hold a value, and may have a factor for its sums.
  int pieces = 0;
  int lift = 0;  // Of FP16, in binades. See subnormals.hpp.
  // Set if the source is FP16 or an MX format in aligned rows, or plain rows that are quantized.
  DataType element = DataType::NOT_SET;
  bool quantizes = false;
  ScaleRule rule = ScaleRule::RCEIL;
  uint8_t* unfit = nullptr;
  float* late_globals = nullptr;
};

// Division by one multiplication, while dividend times divisor is below 2^31.
struct Divider {
  int divisor;
  uint32_t reciprocal;

  static Divider by(int64_t divisor) {
    return {static_cast<int>(divisor), static_cast<uint32_t>((int64_t{1} << 31) / divisor + 1)};
  }
  BLOCKSCALE_INLINE int divide(int dividend) const {
    const uint32_t doubled = 2 * dividend;
    return static_cast<int>(uint64_t{doubled} * reciprocal >> 32);
  }
};

struct Product {
  CUtensorMap token_map;
  CUtensorMap weight_map;
  bool has_maps;
  bool has_skewed_scales;  // Some row's scales for a stage are not aligned to their size.
  bool reads_weights_once;
  bool has_epilogue;
  bool has_last_in_words;
  bool is_gated;
  bool quantizes_output;
  // Tiles count a gate's two sides as neighbours. If they are halves of b, the second starts here.
  int second_half;
  Tiling tiling;
  Schedule schedule;  // Without groups.
  int clusters;       // That have work.
  // For the thin kernel: the strips that each block has, and how many blocks have one more run.
  int run_strips;
  int block_strips;
  int longer_blocks;
  // For the single kernel.
  Divider token_tiles;
  Divider shares;
  Decoding decoding;
  int slice_stages;  // The most that the tensor cores add up before an FP32 addition.
  unsigned finish_blocks;
  unsigned finish_threads;
  int scale_row_shift;  // Rows that share their scales, as a power of two.
  // From one batch to the next, in the rows that the copy engine sees.
  int batch_weight_rows;
  int batch_token_rows;
  // The copy engine is slow to fill in rows past the matrix, so boxes may be short of a tile.
  int box_tokens;
  int token_boxes;
  int row_bytes;
  int scale_row_bytes;
  int64_t weight_pitch;  // In bytes.
  int64_t scale_pitch;
  int64_t c_pitch;
  int64_t c_step;
  int16_t c_run;  // How many neighbours in a row of c can be stored at once.
  Tokens tokens;
  float* partial_sums;
  Suspects* suspects;
  MatmulProblem problem;
};

struct KernelTypes {
  DataType element;
  DataType scale;
  DataType tokens;
};

using ProductKernel = void (*)(Product);

// For compute capability 9.0 only. Each has a file, so that they compile side by side.
ProductKernel hopper_thin_product(const KernelTypes& types);
ProductKernel single_product(const KernelTypes& types);
ProductKernel wide_product(const KernelTypes& types);
ProductKernel paired_product(const KernelTypes& types);
ProductKernel hopper_product(const KernelTypes& types, Flavour flavour);
// Fills in `device.clusters`, for the current device.
void count_clusters(DeviceInfo& device);

ProductKernel portable_product(const KernelTypes& types, Flavour flavour);

// Readies all of the route's kernels on the current device, and says whether they may overlap.
bool prepare_kernels(ProductKernel product, int shared_bytes);
void prepare_token_copy(const Tokens& tokens);

void launch_token_copy(const MatmulProblem& problem, const Tokens& tokens, const Queue& queue);
// The product, then if need be a kernel that finishes split tiles and zeroes spare rows.
void launch_product(ProductKernel kernel, const Product& product, const Queue& queue);

}  // namespace blockscale::cuda::fused
