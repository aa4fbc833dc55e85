// What the library needs of a GPU's runtime, whoever made it.
#pragma once

#include <cstddef>
#include <string>

#include "blockscale/handle.hpp"

namespace blockscale {

// Those that can fail throw Failure. Memory and streams are the current device's.
struct GpuRuntime {
  std::string (*why_unusable)(int device);  // Empty if it can be used.
  int (*current_device)();
  void (*set_device)(int device);
  bool (*can_reach)(const void* pointer);
  void* (*allocate)(size_t bytes);
  void (*release)(void* pointer);
  // It returns when the copy is done.
  void (*copy)(void* destination, const void* source, size_t bytes, void* stream);
  void (*synchronize)(void* stream);
  void* (*create_stream)();
  // Lets the thread allocate while a graph is captured, and returns the mode to restore.
  int (*relax_capture)();
  void (*restore_capture)(int mode);
};

// Not for the CPU.
const GpuRuntime& runtime_of(DeviceKind kind);

// Makes a GPU current for the calling thread, and restores the previous one.
class GpuScope {
 public:
  explicit GpuScope(const Device& device);
  ~GpuScope();
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;

 private:
  const GpuRuntime& runtime_;
  int previous_ = -1;
};

// For set-up that allocates, which would otherwise spoil a capture anywhere in the process.
class OutsideCapture {
 public:
  explicit OutsideCapture(DeviceKind kind)
      : runtime_(runtime_of(kind)), mode_(runtime_.relax_capture()) {}
  ~OutsideCapture() { runtime_.restore_capture(mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  const GpuRuntime& runtime_;
  int mode_;
};

}  // namespace blockscale
