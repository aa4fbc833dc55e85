#pragma once

#include "engines/engine.hpp"

namespace blockscale::reference {

// Takes every problem: one element at a time, on one thread, with sums in FP64.
Answer plan(const Problem& problem);

}  // namespace blockscale::reference
