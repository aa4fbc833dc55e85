// Chooses the route for each problem.
#include "engines/cuda/cuda_engine.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/failure.hpp"
#include "engines/cuda/convert/route.hpp"
#include "engines/cuda/fold/route.hpp"
#include "engines/cuda/fused/launchers.hpp"
#include "engines/cuda/fused/route.hpp"
#include "engines/cuda/route_choice.hpp"
#include "engines/cuda/separate_epilogue.hpp"
#include "engines/cuda/staged_output.hpp"
#include "engines/cuda/tiled/routes.hpp"
#include "engines/cuda/widened_route.hpp"

namespace blockscale::cuda {
namespace {

// `output` is the member that the kernel writes, in runs of `run` columns.
template <class SomeProblem>
Step kernel_step(const SomeProblem& problem, View SomeProblem::* output, int64_t run,
                 void (*launch_kernel)(const SomeProblem&, int, cudaStream_t)) {
  RegionPlanner scratch;
  const StagedOutput staged(problem.shape, problem.*output, run, scratch);
  return {"general", scratch.size(), [=](const Call& call) {
            auto* stream = static_cast<cudaStream_t>(call.stream);
            SomeProblem bound = bind_buffers(problem, call.buffers);
            staged.write(bound.*output, call.scratch, stream,
                         [&](int bits) { launch_kernel(bound, bits, stream); });
          }};
}

Step general_step(const DequantizeProblem& p) {
  return kernel_step(p, &DequantizeProblem::y, kChunk, launch);
}
Step general_step(const QuantizeProblem& p) {
  return kernel_step(p, &QuantizeProblem::y, p.block_size(), launch);
}
Step general_step(const PointwiseProblem& p) {
  return kernel_step(p, &PointwiseProblem::out, kChunk, launch);
}
Step general_step(const MatmulProblem& p) {
  const auto bare = [](const MatmulProblem& sums) {
    return kernel_step(sums, &MatmulProblem::c, 1, launch_general_matmul);
  };
  return p.epilogue.is_present ? std::get<Step>(plan_with_separate_epilogue(p, bare)) : bare(p);
}
Step general_step(const GlobalScaleProblem& p) {
  return {"general", 0, [p](const Call& call) {
            launch(bind_buffers(p, call.buffers), static_cast<cudaStream_t>(call.stream));
          }};
}

constexpr std::string_view kPortable = "fused_portable";

// The route that BLOCKSCALE_CUDA_ROUTE wants tried first, if any.
std::string_view route_setting() {
  const std::vector<std::string_view> names{"fold",  "fused",   kPortable,  "direct",
                                            "tiled", "widened", "unaligned"};
  const char* setting = std::getenv("BLOCKSCALE_CUDA_ROUTE");
  if (setting == nullptr || *setting == '\0') return "";
  const auto found = std::ranges::find(names, setting);
  if (found == names.end())
    fail_invalid("BLOCKSCALE_CUDA_ROUTE is '", setting, "'; expected one of ", names);
  return *found;
}

std::string_view name_of(RouteKind route) {
  if (route == RouteKind::kDirect) return "direct";
  if (route == RouteKind::kTiled) return "tiled";
  if (route == RouteKind::kUnaligned) return "unaligned";
  return route == RouteKind::kFold ? "fold" : (route == RouteKind::kWidened ? "widened" : "fused");
}

Answer plan_route(RouteKind route, const MatmulProblem& problem, const DeviceInfo& device,
                  bool uses_wgmma) {
  switch (route) {
    case RouteKind::kFold:
      return fold::plan(problem, device);
    case RouteKind::kFused:
      return fused::plan(problem, device, uses_wgmma);
    case RouteKind::kFusedSwapped:
      if (problem.epilogue.is_gated()) return Declined{"a gate pairs columns, not rows"};
      return fused::plan(with_operands_swapped(problem), device, uses_wgmma);
    case RouteKind::kDirect:
      return tiled::plan_direct(problem, device);
    case RouteKind::kTiled:
      return tiled::plan_widened(problem, device);
    default:
      return plan_widened(problem, device, route == RouteKind::kWidened);
  }
}

Step tuned_step(const MatmulProblem& problem, const Device& device) {
  DeviceInfo info = device_info(device.index);
  if (info.compute_capability == kHopper) fused::count_clusters(info);
  const std::string_view setting = route_setting();
  std::vector<RouteEstimate> routes = rank_routes(problem, info);
  std::ranges::stable_partition(
      routes, [&](const RouteEstimate& route) { return setting.starts_with(name_of(route.kind)); });
  const bool uses_wgmma = info.compute_capability == kHopper && setting != kPortable;
  std::string reason;
  for (const RouteEstimate& route : routes) {
    const auto plan_it = [&](const MatmulProblem& each) {
      return plan_route(route.kind, each, info, uses_wgmma);
    };
    Answer answer = plan_it(problem);
    if (std::holds_alternative<Declined>(answer) && problem.epilogue.is_present)
      answer = plan_with_separate_epilogue(problem, plan_it);
    if (Step* step = std::get_if<Step>(&answer)) return std::move(*step);
    // cuBLASLt's route takes the most, so its reason says the most.
    if (reason.empty() || route.kind == RouteKind::kWidened)
      reason = std::get<Declined>(answer).reason;
  }
  Step step = general_step(problem);
  step.route += concat(" (", reason.empty() ? "it is too large for the other routes" : reason, ")");
  return step;
}

template <class SomeProblem>
Step tuned_step(const SomeProblem& problem, const Device&) {
  std::optional<Step> step = convert::plan(problem);
  return step ? std::move(*step) : general_step(problem);
}

}  // namespace

Answer plan_general(const Problem& problem, const Device& device) {
  if (device.kind != DeviceKind::CUDA)
    return Declined{"it needs an NVIDIA GPU, and the device is " + to_string(device)};
  return std::visit([](const auto& each) { return general_step(each); }, problem);
}

Answer plan(const Problem& problem, const Device& device) {
  if (device.kind != DeviceKind::CUDA) return plan_general(problem, device);
  return std::visit([&](const auto& each) { return tuned_step(each, device); }, problem);
}

}  // namespace blockscale::cuda
