// A program as it grows: a slot for each tensor, and the problems in order.
#pragma once

#include <unordered_map>

#include "match/edges.hpp"
#include "problem/program.hpp"

namespace blockscale {

class ProgramBuilder {
 public:
  explicit ProgramBuilder(const Edges& edges) : edges_(edges) {}

  int slot_of(const graph::TensorPtr& tensor);
  // The tensor's axes align with the last of `rank`; an axis of extent 1 broadcasts.
  View view_of(const graph::TensorPtr& tensor, int rank);

  // Returns its place.
  size_t add(const Problem& problem);
  void add_pointwise(PointwiseProblem problem);

  Program take_program() { return std::move(program_); }

 private:
  const Edges& edges_;
  std::unordered_map<graph::TensorPtr, int> slots_;
  Program program_;
};

}  // namespace blockscale
