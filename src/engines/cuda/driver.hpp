// Error checks and device facts, for the CUDA engine's own files.
#pragma once

#include <cuda_runtime_api.h>

namespace blockscale::cuda {

// Throws Failure unless the status is success.
void check(cudaError_t status, const char* action);

struct DeviceInfo {
  int index = 0;
  int compute_capability = 0;  // 90 for 9.0.
  int multiprocessors = 0;
};

DeviceInfo device_info(int device);

}  // namespace blockscale::cuda
