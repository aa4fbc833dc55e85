// The types of hipDNN's engine plugin interface, so that the plugin builds without ROCm. They are
// those of projects/hipdnn in ROCm/rocm-libraries: plugin_sdk's PluginApiDataTypes.h at
// 0c8daa761f31, and data_sdk's CallbackTypes.h at aee871bc9988. The functions in plugin.cpp follow
// PluginApi.h at 00f73948a5a4 and EnginePluginApi.h at 0574176a6216.
#pragma once

#include <cstddef>
#include <cstdint>

namespace blockscale::plugin {

enum class Status : int {
  kSuccess = 0,
  kBadParam = 1,
  kInvalidValue = 2,
  kInternalError = 3,
  kAllocFailed = 4,
  kNotApplicable = 5,
};

constexpr int kEnginePluginType = 1;
constexpr size_t kMostErrorBytes = 2048;

enum class Severity : int { kInfo = 0, kWarning = 1, kError = 2, kFatal = 3, kOff = 4 };
using LogCallback = void (*)(Severity severity, const char* message);

struct ConstData {
  const void* pointer;
  size_t size;
};

struct DeviceBuffer {
  int64_t uid;
  void* pointer;
};

}  // namespace blockscale::plugin
