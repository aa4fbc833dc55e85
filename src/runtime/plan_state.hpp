#pragma once

#include <optional>
#include <string>
#include <vector>

#include "blockscale/plan.hpp"
#include "engines/engine.hpp"
#include "problem/program.hpp"

namespace blockscale {

struct Plan::State {
  Device device;
  std::string engine;
  std::vector<DeclinedEngine> declined;
  Program program;
  std::vector<Step> steps;  // One a problem.

  std::vector<PlanArgument> arguments;
  std::vector<int> argument_slots;

  // The workspace holds the steps' tallies, the virtual tensors, then scratch memory that the steps
  // use in turn.
  std::vector<int64_t> workspace_offsets;  // By slot.
  int64_t tally_count = 0;
  int64_t scratch_offset = 0;
  int64_t workspace_bytes = 0;
};

std::string describe(const Slot& slot);

}  // namespace blockscale
