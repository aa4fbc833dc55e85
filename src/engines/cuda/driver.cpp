#include "engines/cuda/driver.hpp"

#include "base/failure.hpp"
#include "engines/cuda/cuda_engine.hpp"

namespace blockscale {

int cuda_device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

namespace cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so that no later launch reports it again.
  fail(ErrorCode::CUDA_API_FAILED, "CUDA could not ", action, ": ", cudaGetErrorString(status));
}

DeviceInfo device_info(int device) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device), "describe the device");
    return value;
  };
  return {device,
          10 * attribute(cudaDevAttrComputeCapabilityMajor) +
              attribute(cudaDevAttrComputeCapabilityMinor),
          attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

std::string why_unusable(int device) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    return concat("no GPU with a driver for CUDA ", CUDART_VERSION / 1000, " was found (",
                  cudaGetErrorString(status), ")");
  }
  if (device < 0 || device >= count) return concat("the machine has ", count, " GPU(s)");
  const int capability = device_info(device).compute_capability;
  if (capability >= 80) return "";
  return concat("its compute capability is ", capability / 10, ".", capability % 10,
                "; 8.0 is the least supported");
}

int current_device() {
  int device = 0;
  return cudaGetDevice(&device) == cudaSuccess ? device : 0;
}

// Also set when it is already the current one: that is what gives a new thread its context.
DeviceScope::DeviceScope(int device) {
  const int current = current_device();
  check(cudaSetDevice(device), "select the device");
  if (current != device) previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

bool can_reach(const void* pointer) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "look a pointer up");
  if (attributes.type == cudaMemoryTypeDevice) return attributes.device == current_device();
  return attributes.type != cudaMemoryTypeUnregistered && attributes.devicePointer == pointer;
}

void* allocate(size_t bytes) {
  void* pointer = nullptr;
  check(cudaMalloc(&pointer, bytes), concat("allocate ", bytes, " bytes").c_str());
  return pointer;
}

void release(void* pointer) { cudaFree(pointer); }

void copy(void* destination, const void* source, size_t bytes, void* stream) {
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault,
                        static_cast<cudaStream_t>(stream)),
        "copy");
  synchronize(stream);
}

void synchronize(void* stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "finish the stream's work");
}

}  // namespace cuda
}  // namespace blockscale
