// The loops around a microkernel: blocks of K, packing, and strips. Each thread has its buffers.
#pragma once

#include <vector>

#include "engines/cpu/tile_sums.hpp"

namespace blockscale::cpu {

// One cache line. It is added to pitches so that rows fall into different cache sets.
constexpr int kLineWords = 16;
// Microkernels and transposing may touch rows and columns up to a multiple of this.
constexpr int kPadding = 32;

// Grows to the largest tile that its thread has met.
template <class Item>
class ThreadBuffer {
 public:
  Item* reserve(int64_t count) {
    if (std::ssize(items_) < count + kLineWords) items_.resize(count + kLineWords);
    const size_t past_line = reinterpret_cast<uintptr_t>(items_.data()) / 4 % kLineWords;
    return items_.data() + (kLineWords - past_line);
  }

 private:
  std::vector<Item> items_;
};

// A tile's rows of one operand, over its part of K.
struct Side {
  PackJob job;
  bool runs_along_k;
  bool is_decoded;
  bool defers_scales = false;  // See late_scales.hpp.
};

// Both return false, leaving the sums undefined, if a value does not fit the kernel's type.
// sums[row of strips][row of panels]:
bool multiply_panels(const Kernels& kernels, const Microkernel& kernel, const Side& strips,
                     const Side& panels, const Sums& sums);
// The same, or with `is_turned` the other way round:
bool multiply_streamed(const Kernels& kernels, const Microkernel& kernel, const Side& decoded,
                       const Side& packed, const Sums& sums, bool is_turned);

}  // namespace blockscale::cpu
