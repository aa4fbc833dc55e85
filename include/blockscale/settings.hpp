#pragma once

#include <string>

#include "blockscale/error.hpp"

namespace blockscale {

BLOCKSCALE_API std::string version();

// Threads of the cpu engine, 1 to 1024, for the whole process. Until set, OpenMP's count applies.
BLOCKSCALE_API Error set_num_threads(int count);
BLOCKSCALE_API int get_num_threads();

}  // namespace blockscale
