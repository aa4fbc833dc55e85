#pragma once

#include <cstddef>
#include <memory>

#include "blockscale/error.hpp"
#include "blockscale/handle.hpp"

namespace blockscale {

// Memory on a handle's device, for programs that serve CPU and GPU alike. Plans take any pointer;
// they do not need this class.
class BLOCKSCALE_API Buffer {
 public:
  // Replaces the contents by `bytes` uninitialised bytes, aligned to 256.
  Error allocate(const Handle& handle, size_t bytes);

  // Both copy on the handle's stream, and return when the copy is done.
  Error copy_from_host(const void* source, size_t bytes);
  Error copy_to_host(void* destination, size_t bytes) const;

  void* data() const { return memory_.get(); }
  size_t size() const { return memory_ ? size_ : 0; }

 private:
  Handle handle_ = Handle::cpu();
  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, nullptr};
  size_t size_ = 0;
};

// Waits for the work on the handle's stream. CPU plans finish before they return.
BLOCKSCALE_API Error synchronize(const Handle& handle);

}  // namespace blockscale
