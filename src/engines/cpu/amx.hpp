#pragma once

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {

// Moves the products of AVX-512's kernels to AMX. False if the processor or the system lacks it.
bool add_amx(Kernels& kernels);

}  // namespace blockscale::cpu
