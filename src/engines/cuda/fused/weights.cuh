// A thread's two rows of weights: from a stage's codes and scales to the tensor cores' registers.
// Words that hold something for both rows have the first row's in their lower half.
#pragma once

#include "engines/cuda/fused/scales.cuh"
#include "engines/cuda/kernels/wgmma.cuh"

namespace blockscale::cuda::fused {

// Arithmetic on two 16-bit numbers in a word.
template <DataType kWide>
struct Pair {
  using Two = std::conditional_t<kWide == DataType::HALF, __half2, __nv_bfloat162>;
  Two two;

  BLOCKSCALE_DEVICE static Pair of(uint32_t word) { return {reinterpret_cast<const Two&>(word)}; }
  BLOCKSCALE_DEVICE uint32_t word() const { return reinterpret_cast<const uint32_t&>(two); }
  BLOCKSCALE_DEVICE Pair operator*(const Pair& other) const { return {__hmul2_rn(two, other.two)}; }
  BLOCKSCALE_DEVICE Pair operator-(const Pair& other) const { return {__hsub2_rn(two, other.two)}; }
  BLOCKSCALE_DEVICE Pair at_least_as_large(const Pair& other) const {
    return {__hmax2(two, __habs2(other.two))};
  }
  BLOCKSCALE_DEVICE Pair repeated(int half) const {
    if constexpr (kWide == DataType::HALF) {
      return {half == 0 ? __low2half2(two) : __high2half2(two)};
    } else {
      return {half == 0 ? __low2bfloat162(two) : __high2bfloat162(two)};
    }
  }
};

// The four products of half a stage.
using Fragments = std::array<Fragment, 4>;

// Where a thread's first token has the first of its runs, among `tokens` rows.
BLOCKSCALE_DEVICE uint32_t own_token_offset(int tokens) {
  return opaque(own_run(0) / 4 * tokens * 128 +
                token_offset(threadIdx.x % 32 / 4, own_run(0) % 4 * 32));
}

// What mma.sync wants of 8 tokens for half a stage.
using TokenWords = std::array<uint4, 2>;

BLOCKSCALE_DEVICE TokenWords load_tokens(const uint8_t* rows, uint32_t own_offset, int half,
                                         int group) {
  const auto piece = [&](int at) {
    return *reinterpret_cast<const uint4*>(rows + (own_offset ^ (32 * half + 16 * at)) +
                                           group * 8 * 128);
  };
  return {piece(0), piece(1)};
}

template <DataType kWide>
BLOCKSCALE_DEVICE void multiply_by_warp(float* four, const Fragments& weights,
                                        const TokenWords& tokens) {
#pragma unroll
  for (int piece = 0; piece < 2; ++piece) {
    multiply_in_warp<kWide>(four, weights[2 * piece], tokens[piece].x, tokens[piece].y);
    multiply_in_warp<kWide>(four, weights[2 * piece + 1], tokens[piece].z, tokens[piece].w);
  }
}

template <DataType kCodes, DataType kScale, DataType kWide, Flavour kFlavour>
class Weights {
  static constexpr bool kOwnsBlocks = !uses_wgmma(kFlavour);
  static constexpr int kBits = type_info(kCodes).bits;
  static constexpr bool kIsHalf = kWide == DataType::HALF;
  static constexpr bool kHasE4m3Scales = kScale == DataType::FP8_E4M3;
  static constexpr bool kHasSpecials = kCodes == DataType::FP8_E4M3;
  static constexpr TypeInfo kWideInfo = type_info(kWide);
  static constexpr uint32_t kTopBits = twice(0x8000);
  using Layout = StageLayout<kBits, block_weights(kFlavour)>;
  using Sums = TileSums<kFlavour>;
  using Two = Pair<kWide>;
  // What a thread reads of one row for half a stage.
  using Words = std::array<uint32_t, kOwnsBlocks ? kBits / 2 : 2 * kBits>;

