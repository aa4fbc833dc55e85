#include "engines/hip/hip_runtime.hpp"

#include <cstdlib>

#include "base/failure.hpp"
#include "base/shared_library.hpp"
#include "engines/hip/abi.hpp"

namespace blockscale {
namespace hip {
namespace {

// Under their names less the prefix.
struct Functions {
  const char* (*GetErrorString)(int error);
  int (*GetLastError)();
  int (*GetDeviceCount)(int* count);
  int (*GetDevice)(int* device);
  int (*SetDevice)(int device);
  int (*Malloc)(void** pointer, size_t bytes);
  int (*Free)(void* pointer);
  int (*MemcpyAsync)(void* destination, const void* source, size_t bytes, int kind, void* stream);
  int (*StreamCreateWithFlags)(void** stream, unsigned flags);
  int (*StreamGetDevice)(void* stream, int* device);
  int (*StreamSynchronize)(void* stream);
  int (*ThreadExchangeStreamCaptureMode)(int* mode);

  std::string failure;
};

Functions load() {
  SharedLibrary file(library_candidates("BLOCKSCALE_HIP_RUNTIME", "libamdhip64.so", {".7", ""}));
  Functions api{};
#define BLOCKSCALE_BIND(name) file.bind(api.name, "hip" #name)
  BLOCKSCALE_BIND(GetErrorString);
  BLOCKSCALE_BIND(GetLastError);
  BLOCKSCALE_BIND(GetDeviceCount);
  BLOCKSCALE_BIND(GetDevice);
  BLOCKSCALE_BIND(SetDevice);
  BLOCKSCALE_BIND(Malloc);
  BLOCKSCALE_BIND(Free);
  BLOCKSCALE_BIND(MemcpyAsync);
  BLOCKSCALE_BIND(StreamCreateWithFlags);
  BLOCKSCALE_BIND(StreamGetDevice);
  BLOCKSCALE_BIND(StreamSynchronize);
  BLOCKSCALE_BIND(ThreadExchangeStreamCaptureMode);
#undef BLOCKSCALE_BIND
  if (!file.failure().empty()) api.failure = "the HIP runtime did not load: " + file.failure();
  return api;
}

const Functions& api() {
  // Never destroyed, since buffers in static storage are released through it.
  static const Functions* const functions = new Functions(load());
  return *functions;
}

void check(int error, const char* action) {
  if (error == 0) return;
  api().GetLastError();  // Reported here, so that the host does not meet it again.
  fail(ErrorCode::HIPDNN_BACKEND_ERROR, "HIP could not ", action, ": ",
       api().GetErrorString(error));
}

std::string why_unusable(int device) {
  if (!api().failure.empty()) return api().failure;
  const int count = hip_device_count();
  return device >= 0 && device < count ? "" : concat("the machine has ", count, " AMD GPU(s)");
}

int current_device() {
  int device = 0;
  return api().failure.empty() && api().GetDevice(&device) == 0 ? device : 0;
}

void synchronize(void* stream) {
  check(api().StreamSynchronize(stream), "finish the stream's work");
}

int exchange_capture_mode(int mode) {
  api().ThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

}  // namespace

std::vector<std::string> library_candidates(const char* variable, const std::string& name,
                                            const std::vector<std::string>& versions) {
  if (const char* path = std::getenv(variable); path != nullptr && *path != '\0') return {path};
  const char* root = std::getenv("ROCM_PATH");
  std::vector<std::string> candidates;
  // A bare name also finds a copy that the process has loaded, as hipDNN does.
  for (const std::string& folder : {std::string(), concat(root ? root : "/opt/rocm", "/lib/")}) {
    for (const std::string& version : versions) candidates.push_back(concat(folder, name, version));
  }
  return candidates;
}

const GpuRuntime& runtime() {
  static constexpr GpuRuntime kRuntime{
      .why_unusable = why_unusable,
      .current_device = current_device,
      .set_device =
          [](int device) {
            if (!api().failure.empty()) fail(ErrorCode::HIPDNN_BACKEND_ERROR, api().failure);
            check(api().SetDevice(device), "select the device");
          },
      // The layout of HIP's pointer attributes differs between its releases.
      .can_reach = [](const void*) { return true; },
      .allocate =
          [](size_t bytes) {
            void* pointer = nullptr;
            check(api().Malloc(&pointer, bytes), concat("allocate ", bytes, " bytes").c_str());
            return pointer;
          },
      .release = [](void* pointer) { api().Free(pointer); },
      .copy =
          [](void* destination, const void* source, size_t bytes, void* stream) {
            check(api().MemcpyAsync(destination, source, bytes, kMemcpyDefault, stream), "copy");
            synchronize(stream);
          },
      .synchronize = synchronize,
      .create_stream =
          [] {
            void* stream = nullptr;
            check(api().StreamCreateWithFlags(&stream, kStreamNonBlocking), "create a stream");
            return stream;
          },
      .relax_capture = [] { return exchange_capture_mode(kCaptureModeRelaxed); },
      .restore_capture = [](int mode) { exchange_capture_mode(mode); },
  };
  return kRuntime;
}

}  // namespace hip

int hip_device_count() {
  int count = 0;
  return hip::api().failure.empty() && hip::api().GetDeviceCount(&count) == 0 ? count : 0;
}

Handle Handle::for_hip_stream(void* stream) {
  int device = hip::current_device();
  if (stream != nullptr && hip::api().failure.empty() &&
      hip::api().StreamGetDevice(stream, &device) != 0)
    device = -1;
  return Handle::hip(device, stream);
}

}  // namespace blockscale
