// Finds the nodes after a matmul that can be its epilogue.
#pragma once

#include <unordered_set>

#include "match/edges.hpp"
#include "problem/epilogue.hpp"

namespace blockscale {

struct EpilogueChain {
  struct Link {
    const graph::Node* node;
    graph::TensorPtr operand;  // The input from outside the chain, if any.
    uint8_t sides = kBothSides;
    bool is_before_gate = false;
    bool joins_sides = false;
  };

  graph::TensorPtr output;
  std::vector<Link> links;
  std::vector<const graph::Node*> slices;
  int gate_step = 0;
  int64_t gate_distance = 0;
};

// The longest that starts at `sums` and has only nodes of `free_nodes`.
EpilogueChain find_epilogue(const Edges& edges, const graph::TensorPtr& sums,
                            const std::unordered_set<const graph::Node*>& free_nodes);

}  // namespace blockscale
