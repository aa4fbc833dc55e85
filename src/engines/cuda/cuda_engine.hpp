// The CUDA side as the rest of the library sees it. absent.cpp stands in for a build without CUDA.
#pragma once

#include "engines/engine.hpp"
#include "engines/gpu_runtime.hpp"

namespace blockscale::cuda {

// The fastest route that takes the problem.
Answer plan(const Problem& problem, const Device& device);
// The general kernels alone.
Answer plan_general(const Problem& problem, const Device& device);

const GpuRuntime& runtime();

bool uses_fold_table(int device, DataType element, int64_t rows, int64_t k);
// On the current device. Throws Failure.
void fold_weights(DataType element, int64_t rows, int64_t k, void* data, void* scales, void* table,
                  void* stream);

}  // namespace blockscale::cuda
