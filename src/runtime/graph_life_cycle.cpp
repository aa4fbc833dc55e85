// The part of Graph that builds and executes.
#include "base/failure.hpp"
#include "match/match.hpp"
#include "runtime/device_scope.hpp"
#include "runtime/graph_state.hpp"

namespace blockscale::graph {
namespace {

// A kernel that touches host memory ends every use of the GPU in the process, so ask first.
void check_reachable(const Plan& plan, const std::vector<void*>& pointers, void* workspace) {
  if (plan.get_device().kind == DeviceKind::CPU) return;
  const DeviceScope scope(plan.get_device());
  const auto is_foreign = [&](void* pointer) {
    return pointer != nullptr && !runtime_of(plan.get_device().kind).can_reach(pointer);
  };
  const auto refuse = [&](const auto&... what) {
    fail_invalid(what..., " is not in memory that ", to_string(plan.get_device()),
                 " can use; host memory needs Handle::cpu()");
  };
  for (size_t at = 0; at < pointers.size(); ++at) {
    const PlanArgument& argument = plan.get_arguments()[at];
    if (is_foreign(pointers[at])) refuse(describe(Slot{argument.uid, argument.name}));
  }
  if (plan.get_workspace_size() > 0 && is_foreign(workspace)) refuse("the workspace");
}

}  // namespace

const Graph::State::Lowered& Graph::State::require_lowered() const {
  if (!lowered)
    fail(ErrorCode::HIPDNN_BACKEND_ERROR,
         "the graph is not built; call build_operation_graph first");
  return *lowered;
}

Ranking Graph::State::rank() {
  const auto& [device, program] = require_lowered();
  Ranking ranking = rank_engines(program, device, model.preferred_engine);
  declined = ranking.declined;
  return ranking;
}

void Graph::State::choose_plan(std::optional<int64_t> forced) {
  discard_plan();
  const auto& [device, program] = require_lowered();
  plan = make_plan(program, device, rank(), forced);
}

const Plan& Graph::State::require_plan() const {
  if (!plan || !is_finalized)
    fail_invalid("the graph has no plan; call build or build_plans first");
  return *plan;
}

Error Graph::build_operation_graph(const Handle& handle) {
  return guarded([&] {
    State& graph = state();
    graph.discard_build();
    graph.finish_model();
    require_usable(handle.get_device());
    const DefaultFloatMode mode;
    graph.lowered = {handle.get_device(), match(graph.model)};
  });
}

Error Graph::create_execution_plans(const Modes& /*modes*/) {
  return guarded([&] { state().choose_plan(std::nullopt); });
}

Error Graph::create_execution_plan_ext(int64_t id, const std::vector<KnobSetting>& settings) {
  return guarded([&] {
    state().discard_plan();
    if (!settings.empty())
      fail_invalid("engine '", engine_name(id), "' has no knob '", settings[0].id, "'");
    state().choose_plan(id);
  });
}

Error Graph::check_support() const {
  if (state().plan) return {};
  return {ErrorCode::HIPDNN_BACKEND_ERROR,
          "the graph has no plan; call create_execution_plans first"};
}

Error Graph::build_plans(BuildPlanPolicy /*policy*/) {
  BLOCKSCALE_CHECK_ERROR(check_support());
  state().is_finalized = true;
  return {};
}

Error Graph::build(const Handle& handle, const Modes& modes, BuildPlanPolicy policy,
                   bool /*multithreaded*/) {
  BLOCKSCALE_CHECK_ERROR(build_operation_graph(handle));
  BLOCKSCALE_CHECK_ERROR(create_execution_plans(modes));
  return build_plans(policy);
}

Error Graph::is_supported_ext(const Handle& handle, const Modes& /*modes*/) {
  const std::optional<State::Lowered>& lowered = state().lowered;
  if (!lowered || lowered->device != handle.get_device())
    BLOCKSCALE_CHECK_ERROR(build_operation_graph(handle));
  return guarded([&] {
    const auto& [device, program] = state().require_lowered();
    make_plan(program, device, state().rank(), std::nullopt);
  });
}

Error Graph::get_ranked_engine_ids(std::vector<int64_t>& ids, const Modes& /*modes*/) {
  return guarded([&] {
    const Ranking ranking = state().rank();
    ids.clear();
    for (const Offer& offer : ranking.offers) ids.push_back(engine_id(offer.engine));
  });
}

const std::vector<DeclinedEngine>& Graph::get_declined_engines() const { return state().declined; }

Graph& Graph::set_preferred_engine_id_ext(std::optional<int64_t> id) {
  state().model.preferred_engine = id;
  return *this;
}

Graph& Graph::set_preferred_engine_id_ext(const std::string& name) {
  return set_preferred_engine_id_ext(name.empty() ? std::nullopt : std::optional(engine_id(name)));
}

std::optional<int64_t> Graph::get_preferred_engine_id_ext() const {
  return state().model.preferred_engine;
}

Error Graph::get_knobs_for_engine(int64_t id, std::vector<Knob>& knobs) const {
  return guarded([&] {
    state().require_lowered();
    engine_name(id);
    knobs.clear();
  });
}

std::optional<Plan> Graph::get_plan() const {
  return state().is_finalized ? state().plan : std::nullopt;
}

Error Graph::get_workspace_size(int64_t& bytes) const {
  return guarded([&] { bytes = state().require_plan().get_workspace_size(); });
}

Error Graph::execute(const Handle& handle, const std::unordered_map<int64_t, void*>& variant_pack,
                     void* workspace) const {
  return guarded([&] {
    const Plan& plan = state().require_plan();
    std::vector<void*> pointers;
    for (const PlanArgument& argument : plan.get_arguments()) {
      const auto found = variant_pack.find(argument.uid);
      if (found == variant_pack.end()) {
        fail_invalid(describe(Slot{argument.uid, argument.name}),
                     " has no buffer in the variant pack");
      }
      pointers.push_back(found->second);
    }
    check_reachable(plan, pointers, workspace);
    throw_if_bad(plan.execute(handle, pointers, workspace));
  });
}

Error Graph::execute(const Handle& handle, const std::unordered_map<TensorPtr, void*>& variant_pack,
                     void* workspace) const {
  return guarded([&] {
    std::unordered_map<int64_t, void*> by_uid;
    for (const auto& [tensor, pointer] : variant_pack) {
      if (!tensor) fail_invalid("the variant pack has a null tensor as a key");
      if (!tensor->has_uid()) fail_invalid(describe(*tensor), " in the variant pack has no uid");
      if (!by_uid.emplace(tensor->get_uid(), pointer).second) {
        fail_invalid("the variant pack has two tensors with uid ", tensor->get_uid());
      }
    }
    throw_if_bad(execute(handle, by_uid, workspace));
  });
}

}  // namespace blockscale::graph
