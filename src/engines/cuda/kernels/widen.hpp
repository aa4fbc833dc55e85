#pragma once

#include "engines/cuda/kernels/divisor.hpp"
#include "engines/cuda/kernels/launchers.hpp"
#include "engines/cuda/kernels/sheet.hpp"
#include "engines/lt/gemm_factors.hpp"

namespace blockscale::cuda {

constexpr int kWidenThreads = 128;
constexpr int kResidentWidenBlocks = 8;

// A band has a patch's lines for each of a few mates. Neighbouring mates take neighbouring chunks.
struct PatchCount {
  int batches = 0;
  int bands = 0;
  int chunks = 0;
};

// Writes an operand as a sum of 16-bit matrices, largest first, in the direction that it runs. They
// are padded to whole chunks along both axes, and along K with zeros.
struct WidenJob {
  uint32_t blocks = 0;
  bool is_b = false;
  bool joins_other = false;     // It overlaps the other operand's kernel.
  bool counts_batches = false;  // See UnfitRows.
  int lines = 0;
  int mate_shift = 0;  // 1 << this many threads share a band, and with it their scales.
  PatchCount patches;
  Divisor by_chunks;
  Divisor by_bands;
  PatchCount step;              // From one of a thread's patches to the next.
  uint16_t* widened = nullptr;  // Null if the operand is only checked.
  int pitch = 0;
  int64_t batch_stride = 0;
  int64_t term_stride = 0;
  // With a factor table, each batch has `factor_rows` of both. Else `late` has one chunk, all
  // alike.
  float* early = nullptr;
  float* late = nullptr;
  int factor_rows = 0;
  UnfitBits* unfit = nullptr;  // For each thread block.
  // If not null, it gets the late factor times any of the other operand's. Neither has a table.
  lt::GemmFactors* factors = nullptr;
  const float* other_late = nullptr;
  Sheet sheet;
  Shape shape;  // The operand's own batches, rows and K.
  Operand source;
};

using WidenJobs = std::array<WidenJob, 2>;

void launch_factor_tables(const WidenJobs& jobs, const Queue& queue);
void launch_widen(const WidenJob& job, const Queue& queue);

}  // namespace blockscale::cuda
