// A build without the CUDA toolkit: there are no devices, and every request says why.
#include "base/failure.hpp"
#include "engines/cuda/cuda_engine.hpp"
#include "engines/lt/library.hpp"

namespace blockscale {

int cuda_device_count() { return 0; }

namespace cuda {
namespace {

constexpr const char* kReason = "this build of blockscale has no CUDA support";

[[noreturn]] void refuse() { fail(ErrorCode::INVALID_CUDA_DEVICE, kReason); }

}  // namespace

Answer plan(const Problem& /*problem*/, const Device& /*device*/) { return Declined{kReason}; }
Answer plan_general(const Problem& problem, const Device& device) { return plan(problem, device); }

// Nothing else is called for a device that cannot be used or selected.
const GpuRuntime& runtime() {
  static constexpr GpuRuntime kRuntime{.why_unusable = [](int) { return std::string(kReason); },
                                       .current_device = [] { return 0; },
                                       .set_device = [](int) { refuse(); }};
  return kRuntime;
}

bool uses_fold_table(int, DataType, int64_t, int64_t) { return false; }
void fold_weights(DataType, int64_t, int64_t, void*, void*, void*, void*) { refuse(); }

}  // namespace cuda

const lt::Library& lt::cublaslt() { cuda::refuse(); }

}  // namespace blockscale
