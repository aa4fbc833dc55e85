#pragma once

namespace blockscale::cuda {

constexpr int kHopper = 90;

struct DeviceInfo {
  int index = 0;
  int compute_capability = 0;  // 90 for 9.0.
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that a thread block may ask for.
};

}  // namespace blockscale::cuda
