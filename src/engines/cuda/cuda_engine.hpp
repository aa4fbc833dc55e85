// The CUDA side as the rest of the library sees it. absent.cpp stands in for a build without CUDA.
#pragma once

#include <cstddef>
#include <string>

#include "engines/engine.hpp"

namespace blockscale::cuda {

// The fastest route that takes the problem.
Answer plan(const Problem& problem, const Device& device);
// The general kernels alone.
Answer plan_general(const Problem& problem, const Device& device);

// Why the device cannot be used; empty if it can.
std::string why_unusable(int device);
int current_device();

// Makes a device current for the calling thread, and restores the previous one.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();  // NOLINT(performance-trivially-destructible): only without CUDA
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  [[maybe_unused]] int previous_ = -1;
};

bool uses_fold_table(int device, DataType element, int64_t rows, int64_t k);

// These act on the current device, and throw Failure.
bool can_reach(const void* pointer);
void* allocate(size_t bytes);
void release(void* pointer);
void copy(void* destination, const void* source, size_t bytes, void* stream);
void synchronize(void* stream);
void fold_weights(DataType element, int64_t rows, int64_t k, void* data, void* scales, void* table,
                  void* stream);

}  // namespace blockscale::cuda
