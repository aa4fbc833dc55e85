// AMD's HIP runtime, opened when it is first needed. It has run against a test double only.
#pragma once

#include <string>
#include <vector>

#include "engines/gpu_runtime.hpp"

namespace blockscale::hip {

const GpuRuntime& runtime();

// Where to look for one of ROCm's libraries, unless `variable` in the environment names the file.
std::vector<std::string> library_candidates(const char* variable, const std::string& name,
                                            const std::vector<std::string>& versions);

}  // namespace blockscale::hip
