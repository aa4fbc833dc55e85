#pragma once

#include <optional>

#include "base/parallel.hpp"
#include "blockscale/handle.hpp"
#include "engines/cuda/cuda_engine.hpp"

namespace blockscale {

// Throws Failure, with the reason, unless the device exists and can be used.
void require_usable(const Device& device);

// Readies the calling thread to work for a device, and puts it back afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(const Device& device) {
    if (device.kind == DeviceKind::CUDA) gpu_.emplace(device.index);
  }

 private:
  DefaultFloatMode float_mode_;
  std::optional<cuda::DeviceScope> gpu_;
};

}  // namespace blockscale
