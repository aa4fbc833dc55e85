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

// The rows of a and b that a fast route could not take. Rows far apart share a bit.
struct alignas(8) UnfitBits {
  uint32_t a;
  uint32_t b;
};

BLOCKSCALE_INLINE uint32_t unfit_bit(int64_t batch, int64_t row) {
  return 1U << ((static_cast<uint32_t>(batch) + static_cast<uint32_t>(row) / kTile) % 32);
}

struct UnfitRows {
  const UnfitBits* bits = nullptr;  // All of them together say which.
  uint32_t count = 0;
  // For an operand that batches share, the bits are those of batch 0.
  std::array<bool, 2> counts_batches{};
};

// Sums in FP64, for any operands.
void launch_general_matmul(const MatmulProblem& problem, int bits, cudaStream_t stream);
// The same, for the tiles of c that an unfit row touches. With none it ends at once.
void launch_repair(const MatmulProblem& problem, int bits, const UnfitRows& unfit,
                   int multiprocessors, const Queue& queue);

// c = the sum of `parts` FP32 scratch matrices, times any late factors of the operands' rows.
struct FinishJob {
  Shape shape;
  View sums;
  int parts;
  int64_t part_stride;
  bool has_aligned_results;
  View c;
  View a_late;
  View b_late;
};

void launch_finish(const FinishJob& job, int bits, const Queue& queue);

// c = the problem's epilogue of FP32 `sums`.
void launch_epilogue(const MatmulProblem& problem, const View& sums, cudaStream_t stream);

}  // namespace blockscale::cuda
