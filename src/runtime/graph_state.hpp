#pragma once

#include <optional>

#include "blockscale/graph/graph.hpp"
#include "graph/model.hpp"
#include "runtime/planner.hpp"

namespace blockscale::graph {

// What each stage of a build leaves behind.
struct Graph::State {
  struct Lowered {
    Device device;
    Program program;
  };

  Model model;
  std::optional<Lowered> lowered;
  std::vector<DeclinedEngine> declined;
  std::optional<Plan> plan;
  bool is_finalized = false;

  void discard_plan() {
    plan.reset();
    declined.clear();
    is_finalized = false;
  }
  void discard_build() {
    lowered.reset();
    discard_plan();
  }
  void replace_model(Model other) {
    model = std::move(other);
    discard_build();
  }
  void add_node(Node node) {
    node.types = model.types;
    model.nodes.push_back(std::move(node));
    discard_build();
  }

  // These throw Failure.
  void finish_model();
  const Model& model_to_store();
  const Model& model_to_store() const;
  const Lowered& require_lowered() const;
  Ranking rank();
  void choose_plan(std::optional<int64_t> forced);
  const Plan& require_plan() const;
};

}  // namespace blockscale::graph
