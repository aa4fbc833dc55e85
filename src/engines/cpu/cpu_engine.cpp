#include "engines/cpu/cpu_engine.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include "base/failure.hpp"
#include "engines/cpu/elementwise.hpp"
#include "engines/cpu/matmul.hpp"
#include "engines/cpu/route.hpp"

namespace blockscale::cpu {
namespace {

// The best instruction set that BLOCKSCALE_CPU_ISA allows.
const Kernels& choose_kernels() {
  const std::vector<std::string_view> best_first{"amx",    "avx512_bf16", "avx512_vnni",
                                                 "avx512", "avx2",        "portable"};
  const char* setting = std::getenv("BLOCKSCALE_CPU_ISA");
  if (setting == nullptr || *setting == '\0') return available_kernels().front();
  const auto cap = std::ranges::find(best_first, setting);
  if (cap == best_first.end()) {
    fail_invalid("BLOCKSCALE_CPU_ISA is '", setting, "'; expected one of ", best_first);
  }
  return *std::ranges::find_if(available_kernels(), [&](const Kernels& kernels) {
    return std::ranges::find(best_first, kernels.name) >= cap;
  });
}

}  // namespace

Answer plan(const Problem& problem, const Device& device) {
  if (device.kind != DeviceKind::CPU) {
    return Declined{"it needs host memory, and the device is " + to_string(device)};
  }
  const Kernels& kernels = choose_kernels();
  std::string route(kernels.name);
  const auto* matmul = std::get_if<MatmulProblem>(&problem);
  if (matmul != nullptr) {
    route += ", " + describe(choose_route(*matmul, kernels, matmul->m()));
  }
  Step step = std::visit(
      [&](const auto& each) {
        return host_step(route, each, [&kernels](const auto& bound) { run(bound, kernels); });
      },
      problem);
  step.quantizes_output = matmul != nullptr && matmul->c_target.is_present();
  return step;
}

}  // namespace blockscale::cpu
