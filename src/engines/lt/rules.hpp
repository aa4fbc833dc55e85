// Which problems a vendor's native MX route may be asked about. These need no device.
#pragma once

#include <string>

#include "blockscale/handle.hpp"
#include "problem/problem.hpp"

namespace blockscale::lt {

constexpr int64_t kNativeBlock = 32;

// Empty if the rules of that kind of device's vendor allow the problem.
std::string why_not_native(const Problem& problem, DeviceKind vendor);

}  // namespace blockscale::lt
