// How cuBLASLt multiplies the widened operands. A pure function of the problem and the device.
#pragma once

#include "engines/cuda/device_info.hpp"
#include "engines/cuda/kernels/sheet.hpp"

namespace blockscale::cuda {

struct VendorProduct {
  Sheets sheets;
  // Of its extents and pitches, in elements: kChunk for its fast kernels, or 1.
  int alignment;
  std::array<bool, 2> stay;  // Which operands it reads where they lie.
  int64_t slice;             // Of K.
  int parts;                 // Slices that run at once, each into sums of its own.
  bool writes_c;             // Else it writes FP32 sums, for a kernel to finish.
  bool applies_factors;

  VendorProduct(const MatmulProblem& problem, const DeviceInfo& device, bool is_aligned);
};

}  // namespace blockscale::cuda
