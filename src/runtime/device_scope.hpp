#pragma once

#include <optional>

#include "base/parallel.hpp"
#include "blockscale/handle.hpp"
#include "engines/gpu_runtime.hpp"

namespace blockscale {

// Throws Failure, with the reason, unless the device exists and can be used.
void require_usable(const Device& device);

// Readies the calling thread to work for a device, and puts it back afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(const Device& device) {
    if (device.kind != DeviceKind::CPU) gpu_.emplace(device);
  }

 private:
  DefaultFloatMode float_mode_;
  std::optional<GpuScope> gpu_;
};

}  // namespace blockscale
