#pragma once

#include <array>

namespace blockscale::cuda {

constexpr int kHopper = 90;
constexpr int kMostClusterSize = 8;

struct DeviceInfo {
  int index = 0;
  int compute_capability = 0;  // 90 for 9.0.
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that a thread block may ask for.
  // How many clusters of 1, 2, ... thread blocks run at once, if each block fills a multiprocessor.
  // Cards of one model differ in this. Only plans for Hopper have it.
  std::array<int, kMostClusterSize> clusters{};
};

}  // namespace blockscale::cuda
