#pragma once

#include <string>
#include <vector>

#include "blockscale/error.hpp"

namespace blockscale {

BLOCKSCALE_API std::string version();

// Every engine, in the order in which they are asked.
BLOCKSCALE_API std::vector<std::string> engine_names();

// Threads of the cpu engine, 1 to 1024, for the whole process. Until set, OpenMP's count applies.
BLOCKSCALE_API Error set_num_threads(int count);
BLOCKSCALE_API int get_num_threads();

}  // namespace blockscale
