#include "base/failure.hpp"
#include "runtime/argument_checks.hpp"
#include "runtime/device_scope.hpp"
#include "runtime/plan_state.hpp"

namespace blockscale {
namespace {

size_t bytes_to_alignment(const void* workspace) {
  return -reinterpret_cast<uintptr_t>(workspace) % RegionPlanner::kAlignment;
}

void check_handle(const Plan::State& plan, const Handle& handle) {
  if (handle.get_device() == plan.device) return;
  fail_invalid("the plan was built for ", to_string(plan.device), " but the handle is on ",
               to_string(handle.get_device()));
}

}  // namespace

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
    check_handle(plan, handle);
    check_arguments(plan, pointers, workspace);

    auto* aligned = static_cast<uint8_t*>(workspace);
    if (plan.workspace_bytes > 0) aligned += bytes_to_alignment(workspace);
    std::vector<void*> buffers(plan.program.slots.size());
    for (size_t slot = 0; slot < buffers.size(); ++slot)
      buffers[slot] = aligned + plan.workspace_offsets[slot];
    for (size_t at = 0; at < pointers.size(); ++at) buffers[plan.argument_slots[at]] = pointers[at];

    const DeviceScope scope(plan.device);
    Call call{buffers.data(), aligned + plan.scratch_offset, handle.get_stream(),
              reinterpret_cast<Tally*>(aligned)};
    for (const Step& step : plan.steps) {
      step.run(call);
      call.tallies += step.tally_count;
    }
  });
}

Error Plan::get_fast_share(const Handle& handle, const void* workspace, double& share) const {
  return guarded([&] {
    check_handle(*state_, handle);
    std::vector<Tally> tallies(state_->tally_count);
    if (!tallies.empty()) {
      if (workspace == nullptr) fail_invalid("the workspace is null");
      const DeviceScope scope(state_->device);
      runtime_of(state_->device.kind)
          .copy(tallies.data(),
                static_cast<const uint8_t*>(workspace) + bytes_to_alignment(workspace),
                tallies.size() * sizeof(Tally), handle.get_stream());
    }
    Tally total;
    for (const Tally& tally : tallies) total = {total.fast + tally.fast, total.all + tally.all};
    share = total.all == 0 ? 1 : static_cast<double>(total.fast) / static_cast<double>(total.all);
  });
}

}  // namespace blockscale
