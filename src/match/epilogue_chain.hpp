// Finds the nodes after a matmul that can be its epilogue.
#pragma once

#include <unordered_set>

#include "match/edges.hpp"
#include "problem/epilogue.hpp"

namespace blockscale {

struct EpilogueChain {
  graph::TensorPtr output;
  std::vector<const graph::Node*> nodes;
  Epilogue epilogue;  // Without its views, which are those of these tensors.
  graph::TensorPtr scale;
  graph::TensorPtr bias;
  graph::TensorPtr last;
};

// The longest that starts at `sums` and has only nodes of `free_nodes`.
EpilogueChain find_epilogue(const Edges& edges, const graph::TensorPtr& sums,
                            const std::unordered_set<const graph::Node*>& free_nodes);

}  // namespace blockscale
