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

namespace {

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

void synchronize(void* stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "finish the stream's work");
}

void copy(void* destination, const void* source, size_t bytes, void* stream) {
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault,
                        static_cast<cudaStream_t>(stream)),
        "copy");
  synchronize(stream);
}

void* create_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return stream;
}

int exchange_capture_mode(int number) {
  auto mode = static_cast<cudaStreamCaptureMode>(number);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

}  // namespace

const GpuRuntime& runtime() {
  static constexpr GpuRuntime kRuntime{
      .why_unusable = why_unusable,
      .current_device = current_device,
      .set_device = [](int device) { check(cudaSetDevice(device), "select the device"); },
      .can_reach = can_reach,
      .allocate = allocate,
      .release = [](void* pointer) { cudaFree(pointer); },
      .copy = copy,
      .synchronize = synchronize,
      .create_stream = create_stream,
      .relax_capture = [] { return exchange_capture_mode(cudaStreamCaptureModeRelaxed); },
      .restore_capture = [](int mode) { exchange_capture_mode(mode); },
  };
  return kRuntime;
}

}  // namespace cuda
}  // namespace blockscale
