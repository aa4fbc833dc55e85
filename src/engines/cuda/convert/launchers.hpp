// The host's way into the kernels that convert between plain values and a format's codes.
#pragma once

#include <cuda_runtime_api.h>

#include "problem/problem.hpp"

namespace blockscale::cuda::convert {

// Blocks run along the last axis. Values and codes are contiguous along them, or across them.
enum class Direction { kAlong, kValuesAcross, kBothAcross };

// A thread's patch is a few pieces, each a run of columns. Across, they are neighbouring rows.
// Along, they lie in one row, a thread block's width apart.
struct PatchSize {
  int pieces;
  int run;
};

constexpr PatchSize kAcrossPatch{4, 16};
constexpr PatchSize kQuantizeAlongPatch{2, 16};
// Neighbouring threads must write neighbouring bytes, since only loads meet in L1.
constexpr PatchSize kDequantizeAlongPatch{4, 8};

constexpr int kPatchThreads = 128;

// Every view has three axes: batches, rows and columns.
struct Job {
  Shape shape;
  View values;
  View codes;
  View scale;
  View global;  // Constant along a row.
  ScaleRule rule = ScaleRule::RCEIL;
  bool writes_codes = false;
  bool has_aligned_values = false;  // Else they move one by one, with any strides.
  bool has_whole_quads = false;     // Codes lie in aligned runs of 64.
  // The scales' blocks as powers of two, in rows and in runs.
  int row_shift = 0;
  int run_shift = 0;
  int runs = 0;  // In a row.
  // A thread block's y counts rows, and its x and then z count runs.
  dim3 threads;
  // The grid's x follows the values' contiguous axis. Its y and z count lines of such tiles.
  dim3 blocks;
  uint32_t lines = 0;  // In a batch.

  std::array<View*, 4> views() { return {&values, &codes, &scale, &global}; }
};

using Kernel = void (*)(Job);

Kernel quantize_kernel(DataType element, DataType scale, Direction direction);
Kernel dequantize_kernel(DataType element, Direction direction);
// Raises each word of `global` to the largest finite magnitude that it covers.
Kernel search_kernel(Direction direction);

bool can_overlap(Kernel kernel);
void launch(Kernel kernel, const Job& job, bool overlaps, cudaStream_t stream);

// The shape counts words, and strides count bytes.
struct WordCopy {
  Shape words;
  View from;
  View to;

  std::array<View*, 2> views() { return {&from, &to}; }
};

bool can_overlap_copies();
void launch(const WordCopy& copy, bool overlaps, cudaStream_t stream);

// From any strides into 128x4 tiles, whose spare rows become zero. The columns fill whole tiles.
struct ScaleSwizzle {
  const uint8_t* from;
  uint8_t* to;
  int64_t rows;
  int64_t columns;
  int64_t row_step;
  int64_t column_step;
};

void launch(const ScaleSwizzle& job, cudaStream_t stream);

}  // namespace blockscale::cuda::convert
