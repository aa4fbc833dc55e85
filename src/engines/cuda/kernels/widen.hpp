#pragma once

#include "engines/cuda/kernels/launchers.hpp"
#include "engines/cuda/kernels/sheet.hpp"

namespace blockscale::cuda {

// Writes an operand as a sum of BF16 matrices, largest first, in the direction that it runs. They
// are padded to whole chunks along both axes, and along K with zeros.
struct WidenJob {
  Sheet sheet;
  uint32_t blocks = 0;  // Each writes one byte of `unfit`.
  int piece_depth = 0;
  uint16_t* widened = nullptr;
  int64_t pitch = 0;
  int64_t batch_stride = 0;
  int64_t term_stride = 0;
  UnfitRows unfit;
  Shape shape;  // The operand's own batches, rows and K.
  Operand source;
};

void launch_widen(const std::array<WidenJob, 2>& jobs, const Queue& queue);

}  // namespace blockscale::cuda