 public:
  // The thread's rows are this one of the block's and the next. It shares them with three
  // neighbours.
  BLOCKSCALE_DEVICE Weights(const Product& p, int first_row)
      : p_(p),
        codes_offset_(opaque(Layout::weight_offset(
            first_row, kOwnsBlocks && kBits != 6 ? own_run(0) * 2 * kBits : 0))),
        picker_(kOwnsBlocks ? 0 : opaque(picker())),
        window_(twice(0x8000 - p.decoding.window_low)) {}

  BLOCKSCALE_DEVICE void set_globals(const BothRows& globals) {
    if constexpr (!kHasE4m3Scales) return;
    window_ = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int exponent = exponent_of(globals[row]);
      const bool fits = exponent >= kLeastGlobalExponent && exponent <= kMostGlobalExponent;
      suspects_ |= (fits ? 0 : 1) << (16 * row);
      if constexpr (!kIsHalf)
        window_ |= power(fits ? exponent - kRawFp4 - kBfloat16Unit : 0) << (16 * row);
    }
  }

  BLOCKSCALE_DEVICE void set_factors(const uint8_t* stage, const Scales& loaded, Sums& sums) {
    if constexpr (kHasE4m3Scales) {
      factors_ = {e4m3_factors(loaded[0]), e4m3_factors(loaded[1])};
      return;
    }
    const uint32_t scales = loaded[0] & twice(0xff);
    // A half's top bit says that the scale has reached the window, or that it has not passed it.
    const uint32_t above_low = scales + window_;
    const uint32_t below_top = p_.decoding.window_end - above_low;
    factors_[0] = e8m0_factors(above_low);
    if (__any_sync(kWholeWarp, (~(above_low & below_top) & kTopBits) != 0))
      factors_[0] = factors_outside_window(stage, scales, sums);
    factors_[1] = factors_[0];
  }

