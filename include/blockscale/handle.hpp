#pragma once

#include <string>

#include "blockscale/export.hpp"

namespace blockscale {

enum class DeviceKind { CPU, CUDA, HIP };

struct Device {
  DeviceKind kind = DeviceKind::CPU;
  int index = 0;

  bool operator==(const Device&) const = default;
};

// "cpu", "cuda:<index>" or "hip:<index>".
BLOCKSCALE_API std::string to_string(const Device& device);

// 0 with no GPU, with no driver, and in a build without CUDA.
BLOCKSCALE_API int cuda_device_count();
// AMD's GPUs, on which only the hipblaslt engine runs. 0 without ROCm.
BLOCKSCALE_API int hip_device_count();

// A device and a stream. It owns neither, and is cheap to copy.
class Handle {
 public:
  // The calling thread's current NVIDIA GPU and its default stream, or else the CPU.
  BLOCKSCALE_API Handle();
  explicit Handle(Device device, void* stream = nullptr) : device_(device), stream_(stream) {}

  static Handle cpu() { return Handle(Device{}); }
  // `stream` is a cudaStream_t.
  static Handle cuda(int index = 0, void* stream = nullptr) {
    return Handle({DeviceKind::CUDA, index}, stream);
  }
  // `stream` is a hipStream_t.
  static Handle hip(int index = 0, void* stream = nullptr) {
    return Handle({DeviceKind::HIP, index}, stream);
  }
  // On the stream's own GPU; for null, on the calling thread's current one.
  BLOCKSCALE_API static Handle for_hip_stream(void* stream);

  const Device& get_device() const { return device_; }
  void* get_stream() const { return stream_; }
  Handle& set_stream(void* stream) {
    stream_ = stream;
    return *this;
  }

 private:
  Device device_;
  void* stream_ = nullptr;
};

}  // namespace blockscale
