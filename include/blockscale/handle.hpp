#pragma once

#include <string>

#include "blockscale/export.hpp"

namespace blockscale {

enum class DeviceKind { CPU, CUDA };

struct Device {
  DeviceKind kind = DeviceKind::CPU;
  int index = 0;

  bool operator==(const Device&) const = default;
};

// "cpu" or "cuda:<index>".
BLOCKSCALE_API std::string to_string(const Device& device);

// 0 with no GPU, with no driver, and in a build without CUDA.
BLOCKSCALE_API int cuda_device_count();

// A device and a stream. It owns neither, and is cheap to copy.
class Handle {
 public:
  // The calling thread's current GPU and its default stream; the CPU where there is no usable GPU.
  BLOCKSCALE_API Handle();
  explicit Handle(Device device, void* stream = nullptr) : device_(device), stream_(stream) {}

  static Handle cpu() { return Handle(Device{}); }
  // `stream` is a cudaStream_t.
  static Handle cuda(int index = 0, void* stream = nullptr) {
    return Handle({DeviceKind::CUDA, index}, stream);
  }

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
