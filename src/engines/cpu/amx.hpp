#pragma once

#include <optional>

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {

// The BF16 microkernel on Intel's tile registers, if the processor has them and Linux grants them.
std::optional<Microkernel> amx_microkernel();

}  // namespace blockscale::cpu
