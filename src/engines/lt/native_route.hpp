// An MX matmul on the vendor's own MX units.
#pragma once

#include "engines/engine.hpp"
#include "engines/lt/library.hpp"

namespace blockscale::lt {

// For a problem that the rules allow. Throws Failure with the vendor's reason if it has no kernel.
Step plan_native(const Library& library, const MatmulProblem& problem, int device);

}  // namespace blockscale::lt
