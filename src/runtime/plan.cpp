#include "base/failure.hpp"
#include "runtime/argument_checks.hpp"
#include "runtime/device_scope.hpp"
#include "runtime/plan_state.hpp"

namespace blockscale {

const Device& Plan::get_device() const { return state_->device; }
const std::string& Plan::get_engine() const { return state_->engine; }
const std::vector<DeclinedEngine>& Plan::get_declined_engines() const { return state_->declined; }
int64_t Plan::get_workspace_size() const { return state_->workspace_bytes; }
const std::vector<PlanArgument>& Plan::get_arguments() const { return state_->arguments; }

std::vector<std::string> Plan::get_steps() const {
  std::vector<std::string> steps;
  for (size_t at = 0; at < state_->steps.size(); ++at) {
    const auto kind =
        std::visit([](const auto& problem) { return problem.kName; }, state_->program.problems[at]);
    steps.push_back(concat(kind, ": ", state_->steps[at].route));
  }
  return steps;
}

Error Plan::execute(const Handle& handle, std::span<void* const> pointers, void* workspace) const {
  return guarded([&] {
    const State& plan = *state_;
    if (handle.get_device() != plan.device) {
      fail_invalid("the plan was built for ", to_string(plan.device), " but the handle is on ",
                   to_string(handle.get_device()));
    }
    check_arguments(plan, pointers, workspace);

    auto* aligned = static_cast<uint8_t*>(workspace);
    if (plan.workspace_bytes > 0)
      aligned += -reinterpret_cast<uintptr_t>(workspace) % RegionPlanner::kAlignment;
    std::vector<void*> buffers(plan.program.slots.size());
    for (size_t slot = 0; slot < buffers.size(); ++slot)
      buffers[slot] = aligned + plan.workspace_offsets[slot];
    for (size_t at = 0; at < pointers.size(); ++at) buffers[plan.argument_slots[at]] = pointers[at];

    const DeviceScope scope(plan.device);
    const Call call{buffers.data(), aligned + plan.scratch_offset, handle.get_stream()};
    for (const Step& step : plan.steps) step.run(call);
  });
}

}  // namespace blockscale
