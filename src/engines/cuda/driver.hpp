// Error checks and device facts, for the CUDA engine's own files.
#pragma once

#include <cuda_runtime_api.h>

#include "engines/cuda/device_info.hpp"

namespace blockscale::cuda {

// Throws Failure unless the status is success.
void check(cudaError_t status, const char* action);

DeviceInfo device_info(int device);

}  // namespace blockscale::cuda
