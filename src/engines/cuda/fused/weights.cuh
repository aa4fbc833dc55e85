// A thread's two rows of weights: from a stage's codes and scales to the tensor cores' registers.
// Words that hold something for both rows have the first row's in their lower half.
#pragma once

#include "engines/cuda/fused/pipeline.cuh"
#include "engines/cuda/kernels/wgmma.cuh"
#include "problem/widening.hpp"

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

// kCodes stands for all floating-point types of its width.
template <DataType kCodes, DataType kWide>
class Weights {
  static constexpr int kBits = type_info(kCodes).bits;
  static constexpr bool kIsHalf = kWide == DataType::HALF;
  static constexpr bool kHasSpecials = kCodes == DataType::FP8_E4M3;
  static constexpr TypeInfo kWideInfo = type_info(kWide);
  static constexpr uint32_t kTopBits = twice(0x8000);
  using Layout = StageLayout<kBits>;
  using Two = Pair<kWide>;

 public:
  // The thread's rows are this one and the next. It shares them with three neighbours.
  BLOCKSCALE_DEVICE static uint32_t first_row() { return threadIdx.x / 4 * 2; }

  BLOCKSCALE_DEVICE Weights(const Product& p, const Job& job, const uint8_t* first_stage)
      : p_(p),
        codes_offset_(opaque(Layout::weight_offset(first_row(), 0))),
        picker_(opaque(picker())) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto skew = reinterpret_cast<uintptr_t>(scales_of(p, job, first_row() + row)) % 4;
      scale_offsets_[row] =
          (first_row() + row) * kScaleRowBytes + skew + quarter() * (has_e4m3_scales() ? 2 : 1);
    }
    window_ = twice(0x8000 - p.decoding.window_low);
    if (!has_e4m3_scales()) return;
    window_ = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int exponent = exponent_of(split_global(global_scale(first_stage, row)).early);
      const bool fits = exponent >= kLeastGlobalExponent && exponent <= kMostGlobalExponent;
      suspects_ |= (fits ? 0 : 1) << (16 * row);
      window_ |= power(fits ? exponent - kRawFp4 - kBfloat16Unit : 0) << (16 * row);
    }
  }

  // Each of a row's four threads finds the factors of a quarter of the stage.
  BLOCKSCALE_DEVICE void read_scales(const uint8_t* stage, Sums& sums) {
    const auto* bytes = reinterpret_cast<const int8_t*>(stage + Layout::kScales);
    const auto both = [&](int at) {
      return __byte_perm(bytes[scale_offsets_[0] + at], bytes[scale_offsets_[1] + at], 0x5410);
    };
    if (has_e4m3_scales()) {
      factors_ = {e4m3_factors(both(0)), e4m3_factors(both(1))};
      return;
    }
    const uint32_t scales = both(0) & twice(0xff);
    // A half's top bit says that the scale has reached the window, or that it has not passed it.
    const uint32_t above_low = scales + window_;
    const uint32_t below_top = twice(0x10000 + p_.decoding.window_span) - above_low;
    factors_[0] = e8m0_factors(above_low);
    if (__any_sync(kWholeWarp, (~(above_low & below_top) & kTopBits) != 0))
      factors_[0] = factors_outside_window(stage, scales, sums);
    factors_[1] = factors_[0];
  }

  BLOCKSCALE_DEVICE Fragments decode(const uint8_t* stage, int half) {
    std::array<std::array<uint32_t, 2 * kBits>, 2> words;
#pragma unroll
    for (int piece = 0; piece < kBits / 2; ++piece) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint4 four = *reinterpret_cast<const uint4*>(
            stage + codes_offset(row, (half * kBits / 2 + piece) * 16));
        words[row][4 * piece] = four.x;
        words[row][4 * piece + 1] = four.y;
        words[row][4 * piece + 2] = four.z;
        words[row][4 * piece + 3] = four.w;
      }
    }
    Fragments fragments;
    Two factors{};
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (kBits == 4 || step % 2 == 0)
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

  // What turns the row's sums into real ones.
  BLOCKSCALE_DEVICE float unit(const uint8_t* last_stage, int row) const {
    if (!has_e4m3_scales()) return power_of_two(p_.decoding.unit_exponent(window_low(row)));
    const float global = global_scale(last_stage, row);
    return kIsHalf ? global * power_of_two(-kRawFp4 - kRawScale - kScaleLift)
                   : split_global(global).late * power_of_two(kBfloat16Unit);
  }

 private:
  static constexpr int kRawFp4 = Decoding(DataType::FP4_E2M1, kWide).raw_exponent;
  static constexpr int kRawScale = Decoding(DataType::FP8_E4M3, kWide).raw_exponent;
  static constexpr int kScaleLift = kIsHalf ? kWideInfo.bias : -kRawScale;

  BLOCKSCALE_DEVICE static uint32_t quarter() { return threadIdx.x % 4; }
  BLOCKSCALE_DEVICE static int half_of(uint32_t word, int row) {
    return static_cast<int>(word >> (16 * row) & 0xffff);
  }
  BLOCKSCALE_DEVICE static uint32_t power(int exponent) {
    return static_cast<uint32_t>(exponent + kWideInfo.bias) << kWideInfo.mantissa_bits;
  }
  BLOCKSCALE_DEVICE bool has_e4m3_scales() const { return kBits == 4 && p_.has_e4m3_scales; }
  BLOCKSCALE_DEVICE int window_low(int row) const { return 0x8000 - half_of(window_, row); }

  BLOCKSCALE_DEVICE float global_scale(const uint8_t* stage, int row) const {
    const View& global = p_.problem.b.global;
    return global.base == nullptr
               ? global.constant
               : *reinterpret_cast<const float*>(stage + Layout::kScales + Layout::kGlobalScale +
                                                 (first_row() + row) * kScaleRowBytes);
  }

  BLOCKSCALE_DEVICE uint32_t codes_offset(int row, uint32_t byte) const {
    return (codes_offset_ ^ byte ^ (kBits == 4 ? 0 : 16 * row)) + row * Layout::kRowBytes;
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

  BLOCKSCALE_DEVICE Two raw_pair(const std::array<uint32_t, 2 * kBits>& words, int eighth) const {
    uint32_t codes = 0;
    if constexpr (kBits == 4) {
      // Plain shifts go to the multiplier, which has enough to do.
      const uint32_t word = words[eighth];
      codes = permute(eighth % 2 == 0 ? word << 4 : __funnelshift_l(word, word, 4), word, picker_);
    } else if constexpr (kBits == 6) {
      const uint64_t window = uint64_t{words[eighth * 3 / 2 + 1]} << 32 | words[eighth * 3 / 2];
      const auto two = static_cast<uint32_t>(window >> (eighth % 2 * 16 + picker_));
      codes = permute(two << 10, two << 4, extending(1, 5));
    } else {
      codes = permute(words[2 * eighth], words[2 * eighth + 1], picker_);
    }
    if constexpr (kCodes == DataType::MXINT8)
      return Two::of(codes & twice(0x7f)) - Two::of(codes & twice(0x80));
    return Two::of(codes * p_.decoding.multiplier & p_.decoding.mask);
  }

  BLOCKSCALE_DEVICE uint32_t e8m0_factors(uint32_t above_low) const {
    return ((above_low - kTopBits) << kWideInfo.mantissa_bits) +
           power(p_.decoding.least_factor) * 0x10001U;
  }

  // From two sign-extended scales.
  BLOCKSCALE_DEVICE uint32_t e4m3_factors(uint32_t scales) {
    constexpr Decoding kScale(DataType::FP8_E4M3, kWide);
    suspects_ |= ((scales & twice(0x7f)) + twice(1)) & twice(0x80);
    const Two lifted =
        Two::of(scales * kScale.multiplier & kScale.mask) * Two::of(power(kScaleLift) * 0x10001U);
    return (kIsHalf ? lifted : lifted * Two::of(window_)).word();
  }

  BLOCKSCALE_DEVICE bool is_zero_block(const uint8_t* stage, int row) const {
    uint32_t magnitudes = 0;
#pragma unroll
    for (int word = 0; word < kBits; ++word) {
      uint32_t signs = 0;
#pragma unroll
      for (int bit = 0; bit < 32; ++bit)
        signs |= (kCodes != DataType::MXINT8 && (32 * word + bit + 1) % kBits == 0 ? 1U : 0) << bit;
      const uint32_t offset = codes_offset(row, 4 * (quarter() * kBits + word));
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
  std::array<uint32_t, 2> scale_offsets_;
  // With E8M0 scales, 0x8000 less the window's low end. With E4M3 ones, a factor that holds the
  // global scale's power of two.
  uint32_t window_;
  uint32_t suspects_ = 0;
  std::array<Two, 2> largest_{};
  std::array<uint32_t, 2> factors_{};
};

}  // namespace blockscale::cuda::fused
