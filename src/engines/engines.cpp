#include <array>

#include "engines/cpu/cpu_engine.hpp"
#include "engines/cuda/cuda_engine.hpp"
#include "engines/engine.hpp"
#include "engines/lt/lt_engine.hpp"
#include "engines/reference/reference_engine.hpp"

namespace blockscale {
namespace {

// Host code cannot reach a GPU's memory, so there the general kernels stand as the reference.
Answer plan_reference(const Problem& problem, const Device& device) {
  return device.kind == DeviceKind::CPU ? reference::plan(problem)
                                        : cuda::plan_general(problem, device);
}

}  // namespace

std::span<const Engine> engines() {
  static constexpr std::array kEngines{
      Engine{"cublaslt", lt::plan_cublaslt},
      Engine{"hipblaslt", lt::plan_hipblaslt},
      Engine{"cuda", cuda::plan},
      Engine{"cpu", cpu::plan},
      Engine{"reference", plan_reference},
  };
  return kEngines;
}

}  // namespace blockscale
