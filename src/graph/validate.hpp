#pragma once

#include "graph/model.hpp"

namespace blockscale::graph {

// Sorts the nodes so that each follows its inputs, fills in what is not set, and throws Failure at
// the first fault. Having no real output is a fault only once the graph is to be built.
void validate(Model& model);

void require_real_output(const Model& model);

}  // namespace blockscale::graph
