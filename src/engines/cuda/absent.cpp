// A build without the CUDA toolkit: there are no devices, and every request says why.
#include "base/failure.hpp"
#include "engines/cuda/cuda_engine.hpp"

namespace blockscale {

int cuda_device_count() { return 0; }

namespace cuda {
namespace {

constexpr const char* kReason = "this build of blockscale has no CUDA support";

[[noreturn]] void refuse() { fail(ErrorCode::INVALID_CUDA_DEVICE, kReason); }

}  // namespace

Answer plan(const Problem& /*problem*/, const Device& /*device*/) { return Declined{kReason}; }
Answer plan_general(const Problem& problem, const Device& device) { return plan(problem, device); }
std::string why_unusable(int /*device*/) { return kReason; }
int current_device() { return 0; }
DeviceScope::DeviceScope(int /*device*/) { refuse(); }
DeviceScope::~DeviceScope() = default;
bool can_reach(const void* /*pointer*/) { return false; }
void* allocate(size_t /*bytes*/) { refuse(); }
void release(void* /*pointer*/) {}
void copy(void* /*destination*/, const void* /*source*/, size_t /*bytes*/, void* /*stream*/) {
  refuse();
}
void synchronize(void* /*stream*/) { refuse(); }
bool uses_fold_table(int, DataType, int64_t, int64_t) { return false; }
void fold_weights(DataType, int64_t, int64_t, void*, void*, void*, void*) { refuse(); }

}  // namespace cuda
}  // namespace blockscale
