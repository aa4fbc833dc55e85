#pragma once

#include <cstdint>

#include "base/sizes.hpp"

namespace blockscale::cuda {

// Divides in three instructions, where a GPU's integer division takes twenty or more.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : inverse_(1 / static_cast<double>(value)) {}

  // Exact below 2^50: the half keeps the product further from an integer than its roundings reach.
  template <class Integer>
  BLOCKSCALE_INLINE Integer quotient_of(Integer dividend) const {
    return static_cast<Integer>((static_cast<double>(dividend) + 0.5) * inverse_);
  }

 private:
  double inverse_ = 1;
};

}  // namespace blockscale::cuda