  BLOCKSCALE_DEVICE Fragments decode(const uint8_t* stage, int half) {
    const std::array words{load_codes(stage, 0, half), load_codes(stage, 1, half)};
    Fragments fragments;
    Two factors = Two::of(factors_[half]);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (!kOwnsBlocks && (kHasE4m3Scales || step % 2 == 0))
        factors = Two::of(__shfl_sync(kWholeWarp, factors_[step % 2], 2 * half + step / 2, 4));
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const Two raw = raw_pair(words[at % 2], 2 * step + at / 2);
        if constexpr (kHasSpecials) largest_[at % 2] = largest_[at % 2].at_least_as_large(raw);
        fragments[step][at] = (raw * factors.repeated(at % 2)).word();
      }
    }
    return fragments;
  }

  // A bit for each row whose sums may be wrong, as far as this thread knows.
  BLOCKSCALE_DEVICE uint32_t suspects() const {
    uint32_t bits = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t largest = largest_[row].word();
      const bool is_special =
          kHasSpecials && max(largest & 0xffff, largest >> 16) >= p_.decoding.least_special;
      bits |= (is_special || half_of(suspects_, row) != 0 ? 1 : 0) << row;
    }
    return bits;
  }

  // What turns the rows' sums into real ones.
  BLOCKSCALE_DEVICE BothRows units(const BothRows& globals) const {
    return {unit(globals[0], 0), unit(globals[1], 1)};
  }

 private:
  static constexpr int kRawFp4 = Decoding(DataType::FP4_E2M1, kWide).raw_exponent;
  static constexpr int kRawScale = Decoding(DataType::FP8_E4M3, kWide).raw_exponent;
  static constexpr int kScaleLift = kIsHalf ? kWideInfo.bias : -kRawScale;

  BLOCKSCALE_DEVICE uint32_t first_row() const { return codes_offset_ / Layout::kRowBytes; }
  BLOCKSCALE_DEVICE static int half_of(uint32_t word, int row) {
    return static_cast<int>(word >> (16 * row) & 0xffff);
  }
  BLOCKSCALE_DEVICE static uint32_t power(int exponent) {
    return static_cast<uint32_t>(exponent + kWideInfo.bias) << kWideInfo.mantissa_bits;
  }
  BLOCKSCALE_DEVICE int window_low(int row) const { return 0x8000 - half_of(window_, row); }

  BLOCKSCALE_DEVICE float unit(float global, int row) const {
    if constexpr (!kHasE4m3Scales) return power_of_two(p_.decoding.unit_exponent(window_low(row)));
    return kIsHalf
               ? global * power_of_two(-kRawFp4 - kRawScale - kScaleLift - p_.decoding.token_lift)
               : float_of((bits_of(global) & ~kInfinityBits) |
                          bits_of(power_of_two(kBfloat16Unit)));
  }

  BLOCKSCALE_DEVICE Words load_codes(const uint8_t* stage, int row, int half) const {
    constexpr int kEach = kOwnsBlocks ? (kBits == 6 ? 1 : kBits / 2) : 4;
    struct alignas(4 * kEach) Piece {
      std::array<uint32_t, kEach> words;
    };
    Words words;
#pragma unroll
    for (int word = 0; word < std::tuple_size_v<Words>; word += kEach) {
      const uint32_t first = kOwnsBlocks && kBits == 6 ? own_run(half) : half;
      const uint32_t byte = first * sizeof words + 4 * word;
      const Piece piece = *reinterpret_cast<const Piece*>(
          stage + (codes_offset_ ^ byte ^ (kBits == 4 ? 0 : 16 * row)) + row * Layout::kRowBytes);
#pragma unroll
      for (int at = 0; at < kEach; ++at) words[word + at] = piece.words[at];
    }
    return words;
  }

  // The selector under which each of two bytes becomes a sign-extended half.
  BLOCKSCALE_DEVICE static uint32_t extending(uint32_t first, uint32_t second) {
    return first * 0x11 + second * 0x1100 + 0x8080;
  }

  // Of each 8 neighbouring codes, the tensor cores want this thread to have two. This selector or
  // shift picks them.
  BLOCKSCALE_DEVICE static uint32_t picker() {
    if (kBits == 6) return 12 * quarter();
    return kBits == 4 ? extending(quarter(), quarter() + 4)
                      : extending(2 * quarter(), 2 * quarter() + 1);
  }

  // The thread's pair of this index, each code at the top of a sign-extended byte.
  BLOCKSCALE_DEVICE uint32_t pair_of_codes(const Words& words, int index) const {
    if constexpr (kBits == 4) {
      const uint32_t word = words[kOwnsBlocks ? index / 4 : index];
      // Plain shifts go to the multiplier, which has enough to do.
      const uint32_t low =
          !kOwnsBlocks && index % 2 == 0 ? word << 4 : __funnelshift_l(word, word, 4);
      return permute(low, word, kOwnsBlocks ? extending(index % 4, index % 4 + 4) : picker_);
    } else if constexpr (kBits == 6) {
      const int bit = index * (kOwnsBlocks ? 12 : 48);
      const uint64_t window = uint64_t{words[min(bit / 32 + 1, static_cast<int>(words.size()) - 1)]}
                                  << 32 |
                              words[bit / 32];
      const auto two = static_cast<uint32_t>(window >> (bit % 32 + picker_));
      return permute(two << 10, two << 4, extending(1, 5));
    } else if constexpr (kOwnsBlocks) {
      return permute(words[index / 2], 0, extending(index % 2 * 2, index % 2 * 2 + 1));
    } else {
      return permute(words[2 * index], words[2 * index + 1], picker_);
    }
  }

  BLOCKSCALE_DEVICE Two raw_pair(const Words& words, int index) const {
    const uint32_t codes = pair_of_codes(words, index);
    if constexpr (kCodes == DataType::MXINT8)
      return Two::of(codes & twice(0x7f)) - Two::of(codes & twice(0x80));
    return Two::of(codes * p_.decoding.multiplier & p_.decoding.mask);
  }

  BLOCKSCALE_DEVICE uint32_t e8m0_factors(uint32_t above_low) const {
    return (above_low << kWideInfo.mantissa_bits) + p_.decoding.factor_offset;
  }

  // From two sign-extended scales.
  BLOCKSCALE_DEVICE uint32_t e4m3_factors(uint32_t scales) {
    constexpr Decoding kScales(DataType::FP8_E4M3, kWide);
    suspects_ |= ((scales & twice(0x7f)) + twice(1)) & twice(0x80);
    const Two lifted =
        Two::of(scales * kScales.multiplier & kScales.mask) * Two::of(power(kScaleLift) * 0x10001U);
    return (kIsHalf ? lifted : lifted * Two::of(window_)).word();
  }

  BLOCKSCALE_DEVICE bool is_zero_block(const uint8_t* stage, int row) const {
    const uint32_t own_row = opaque(first_row()) + row;
    const uint32_t first_word = opaque(quarter()) * kBits;
    uint32_t magnitudes = 0;
#pragma unroll
    for (int word = 0; word < kBits; ++word) {
      uint32_t signs = 0;
#pragma unroll
      for (int bit = 0; bit < 32; ++bit)
        signs |= (kCodes != DataType::MXINT8 && (32 * word + bit + 1) % kBits == 0 ? 1U : 0) << bit;
      const uint32_t offset = Layout::weight_offset(own_row, 4 * (first_word + word));
      magnitudes |= *reinterpret_cast<const uint32_t*>(stage + offset) & ~signs;
    }
    return magnitudes == 0;
  }

  // Brings the scales of a row's four blocks into its window, as far as that goes, and its sums
  // into the new unit.
  BLOCKSCALE_DEVICE void move_window(int row, int scale, bool counts, Sums& sums) {
    int top = counts ? scale : 0;
    int bottom = counts ? scale : 255;
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      top = max(top, __shfl_xor_sync(kWholeWarp, top, distance));
      bottom = min(bottom, __shfl_xor_sync(kWholeWarp, bottom, distance));
    }
    const int span = p_.decoding.window_span;
    const int low = window_low(row);
    const int headroom = min(max(span - (top - bottom), 0) / 2, 3);
    const int wanted = min(max(top + headroom, kLowestWindowTop), kHighestWindowTop) - span;
    const int change = top > low + span || bottom < low ? wanted - low : 0;
    window_ -= static_cast<uint32_t>(change) << (16 * row);
