#include "engines/lt/lt_engine.hpp"

#include "base/failure.hpp"
#include "engines/lt/known_answer.hpp"
#include "engines/lt/native_route.hpp"
#include "engines/lt/rules.hpp"

namespace blockscale::lt {
namespace {

// The rules, the device, the vendor's heuristic and the known answers must each agree, in turn.
Answer plan(const Problem& problem, const Device& device, DeviceKind vendor,
            const Library& (*open_library)()) {
  if (std::string reason = why_not_native(problem, vendor); !reason.empty())
    return Declined{std::move(reason)};
  if (device.kind != vendor) {
    return Declined{concat("its rules allow the graph, but it needs an ",
                           vendor == DeviceKind::HIP ? "AMD" : "NVIDIA", " GPU, and the device is ",
                           to_string(device))};
  }
  const Library& library = open_library();
  if (!library.failure().empty()) return Declined{library.failure()};
  const auto& matmul = std::get<MatmulProblem>(problem);
  try {
    Step step = plan_native(library, matmul, device.index);
    if (const std::string reason = why_untrusted(library, matmul, device); !reason.empty())
      return Declined{concat(library.name(), " has a kernel, but ", reason)};
    return step;
  } catch (const Failure& failure) {
    // Releases without MX scales refuse them with various statuses, and other engines may remain.
    return Declined{failure.what()};
  }
}

}  // namespace

Answer plan_cublaslt(const Problem& problem, const Device& device) {
  return plan(problem, device, DeviceKind::CUDA, cublaslt);
}

Answer plan_hipblaslt(const Problem& problem, const Device& device) {
  return plan(problem, device, DeviceKind::HIP, hipblaslt);
}

}  // namespace blockscale::lt
