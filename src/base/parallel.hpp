#pragma once

#include <cstdint>
#include <functional>

namespace blockscale {

// Runs task(0) to task(count - 1), each once, on up to get_num_threads() threads. A task's first
// exception is rethrown here.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

// For its lifetime the thread rounds to nearest and keeps subnormals, whatever the host program
// chose: E8M0's smallest scale is an FP32 subnormal.
class DefaultFloatMode {
 public:
  DefaultFloatMode();
  ~DefaultFloatMode();
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  uint64_t saved_;
};

}  // namespace blockscale
