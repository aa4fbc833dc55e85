// The host's way into each kernel. Views are bound; every function only enqueues.
#pragma once

#include <cuda_runtime_api.h>

#include "problem/problem.hpp"

namespace blockscale::cuda {

// A thread handles this many consecutive columns at a time, which fill whole bytes in every type.
constexpr int kChunk = 8;

// Where a kernel writes its main output, each code takes `bits`: the type's own width, or 8 where
// narrower codes are staged because threads would otherwise share bytes.
void launch(const DequantizeProblem& problem, int bits, cudaStream_t stream);
void launch(const QuantizeProblem& problem, int bits, cudaStream_t stream);
void launch(const PointwiseProblem& problem, int bits, cudaStream_t stream);
void launch(const GlobalScaleProblem& problem, cudaStream_t stream);
// Its first and last kernels. Between them, each global scale's word holds the largest magnitude.
void launch_start_search(const GlobalScaleProblem& problem, cudaStream_t stream);
void launch_finish_search(const GlobalScaleProblem& problem, cudaStream_t stream);

// A staged byte that no element wrote.
constexpr uint8_t kUnwritten = 0xff;

// Packs staged[first] to staged[last] into the same elements of `output`, and keeps its other bits.
void launch_pack(const uint8_t* staged, int64_t first, int64_t last, uint8_t* output, int bits,
                 cudaStream_t stream);

// The general matmul works in square tiles of this many rows.
constexpr int kGeneralTile = 64;

// Which rows of an operand a fast route could not take. All of it starts as zero.
struct UnfitRows {
  uint32_t* any = nullptr;  // Shared by both operands.
  View tiles;               // A byte for each kGeneralTile rows, indexed as the operand is.
};

// Sums in FP64, for any operands.
void launch_general_matmul(const MatmulProblem& problem, int bits, cudaStream_t stream);
// The same, for the tiles of c that an unfit row touches. With none it ends at once.
void launch_repair(const MatmulProblem& problem, int bits, const UnfitRows& a, const UnfitRows& b,
                   int multiprocessors, cudaStream_t stream);

// Writes an operand as a sum of BF16 matrices, largest first, in the direction that it runs.
struct WidenJob {
  Shape shape;  // The operand's own batches, rows and K.
  Operand source;
  bool along_k = true;
  // Padded to whole chunks along both axes. Padding along K is written as zeros.
  View widened;
  int terms = 1;
  int64_t term_stride = 0;
  UnfitRows unfit;
};

void launch_widen(const WidenJob& job, cudaStream_t stream);

// c = FP32 `sums` times the operands' late global scales.
void launch_finish(const MatmulProblem& problem, const View& sums, int bits, cudaStream_t stream);

// c = the problem's epilogue of FP32 `sums`.
void launch_epilogue(const MatmulProblem& problem, const View& sums, cudaStream_t stream);

}  // namespace blockscale::cuda
