#pragma once

#include "engines/lt/library.hpp"

namespace blockscale::lt {

// Owns the vendor's matmul descriptor, which computes in FP32. Scale pointers live in the
// descriptor, so a plan keeps one that has none, and each call sets its own on a clone.
class MatmulDescriptor {
 public:
  struct Config {
    bool transposes_a = false;
    bool transposes_b = false;
    bool has_block_scales = false;  // E8M0, for each 32 of K.
    bool has_device_factors = false;

    bool operator==(const Config&) const = default;
  };

  MatmulDescriptor(const Library& library, const Config& config);

  // An independent descriptor with this configuration and these scales, which are on the device.
  MatmulDescriptor clone_with_scales(const void* a, const void* b) const;

  const Config& config() const { return config_; }
  void* get() const { return descriptor_.get(); }

 private:
  template <class Value>
  void set(int attribute, Value value);

  const Library* library_;
  Config config_;
  Object descriptor_{nullptr, nullptr};
};

}  // namespace blockscale::lt
