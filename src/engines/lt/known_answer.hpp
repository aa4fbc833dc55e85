// Vendors have shipped kernels that read scales in another layout than they document. So a native
// route must first give the reference's answers on small problems.
#pragma once

#include <string>

#include "engines/lt/library.hpp"
#include "problem/problem.hpp"

namespace blockscale::lt {

// Why the route cannot be trusted with problems of this one's types and layouts; empty if it can.
// Each kind is tried once on each device, which is the current one. Throws Failure if it cannot be.
std::string why_untrusted(const Library& library, const MatmulProblem& problem,
                          const Device& device);

}  // namespace blockscale::lt
