#include "engines/gpu_runtime.hpp"

#include <tuple>

#include "base/failure.hpp"
#include "engines/cuda/cuda_engine.hpp"
#include "engines/hip/hip_runtime.hpp"

namespace blockscale {

const GpuRuntime& runtime_of(DeviceKind kind) {
  return kind == DeviceKind::HIP ? hip::runtime() : cuda::runtime();
}

// Also set when it is already the current one: that is what gives a new thread its context.
GpuScope::GpuScope(const Device& device) : runtime_(runtime_of(device.kind)) {
  const int current = runtime_.current_device();
  runtime_.set_device(device.index);
  if (current != device.index) previous_ = current;
}

GpuScope::~GpuScope() {
  if (previous_ >= 0) std::ignore = guarded([&] { runtime_.set_device(previous_); });
}

}  // namespace blockscale
