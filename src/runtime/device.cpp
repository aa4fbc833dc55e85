// Handles and buffers.
#include <cstdlib>
#include <cstring>

#include "base/failure.hpp"
#include "base/sizes.hpp"
#include "blockscale/buffer.hpp"
#include "blockscale/settings.hpp"
#include "runtime/device_scope.hpp"

namespace blockscale {
namespace {

bool is_cpu(const Handle& handle) { return handle.get_device().kind == DeviceKind::CPU; }

Error copy(const Handle& handle, void* destination, const void* source, size_t bytes, size_t room) {
  return guarded([&] {
    if (bytes > room) fail_invalid("cannot copy ", bytes, " bytes: the buffer holds ", room);
    if (bytes == 0) return;
    if (destination == nullptr || source == nullptr)
      fail_invalid("cannot copy: the host pointer is null");
    const DeviceScope scope(handle.get_device());
    if (is_cpu(handle)) {
      std::memcpy(destination, source, bytes);
    } else {
      runtime_of(handle.get_device().kind).copy(destination, source, bytes, handle.get_stream());
    }
  });
}

}  // namespace

std::string version() { return BLOCKSCALE_VERSION; }

std::string to_string(const Device& device) {
  if (device.kind == DeviceKind::CPU) return "cpu";
  return concat(device.kind == DeviceKind::HIP ? "hip:" : "cuda:", device.index);
}

void require_usable(const Device& device) {
  if (device.kind == DeviceKind::CPU) return;
  if (const std::string reason = runtime_of(device.kind).why_unusable(device.index);
      !reason.empty()) {
    fail(ErrorCode::INVALID_CUDA_DEVICE, "device ", to_string(device), " cannot be used: ", reason);
  }
}

Handle::Handle() {
  const GpuRuntime& cuda = runtime_of(DeviceKind::CUDA);
  const int index = cuda.current_device();
  if (cuda.why_unusable(index).empty()) device_ = {DeviceKind::CUDA, index};
}

Error Buffer::allocate(const Handle& handle, size_t bytes) {
  return guarded([&] {
    require_usable(handle.get_device());
    const DeviceScope scope(handle.get_device());
    if (is_cpu(handle)) {
      void* memory = nullptr;
      if (posix_memalign(&memory, RegionPlanner::kAlignment, bytes) != 0) {
        fail(ErrorCode::HIPDNN_BACKEND_ERROR, "out of host memory for ", bytes, " bytes");
      }
      memory_ = {memory, std::free};
    } else {
      const GpuRuntime& runtime = runtime_of(handle.get_device().kind);
      memory_ = {runtime.allocate(bytes), runtime.release};
    }
    handle_ = handle;
    size_ = bytes;
  });
}

Error Buffer::copy_from_host(const void* source, size_t bytes) {
  return copy(handle_, data(), source, bytes, size());
}

Error Buffer::copy_to_host(void* destination, size_t bytes) const {
  return copy(handle_, destination, data(), bytes, size());
}

Error synchronize(const Handle& handle) {
  return guarded([&] {
    const DeviceScope scope(handle.get_device());
    if (!is_cpu(handle)) runtime_of(handle.get_device().kind).synchronize(handle.get_stream());
  });
}

}  // namespace blockscale
