// The library's limits, and arithmetic on sizes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "format/type_table.hpp"

namespace blockscale {

constexpr int kMaxRank = 8;
constexpr size_t kMaxNodes = 4096;
// Bounds a tensor's volume and the distance between any two of its elements, so that offsets in
// bits cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 48;

BLOCKSCALE_INLINE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

BLOCKSCALE_INLINE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Both give the largest int64_t on overflow, which then fails any limit.
constexpr int64_t saturating_multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? std::numeric_limits<int64_t>::max() : product;
}

constexpr int64_t saturating_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  return __builtin_add_overflow(a, b, &sum) ? std::numeric_limits<int64_t>::max() : sum;
}

// Hands out aligned regions of a block of memory that does not exist yet.
class RegionPlanner {
 public:
  static constexpr int64_t kAlignment = 256;

  int64_t reserve(int64_t bytes) {
    const int64_t offset = size_;
    size_ = saturating_add(size_, saturating_add(bytes, kAlignment - 1) / kAlignment * kAlignment);
    return offset;
  }
  int64_t size() const { return size_; }

 private:
  int64_t size_ = 0;
};

}  // namespace blockscale
