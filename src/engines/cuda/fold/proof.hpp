// The arithmetic of the fold and of its proof, for host and device. See docs/fold.md. Magnitudes
// are in folded units: those of the FP8 codes that the tensor cores see.
#pragma once

#include <array>
#include <cstdint>

#include "format/codec.hpp"
#include "problem/fold_table.hpp"

namespace blockscale::cuda::fold {

// The FP8 type that holds an element type; NOT_SET if none does.
BLOCKSCALE_INLINE constexpr DataType folded_type(DataType element) {
  using enum DataType;
  if (element == FP8_E5M2) return FP8_E5M2;
  const bool fits =
      element == FP8_E4M3 || element == FP6_E2M3 || element == FP6_E3M2 || element == FP4_E2M1;
  return fits ? FP8_E4M3 : NOT_SET;
}

// Binades by which an element is raised to the top of its FP8 type, which leaves most room below.
BLOCKSCALE_INLINE constexpr int lift_of(DataType element) {
  return exponent_of(type_info(folded_type(element)).max / type_info(element).max);
}

// Rows whose scale is further than this from 1, or that keep a block further than that from their
// own scale, are wild: sums in folded units could leave FP32's range.
constexpr int kTameScale = 60;
constexpr int kTameSpan = 24;

// A row's scale byte, and these.
constexpr uint16_t kWildRow = 0x100;
constexpr uint16_t kNanRow = 0x200;
constexpr uint16_t kKeepingRow = 0x400;  // It keeps some block.
constexpr uint16_t kRealRow = 0x800;     // Set on all, unlike places past the matrix.

// The share of sum|a||b| that folding may cost: 2^-5, less the accumulator's own 2^-5.8 and a
// twentieth for subnormal codes, which the accumulator aligns as if they were normal.
constexpr float kFoldBudget = 0.0115F;

// A block of FP8 codes, four a word.
using Words = std::array<uint32_t, kFoldBlock / 4>;
using LevelCounts = std::array<uint32_t, kFoldLevels>;

BLOCKSCALE_INLINE constexpr uint32_t every_byte(uint32_t byte) { return byte * 0x01010101U; }

BLOCKSCALE_INLINE uint32_t count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// Level 0 is the smallest normal number, and each next one lies 16 codes higher.
BLOCKSCALE_INLINE constexpr float level_magnitude(const TypeInfo& type, int level) {
  return float_of((128 - type.bias + level * (16 >> type.mantissa_bits)) << 23);
}

BLOCKSCALE_INLINE uint32_t count_nonzero(const Words& words) {
  uint32_t flags = 0;
  for (size_t at = 0; at < words.size(); ++at) {
    flags |= (((words[at] & every_byte(0x7f)) + every_byte(0x7f)) & every_byte(0x80)) >> at;
  }
  return count_bits(flags);
}

// How many of a block's magnitudes, lowered by `shift` binades, reach each level.
BLOCKSCALE_INLINE LevelCounts count_levels(const TypeInfo& type, const Words& words, int shift) {
  // After this subtraction a byte's top bit says that it is normal, and the next three its level.
  const int wanted = (shift + 1) << type.mantissa_bits;
  const uint32_t offset = every_byte(wanted < 128 ? wanted : 128);
  const auto select = [](uint32_t mask, uint32_t set, uint32_t clear) {
    return (set & mask) | (clear & ~mask);
  };
  const auto nibbles = [&](size_t at) {
    return select(0xf0f0f0f0U, (words[at] | every_byte(0x80)) - offset,
                  ((words[at + 1] | every_byte(0x80)) - offset) >> 4);
  };
  // The 32 nibbles become four words, one for each of their bits.
  const std::array<uint32_t, 4> n{nibbles(0), nibbles(2), nibbles(4), nibbles(6)};
  const std::array<uint32_t, 2> high{select(0xccccccccU, n[0], n[1] >> 2),
                                     select(0xccccccccU, n[2], n[3] >> 2)};
  const std::array<uint32_t, 2> low{select(0xccccccccU, n[0] << 2, n[1]),
                                    select(0xccccccccU, n[2] << 2, n[3])};
  const uint32_t normal = select(0xaaaaaaaaU, high[0], high[1] >> 1);
  const uint32_t four = select(0xaaaaaaaaU, high[0] << 1, high[1]) & normal;
  const uint32_t two = select(0xaaaaaaaaU, low[0], low[1] >> 1) & normal;
  const uint32_t one = select(0xaaaaaaaaU, low[0] << 1, low[1]) & normal;
  return {count_bits(normal),     count_bits(four | two | one),
          count_bits(four | two), count_bits(four | (two & one)),
          count_bits(four),       count_bits(four & (two | one)),
          count_bits(four & two), count_bits(four & two & one)};
}

// What a level adds to the one below it.
BLOCKSCALE_INLINE constexpr float level_step(const TypeInfo& type, int level) {
  return level_magnitude(type, level) *
         (level == 0 ? 1 : 1 - power_of_two(-(16 >> type.mantissa_bits)));
}

// Of K places, `a_count` reach a's level and all but `b_below` reach b's, so at least their
// difference reach both. Over all pairs of levels these terms add up to at most sum|a||b|.
BLOCKSCALE_INLINE constexpr float lower_bound_term(const TypeInfo& a, int a_level, uint32_t a_count,
                                                   const TypeInfo& b, int b_level,
                                                   uint32_t b_below) {
  const auto both = static_cast<float>(a_count > b_below ? a_count - b_below : 0);
  return both * level_step(a, a_level) * level_step(b, b_level);
}

// The most that one subnormal result of the fold changes a product with an element of `other`.
BLOCKSCALE_INLINE constexpr float worst_loss(const TypeInfo& type, const TypeInfo& other) {
  return power_of_two(-type.bias - type.mantissa_bits) * other.max;
}

}  // namespace blockscale::cuda::fold
