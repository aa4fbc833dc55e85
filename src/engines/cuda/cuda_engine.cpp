// Chooses the route for each problem.
#include "engines/cuda/cuda_engine.hpp"

#include "base/failure.hpp"
#include "engines/cuda/fold/route.hpp"
#include "engines/cuda/staged_output.hpp"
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
  return kernel_step(p, &MatmulProblem::c, 1, launch_general_matmul);
}
Step general_step(const GlobalScaleProblem& p) {
  return {"general", 0, [p](const Call& call) {
            launch(bind_buffers(p, call.buffers), static_cast<cudaStream_t>(call.stream));
          }};
}

}  // namespace

Answer plan_general(const Problem& problem, const Device& device) {
  if (device.kind != DeviceKind::CUDA)
    return Declined{"it needs a GPU, and the device is " + to_string(device)};
  return std::visit([](const auto& each) { return general_step(each); }, problem);
}

Answer plan(const Problem& problem, const Device& device) {
  const auto* matmul = std::get_if<MatmulProblem>(&problem);
  if (device.kind != DeviceKind::CUDA || matmul == nullptr) return plan_general(problem, device);
  const DeviceInfo info = device_info(device.index);
  Answer answer = fold::plan(*matmul, info);
  if (std::holds_alternative<Declined>(answer)) answer = plan_widened(*matmul, info);
  if (const auto* declined = std::get_if<Declined>(&answer)) {
    Step step = general_step(*matmul);
    step.route += concat(" (", declined->reason, ")");
    return step;
  }
  return answer;
}

}  // namespace blockscale::cuda
