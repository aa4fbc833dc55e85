#pragma once

#include "engines/engine.hpp"

namespace blockscale::cpu {

// Takes every problem on the CPU device.
Answer plan(const Problem& problem, const Device& device);

}  // namespace blockscale::cpu
