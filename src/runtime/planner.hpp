// Asks the engines, and assembles a plan from one's answers.
#pragma once

#include <optional>
#include <vector>

#include "runtime/plan_state.hpp"

namespace blockscale {

// An engine that takes every problem of a program.
struct Offer {
  std::string_view engine;
  std::vector<Step> steps;
};

struct Ranking {
  std::vector<Offer> offers;  // Best first.
  std::vector<DeclinedEngine> declined;
};

// The preferred engine comes first if it takes the program.
Ranking rank_engines(const Program& program, const Device& device,
                     std::optional<int64_t> preferred);

// Throws Failure for an id that no engine has.
std::string_view engine_name(int64_t id);

// The plan of the forced engine, or else of the best. Throws Failure with the reasons if there is
// none.
Plan make_plan(const Program& program, const Device& device, const Ranking& ranking,
               std::optional<int64_t> forced);

}  // namespace blockscale
