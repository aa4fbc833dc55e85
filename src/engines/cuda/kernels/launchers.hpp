// The host's way into each kernel. Views are bound; every function only enqueues.
#pragma once

#include <cuda_runtime_api.h>

#include "engines/cuda/kernels/tiles.hpp"

namespace blockscale::cuda {

// Kernels that overlap may start while the one before them runs.
struct Queue {
  cudaStream_t stream;
  bool overlaps;
};

// For those here that take a Queue.
bool can_overlap_general_kernels();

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

// Which rows of an operand a fast route could not take: `pieces` bytes for each kTile rows, which
// are all zero if it took them.
struct UnfitRows {
  uint32_t count = 0;
  int pieces = 0;
  View tiles;  // Indexed as the operand is.
};

// Sums in FP64, for any operands.
void launch_general_matmul(const MatmulProblem& problem, int bits, cudaStream_t stream);
// The same, for the tiles of c that an unfit row touches. With none it ends at once.
void launch_repair(const MatmulProblem& problem, int bits, const UnfitRows& a, const UnfitRows& b,
                   int multiprocessors, const Queue& queue);

// c = the sum of `parts` FP32 scratch matrices, times the late parts of the global scales.
struct FinishJob {
  Shape shape;
  View sums;
  int parts;
  int64_t part_stride;
  bool has_aligned_results;
  View c;
  View a_global;
  View b_global;
};

void launch_finish(const FinishJob& job, int bits, const Queue& queue);

// c = the problem's epilogue of FP32 `sums`.
void launch_epilogue(const MatmulProblem& problem, const View& sums, cudaStream_t stream);

}  // namespace blockscale::cuda
