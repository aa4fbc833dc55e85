#pragma once

#include "graph/model.hpp"
#include "problem/program.hpp"

namespace blockscale {

// Turns a valid graph into problems. A matmul absorbs the dequantize nodes that feed it; every
// other node that a real output depends on is a problem of its own.
Program match(const graph::Model& model);

}  // namespace blockscale
