#include "runtime/planner.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "base/failure.hpp"
#include "blockscale/settings.hpp"
#include "runtime/device_scope.hpp"

namespace blockscale {
namespace {

PlanArgument argument_of(const Slot& slot) {
  int64_t lowest = 0;
  int64_t highest = 0;
  for (size_t axis = 0; axis < slot.dims.size(); ++axis) {
    (slot.strides[axis] < 0 ? lowest : highest) += slot.strides[axis] * (slot.dims[axis] - 1);
  }
  const int bits = bit_width(slot.type);
  return {slot.uid, slot.name, slot.is_output, first_byte(lowest, bits), end_byte(highest, bits)};
}

void list_arguments(Plan::State& plan) {
  const std::vector<Slot>& slots = plan.program.slots;
  std::map<int64_t, int> slots_by_uid;
  for (size_t at = 0; at < slots.size(); ++at) {
    if (!slots[at].is_in_workspace) slots_by_uid[slots[at].uid] = static_cast<int>(at);
  }
  for (const auto& [uid, slot] : slots_by_uid) {
    plan.arguments.push_back(argument_of(slots[slot]));
    plan.argument_slots.push_back(slot);
  }
}

// A virtual tensor takes over the smallest region that fits and whose tensor is no longer needed.
// Slots are in order of first use.
void lay_out_workspace(Plan::State& plan) {
  struct Region {
    int64_t offset;
    size_t last_use;
  };
  std::multimap<int64_t, Region> regions_by_size;
  RegionPlanner workspace;
  for (const Step& step : plan.steps) plan.tally_count += step.tally_count;
  workspace.reserve(plan.tally_count * int64_t{sizeof(Tally)});
  for (const Slot& slot : plan.program.slots) {
    int64_t& offset = plan.workspace_offsets.emplace_back(0);
    if (!slot.is_in_workspace) continue;
    const int64_t bytes = argument_of(slot).end;
    auto region =
        std::find_if(regions_by_size.lower_bound(bytes), regions_by_size.end(),
                     [&](const auto& each) { return each.second.last_use < slot.first_use; });
    if (region == regions_by_size.end()) {
      region = regions_by_size.emplace(bytes, Region{workspace.reserve(bytes), 0});
    }
    region->second.last_use = slot.last_use;
    offset = region->second.offset;
  }
  plan.scratch_offset =
      workspace.reserve(std::ranges::max(plan.steps, {}, &Step::scratch_bytes).scratch_bytes);
  if (workspace.size() > kMaxElements * 16)
    fail_invalid("the graph needs a workspace of more than 2^52 bytes");
  // The slack lets execute() align whatever pointer it is given.
  plan.workspace_bytes = workspace.size() == 0 ? 0 : workspace.size() + RegionPlanner::kAlignment;
}

void drop_absorbed_steps(Plan::State& plan) {
  std::vector<Problem>& problems = plan.program.problems;
  std::set<size_t, std::greater<>> absorbed;
  for (size_t at = 0; at < problems.size(); ++at) {
    if (plan.steps[at].quantizes_input)
      absorbed.insert(std::get<MatmulProblem>(problems[at]).a_source.problem);
    if (!plan.steps[at].quantizes_output) continue;
    absorbed.insert(at + 1);
    // The FP32 results need no room.
    std::ranges::fill(plan.program.slots[std::get<MatmulProblem>(problems[at]).c.slot].strides, 0);
  }
  for (const size_t at : absorbed) {
    problems.erase(problems.begin() + static_cast<ptrdiff_t>(at));
    plan.steps.erase(plan.steps.begin() + static_cast<ptrdiff_t>(at));
  }
}

std::variant<Offer, Declined> ask(const Engine& engine, const Program& program,
                                  const Device& device) {
  Offer offer{engine.name, {}};
  for (Problem problem : program.problems) {
    // Values that a matmul quantizes as it makes them are never there for the next to read.
    auto* matmul = std::get_if<MatmulProblem>(&problem);
    if (matmul != nullptr && matmul->a_source.problem > 0 &&
        offer.steps[matmul->a_source.problem - 1].quantizes_output)
      matmul->a_source = {};
    Answer answer = engine.plan(problem, device);
    if (const auto* declined = std::get_if<Declined>(&answer)) return *declined;
    offer.steps.push_back(std::get<Step>(std::move(answer)));
  }
  return offer;
}

std::string unknown_engine_reason() {
  return concat("there is no such engine; the engines are ", engine_names());
}

const Engine* find_engine(int64_t id) {
  const auto found =
      std::ranges::find(engines(), id, [](const Engine& each) { return engine_id(each.name); });
  return found == engines().end() ? nullptr : &*found;
}

}  // namespace

std::vector<std::string> engine_names() {
  std::vector<std::string> names;
  for (const Engine& engine : engines()) names.emplace_back(engine.name);
  return names;
}

Ranking rank_engines(const Program& program, const Device& device,
                     std::optional<int64_t> preferred) {
  const DeviceScope scope(device);
  Ranking ranking;
  for (const Engine& engine : engines()) {
    std::variant<Offer, Declined> answer = ask(engine, program, device);
    if (auto* offer = std::get_if<Offer>(&answer)) {
      const bool is_preferred = engine_id(engine.name) == preferred;
      ranking.offers.insert(is_preferred ? ranking.offers.begin() : ranking.offers.end(),
                            std::move(*offer));
    } else {
      ranking.declined.push_back({std::string(engine.name), std::get<Declined>(answer).reason});
    }
  }
  if (preferred && find_engine(*preferred) == nullptr) {
    ranking.declined.push_back({concat(*preferred), unknown_engine_reason()});
  }
  return ranking;
}

std::string_view engine_name(int64_t id) {
  const Engine* engine = find_engine(id);
  if (engine == nullptr) fail_invalid("engine id ", id, ": ", unknown_engine_reason());
  return engine->name;
}

Plan make_plan(const Program& program, const Device& device, const Ranking& ranking,
               std::optional<int64_t> forced) {
  const auto is_allowed = [&](std::string_view name) {
    return !forced || engine_name(*forced) == name;
  };
  const auto offer = std::ranges::find_if(ranking.offers, is_allowed, &Offer::engine);
  if (offer == ranking.offers.end()) {
    std::string reasons;
    for (const auto& [engine, reason] : ranking.declined) {
      if (is_allowed(engine))
        reasons += concat(reasons.empty() ? "" : "; ", "engine '", engine, "' declines: ", reason);
    }
    fail(ErrorCode::GRAPH_NOT_SUPPORTED, reasons);
  }
  auto plan = std::make_shared<Plan::State>();
  plan->device = device;
  plan->engine = offer->engine;
  plan->declined = ranking.declined;
  plan->program = program;
  plan->steps = offer->steps;
  drop_absorbed_steps(*plan);
  list_arguments(*plan);
  lay_out_workspace(*plan);
  return Plan(std::move(plan));
}

}  // namespace blockscale