#pragma unroll
    for (size_t at = 0; at < sums.size() / 2; ++at)
      sums[at / 2 * 4 + 2 * row + at % 2] *= float_of((127 - change) << 23);
  }

  // A zero block may have any scale but NaN. Others that stay outside make their row a suspect.
  BLOCKSCALE_DEVICE uint32_t factors_outside_window(const uint8_t* stage, uint32_t scales,
                                                    Sums& sums) {
    uint32_t inside = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int scale = half_of(scales, row);
      const bool is_zero = is_zero_block(stage, row);
      if constexpr (kIsHalf) move_window(row, scale, !is_zero && scale != 255, sums);
      const int distance = scale - window_low(row);
      const bool fits = distance >= 0 && distance <= p_.decoding.window_span;
      if (!fits && (!is_zero || scale == 255)) suspects_ |= 1 << (16 * row);
      inside |= (fits ? distance : 0) << (16 * row);
    }
    return e8m0_factors(inside + kTopBits);
  }

  const Product& p_;
  uint32_t codes_offset_;
  uint32_t picker_;
  // With E8M0 scales, 0x8000 less the window's low end. With E4M3 ones, a factor that holds the
  // global scale's power of two.
  uint32_t window_;
  uint32_t suspects_ = 0;
  std::array<Two, 2> largest_{};
  std::array<uint32_t, 2> factors_{};
};

}  // namespace blockscale::cuda::fused
