// The part of an Lt library that both vendors have: its objects, and an MX product on the host.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string_view>
#include <vector>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace doubles {

// Both vendors number these alike.
enum Type {
  kF32 = 0,
  kF16 = 2,
  kI8 = 3,
  kBf16 = 14,
  kE4m3 = 28,
  kE5m2 = 29,
  kE2m3 = 31,
  kE3m2 = 32,
  kE2m1 = 33
};

inline std::atomic<int> live_objects = 0;

// A descriptor, a preference, or a column-major layout.
struct Object {
  int type = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t pitch = 0;
  std::map<int, uint64_t> attributes;

  uint64_t get(int attribute, uint64_t otherwise = 0) const {
    return attributes.contains(attribute) ? attributes.at(attribute) : otherwise;
  }
  const uint8_t* pointer(int attribute) const {
    return std::bit_cast<const uint8_t*>(get(attribute));
  }
};

inline int create(Object** place, Object object = {}) {
  *place = new Object(std::move(object));
  ++live_objects;
  return 0;
}

inline int destroy(Object* object) {
  delete object;
  --live_objects;
  return 0;
}

inline int set(Object* object, int attribute, const void* value, size_t bytes) {
  std::memcpy(&(object->attributes[attribute] = 0), value, bytes);
  return 0;
}

// The flaw that the test wants, from LT_DOUBLE_FLAW.
inline bool has_flaw(std::string_view name) {
  const char* flaw = std::getenv("LT_DOUBLE_FLAW");
  return flaw != nullptr && name == flaw;
}

inline int bits_of(int type) {
  if (type == kE2m3 || type == kE3m2) return 6;
  if (type == kF16 || type == kBf16) return 16;
  return type == kF32 ? 32 : (type == kE2m1 ? 4 : 8);
}

inline double element(const uint8_t* bytes, int type, int64_t index) {
  const int bits = bits_of(type);
  int code = 0;
  for (int bit = 0; bit < bits; ++bit)
    code |= (bytes[(index * bits + bit) / 8] >> (index * bits + bit) % 8 & 1) << bit;
  const int mantissa_bits = type == kE2m1 ? 1 : (type == kE4m3 || type == kE2m3 ? 3 : 2);
  const int exponent_bits = bits - 1 - mantissa_bits;
  const int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1);
  const int mantissa =
      (code & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  return (code >> (bits - 1) != 0 ? -1 : 1) *
         std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
}

// To nearest even, for a type with 16 bits.
inline uint16_t rounded(float value, int exponent_bits) {
  const int mantissa_bits = 15 - exponent_bits;
  const int bias = (1 << (exponent_bits - 1)) - 1;
  if (std::isnan(value)) return 0x7fff;
  const int exponent = std::clamp(std::ilogb(value), 1 - bias, bias + 1);
  const double code = std::nearbyint(std::ldexp(std::abs(value), mantissa_bits - exponent)) +
                      std::ldexp(exponent + bias - 1, mantissa_bits);
  const double infinity = (2 * bias + 1) << mantissa_bits;
  return static_cast<uint16_t>(static_cast<int>(std::min(code, infinity)) |
                               (std::signbit(value) ? 0x8000 : 0));
}

// `outer` counts m for the first operand, and n for the second.
struct Operand {
  const Object& layout;
  bool is_k_inner;
  const uint8_t* elements = nullptr;
  std::function<uint8_t(int64_t outer, int64_t block)> scale;

  int64_t outers() const { return is_k_inner ? layout.columns : layout.rows; }
  int64_t depth() const { return is_k_inner ? layout.rows : layout.columns; }

  std::vector<double> values() const {
    std::vector<double> all(outers() * depth());
    for (int64_t at = 0; at < std::ssize(all); ++at) {
      const int64_t outer = at / depth();
      const int64_t k = at % depth();
      const int byte = scale(outer, k / 32);
      const double factor =
          byte == 255 ? NAN : (byte == 0 && has_flaw("zero_scale") ? 0 : std::ldexp(1, byte - 127));
      all[at] = factor * element(elements, layout.type,
                                 is_k_inner ? k + outer * layout.pitch : outer + k * layout.pitch);
    }
    return all;
  }
};

// What both vendors ask of an MX product.
inline bool fits(const Operand& a, const Operand& b, const Object& c, const Object& d) {
  for (const Object* layout : {&a.layout, &b.layout, &c, &d}) {
    // No attribute but the batch's is ever set.
    if (!layout->attributes.empty() || layout->pitch < layout->rows) return false;
  }
  return bits_of(a.layout.type) <= 8 && bits_of(b.layout.type) <= 8 && bits_of(d.type) >= 16 &&
         c.type == d.type && a.outers() == d.rows && b.outers() == d.columns &&
         a.depth() == b.depth() && d.rows % 16 == 0 && d.columns % 16 == 0 && a.depth() % 128 == 0;
}

inline void multiply(const Operand& a, const Operand& b, const Object& d, uint8_t* results) {
  const std::vector<double> first = a.values();
  const std::vector<double> second = b.values();
  const int64_t depth = a.depth();
  const uint64_t kept_bits = has_flaw("short_sums") ? ~uint64_t{0} << 38 : ~uint64_t{0};
  for (int64_t at = 0; at < d.rows * d.columns; ++at) {
    const int64_t m = at % d.rows;
    const int64_t n = at / d.rows;
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      sum += first[m * depth + k] * second[n * depth + k];
      if (k % 32 == 31) sum = std::bit_cast<double>(std::bit_cast<uint64_t>(sum) & kept_bits);
    }
    const auto result = static_cast<float>(sum);
    const uint16_t narrow = rounded(result, d.type == kF16 ? 5 : 8);
    const int size = bits_of(d.type) / 8;
    std::memcpy(results + (m + n * d.pitch) * size,
                size == 4 ? static_cast<const void*>(&result) : &narrow, size);
  }
}

}  // namespace doubles

// NOLINTBEGIN(bugprone-macro-parentheses)
#define EXPORT_COMMON_FUNCTIONS(prefix)                                                            \
  EXPORTED int prefix##Create(void** handle) {                                                     \
    *handle = new std::atomic<void*>();                                                            \
    return 0;                                                                                      \
  }                                                                                                \
  EXPORTED int prefix##MatmulDescCreate(Object** place, int compute, int scale) {                  \
    return create(place, {compute, scale});                                                        \
  }                                                                                                \
  EXPORTED int prefix##MatrixLayoutCreate(Object** place, int type, int64_t rows, int64_t columns, \
                                          int64_t pitch) {                                         \
    return create(place, {type, rows, columns, pitch});                                            \
  }                                                                                                \
  EXPORTED int prefix##MatmulPreferenceCreate(Object** place) { return create(place); }            \
  EXPORTED int prefix##MatmulDescGetAttribute() { return -1; }                                     \
  EXPORT_METHODS(prefix##MatmulDesc)                                                               \
  EXPORT_METHODS(prefix##MatrixLayout)                                                             \
  EXPORT_METHODS(prefix##MatmulPreference)

#define EXPORT_METHODS(name)                                                        \
  EXPORTED int name##Destroy(Object* object) { return destroy(object); }            \
  EXPORTED int name##SetAttribute(Object* object, int attribute, const void* value, \
                                  size_t bytes) {                                   \
    return set(object, attribute, value, bytes);                                    \
  }
// NOLINTEND(bugprone-macro-parentheses)
