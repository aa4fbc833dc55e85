// Where codes lie in memory. Element e of a w-bit type holds bits [e * w, e * w + w) of a stream
// that fills each byte from its lowest bit. Offsets may be negative.
#pragma once

#include <cstdint>
#include <cstring>

#include "format/type_table.hpp"

namespace blockscale {

// The byte that holds an element's first bit, and the one after that which holds its last.
BLOCKSCALE_INLINE constexpr int64_t first_byte(int64_t element, int bits) {
  return (element * bits) >> 3;
}
BLOCKSCALE_INLINE constexpr int64_t end_byte(int64_t element, int bits) {
  return (element * bits + bits + 7) >> 3;
}

// GPU buffers are aligned to their element; host buffers need not be.
template <class Word>
BLOCKSCALE_INLINE Word load_word(const uint8_t* at) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const Word*>(at);
#else
  Word word;
  std::memcpy(&word, at, sizeof word);
  return word;
#endif
}

template <class Word>
BLOCKSCALE_INLINE void store_word(uint8_t* at, Word word) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<Word*>(at) = word;
#else
  std::memcpy(at, &word, sizeof word);
#endif
}

BLOCKSCALE_INLINE uint32_t load_code(const uint8_t* base, int64_t element, int bits) {
  if (bits == 8) return base[element];
  if (bits == 16) return load_word<uint16_t>(base + element * 2);
  if (bits == 32) return load_word<uint32_t>(base + element * 4);
  const uint8_t* at = base + first_byte(element, bits);
  const int shift = static_cast<int>((element * bits) & 7);
  const uint32_t window = shift + bits > 8 ? at[0] | (uint32_t{at[1]} << 8) : at[0];
  return (window >> shift) & ((1U << bits) - 1);
}

// For types of whole bytes.
BLOCKSCALE_INLINE void store_whole_code(uint8_t* base, int64_t element, int bits, uint32_t code) {
  if (bits == 8) {
    base[element] = static_cast<uint8_t>(code);
  } else if (bits == 16) {
    store_word(base + element * 2, static_cast<uint16_t>(code));
  } else {
    store_word(base + element * 4, code);
  }
}

// For any type, on the host. Atomic, since another thread may own the rest of a byte.
inline void store_code(uint8_t* base, int64_t element, int bits, uint32_t code) {
  if (bits >= 8) {
    store_whole_code(base, element, bits, code);
    return;
  }
  const int shift = static_cast<int>((element * bits) & 7);
  uint8_t* at = base + first_byte(element, bits);
  code <<= shift;
  for (uint32_t mask = ((1U << bits) - 1) << shift; mask != 0; mask >>= 8, code >>= 8, ++at) {
    __atomic_fetch_and(at, static_cast<uint8_t>(~mask), __ATOMIC_RELAXED);
    __atomic_fetch_or(at, static_cast<uint8_t>(code), __ATOMIC_RELAXED);
  }
}

}  // namespace blockscale
