// A thread's patches of a regular sheet, as sums of 16-bit terms.
#pragma once

#include "engines/cuda/kernels/block_codes.cuh"
#include "engines/cuda/kernels/sheet.hpp"

namespace blockscale::cuda {

BLOCKSCALE_DEVICE uint4 upper_halves(const Chunk& values) {
  const auto pair = [&](int at) {
    return __byte_perm(bits_of(values[at]), bits_of(values[at + 1]), 0x7632);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

BLOCKSCALE_DEVICE uint4 as_halves(const Chunk& values) {
  const auto pair = [&](int at) { return round_pair<DataType::HALF>(values[at], values[at + 1]); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// Calls store(term, its eight numbers), largest term first.
template <class Store>
BLOCKSCALE_DEVICE void split_into_terms(Chunk values, int terms, const Store& store) {
#pragma unroll 1
  for (int term = 0;;) {
    store(term, upper_halves(values));
    if (++term == terms) return;
#pragma unroll
    for (float& value : values) value -= float_of(bits_of(value) & 0xffff0000U);
  }
}

// Whether no value is too large or too small for the sheet's terms.
BLOCKSCALE_DEVICE bool fit_terms(const Sheet& sheet, const Chunk& values) {
  float largest = 0;
  uint32_t least = ~0U;  // Zero wraps round to the largest.
#pragma unroll
  for (const float value : values) {
    largest = fmaxf(largest, fabsf(value));
    least = min(least, 2 * bits_of(value) - 1);
  }
  return largest <=
             (sheet.is_half ? type_info(DataType::HALF).max : type_info(DataType::FLOAT).max) &&
         least >= 2 * bits_of(sheet.least_value) - 1;
}

template <DataType kType, class Packed>
BLOCKSCALE_DEVICE Chunk values_of(const Packed& codes) {
  Chunk values;
#pragma unroll
  for (int at = 0; at < kChunk; at += 2) {
    float2 two{value_of<kType>(codes.code(at)), value_of<kType>(codes.code(at + 1))};
    if constexpr ((kType == DataType::FP8_E4M3 || kType == DataType::FP8_E5M2) && kConvertsFp8)
      two = __half22float2(
          __nv_cvt_fp8x2_to_halfraw2(codes.units[at / 4] >> at % 4 * 8, fp8_kind(kType)));
    values[at] = two.x, values[at + 1] = two.y;
  }
  return values;
}

// What is rare stands out of line, here and below: a cold kernel waits for each jump over it.
inline __device__ __noinline__ int64_t origin_of_any_batch(const View& view, const Shape& shape,
                                                           int batch) {
  return batch_origin(view, shape, batch);
}

// Where a thread's first row starts, in elements.
struct SheetOrigin {
  int64_t data;
  int64_t scale;

  BLOCKSCALE_DEVICE SheetOrigin(const Sheet& sheet, const Operand& operand, const Shape& shape,
                                int batch, int row)
      : data(int64_t{row} * sheet.data.rows.step + batch * sheet.data.batch_step),
        scale(sheet.scale.rows.offset(row) + batch * sheet.scale.batch_step) {
    if (sheet.has_batch_steps) [[likely]]
      return;
    data += origin_of_any_batch(operand.data, shape, batch);
    scale += origin_of_any_batch(operand.scale, shape, batch);
  }
};

// A row's factors, but for a shift.
BLOCKSCALE_DEVICE SplitGlobal row_factors(const Sheet& sheet, const Operand& operand,
                                          const Shape& shape, int batch, int row) {
  if (!sheet.defers_global) return {power_of_two(sheet.lift), power_of_two(-sheet.lift)};
  const Plane& plane = sheet.global;
  if (plane.base == nullptr) return split_global(sheet.constant_global);
  int64_t offset = plane.rows.offset(row) + batch * plane.batch_step;
  if (!sheet.has_batch_steps) [[unlikely]]
    offset += origin_of_any_batch(operand.global, shape, batch);
  return split_global(load_global(reinterpret_cast<const float*>(plane.base) + offset));
}

// The early factors of a thread's rows: a table, or else one for all.
struct EarlyFactors {
  const float* table;
  float common = 1;
};

template <size_t kCount>
BLOCKSCALE_DEVICE std::array<float, kCount> scale_values(
    const Sheet& sheet, const std::array<uint32_t, kCount>& codes) {
  std::array<float, kCount> values;
  visit_type<DataType::FP8_E8M0, DataType::FP8_E4M3, DataType::FLOAT>(
      sheet.scale_type, [&]<DataType kScale>() {
#pragma unroll
        for (size_t at = 0; at < kCount; ++at) values[at] = value_of<kScale>(codes[at]);
      });
  return values;
}

// codes[at] = the scale that lies offset_of(at) from `first`.
template <size_t kCount, class OffsetOf>
BLOCKSCALE_DEVICE void fetch_scales(const Sheet& sheet, int64_t first,
                                    std::array<uint32_t, kCount>& codes,
                                    const OffsetOf& offset_of) {
  const auto fetch_as = [&]<class Code>() {
    const Code* start = reinterpret_cast<const Code*>(sheet.scale.base) + first;
#pragma unroll
    for (int at = 0; at < int{kCount}; ++at) codes[at] = load_global(start + offset_of(at));
  };
  sheet.scale_type == DataType::FLOAT ? fetch_as.template operator()<uint32_t>()
                                      : fetch_as.template operator()<uint8_t>();
}

// `count` codes from any place, and then zeros.
template <int kBits>
BLOCKSCALE_DEVICE PackedChunk<kBits> gather(const uint8_t* base, int64_t first, int count) {
  const uint8_t* start = base + first_byte(first, kBits);
  __builtin_assume(__isGlobal(start));
  Codes codes{};
  if constexpr (kBits >= 8) {
#pragma unroll
    for (int at = 0; at < kChunk; ++at) {
      if (at < count) codes[at] = load_code(start, at, kBits);
    }
  } else {
    const int skew = static_cast<int>(first & 7) * kBits & 7;
    const int bits = min(count, kChunk) * kBits;
    uint64_t window = 0;
#pragma unroll
    for (int byte = 0; byte <= kBits; ++byte) {
      if (bits > 0 && 8 * byte < skew + bits) window |= uint64_t{start[byte]} << 8 * byte;
    }
    window = window >> skew & ((uint64_t{1} << bits) - 1);
#pragma unroll
    for (int at = 0; at < kChunk; ++at) codes[at] = window >> at * kBits & ((1U << kBits) - 1);
  }
  return PackedChunk<kBits>::of(codes);
}

template <int kBits>
using PatchCodes = std::array<PackedChunk<kBits>, kPatchLines>;

template <int kBits>
BLOCKSCALE_DEVICE PatchCodes<kBits> gather_patch(const uint8_t* base, int64_t first, int step,
                                                 int lines, int columns) {
  PatchCodes<kBits> codes;
#pragma unroll
  for (int line = 0; line < kPatchLines; ++line, first += step)
    codes[line] = gather<kBits>(base, first, line < lines ? columns : 0);
  return codes;
}

template <int kBits>
__device__ __noinline__ PatchCodes<kBits> gather_rare_patch(const uint8_t* base, int64_t first,
                                                            int step, int lines, int columns) {
  return gather_patch<kBits>(base, first, step, lines, columns);
}

// kFactors is the number of a patch's scales. The values are real, but for the late parts of
// deferred scales and row factors, and zero past the end of K.
template <DataType kType, int kFactors, bool kMayBeHalf>
class SheetReader {
 public:
  static constexpr bool kMayStay = kType == DataType::BFLOAT16;  // And then is only checked.

  // The thread has `rows` from its first to the operand's end.
  BLOCKSCALE_DEVICE SheetReader(const Sheet& sheet, const SheetOrigin& origin, int rows,
                                const EarlyFactors& early)
      : sheet_(sheet), origin_(origin), rows_(rows), early_(early) {}

  // Starts the loads of the patch at k.
  BLOCKSCALE_DEVICE void fetch(int k) {
    const int depth = sheet_.depth - k;
    const int lines = sheet_.along_k ? rows_ : depth;
    const int columns = sheet_.along_k ? depth : rows_;
    codes_ = {};
    last_factor_ = min(lines, columns) <= 0 ? -1 : (kFactors == kChunk ? columns : lines) - 1;
    if (last_factor_ < 0) return;
    const int step = sheet_.data.within.step;
    const int64_t first = origin_.data + int64_t{k} * sheet_.data.k.step;
    if (sheet_.is_packed && columns >= kChunk) [[likely]] {
      const uint8_t* chunk = sheet_.data.base + first_byte(first, kBits);
#pragma unroll
      for (int line = 0; line < kPatchLines; ++line, chunk += first_byte(step, kBits)) {
        if (line < lines) codes_[line] = load_global(reinterpret_cast<const Packed*>(chunk));
      }
    } else if constexpr (kBits > 8) {
      codes_ = gather_patch<kBits>(sheet_.data.base, first, step, lines, columns);
    } else {
      codes_ = gather_rare_patch<kBits>(sheet_.data.base, first, step, lines, columns);
    }
    if constexpr (kFactors > 0) {
      const Plane& plane = sheet_.scale;
      // Factors past the last repeat it.
      fetch_scales(sheet_, origin_.scale + plane.k.offset(k), scales_, [&](int at) {
        return (min(at, last_factor_) >> plane.within.shift) * plane.within.step;
      });
    }
  }

  // Calls store(line, term, its eight numbers) for the patch that was fetched. Sets `unfit` if the
  // terms do not hold a value.
  template <class Store>
  BLOCKSCALE_DEVICE void emit(uint32_t& unfit, const Store& store) const {
    if constexpr (kFactors == 0) {
#pragma unroll
      for (int line = 0; line < kPatchLines; ++line) emit_plain(line, unfit, store);
    } else {
      Factors factors{};
      if (last_factor_ >= 0) factors = checked_factors(unfit);
      if (sheet_.terms > 1) [[unlikely]] {
        for_each_line_rolled(
            codes_, factors, [&](int line, const Packed& codes, const Factors& own) {
              split_into_terms(scaled(codes, own, 0), sheet_.terms,
                               [&](int term, const uint4& numbers) { store(line, term, numbers); });
            });
        return;
      }
      const auto store_all = [&](const auto& pack) {
#pragma unroll
        for (int line = 0; line < kPatchLines; ++line)
          store(line, 0, pack(scaled(codes_[line], factors, line)));
      };
      if (is_half()) return store_all([](const Chunk& values) { return as_halves(values); });
      store_all([](const Chunk& values) { return upper_halves(values); });
    }
  }

  // What the values of the patch that was fetched lack of their scale.
  BLOCKSCALE_DEVICE float late_scale() const {
    if constexpr (kFactors > 0) {
      if (sheet_.defers_scales) return split_global(float_of(scales_[0])).late;
    }
    return 1;
  }

 private:
  static constexpr int kBits = type_info(kType).bits;
  using Packed = PackedChunk<kBits>;
  using Factors = std::array<float, kFactors>;

  BLOCKSCALE_DEVICE bool is_half() const {
    return kMayBeHalf && (kBits <= 8 || kType == DataType::HALF) && sheet_.is_half;
  }

  static BLOCKSCALE_DEVICE Chunk scaled(const Packed& codes, const Factors& factors, int line) {
    Chunk values = values_of<kType>(codes);
#pragma unroll
    for (int at = 0; at < kChunk; ++at) values[at] *= factors[kFactors == kChunk ? at : line];
    return values;
  }

  template <class Store>
  BLOCKSCALE_DEVICE void emit_plain(int line, uint32_t& unfit, const Store& store) const {
    Chunk values = values_of<kType>(codes_[line]);
    if constexpr (kType == DataType::BFLOAT16) {
      if (sheet_.needs_check && !fit_terms(sheet_, values)) unfit = 1;
      store(line, 0, __builtin_bit_cast(uint4, codes_[line]));
    } else if (is_half()) {
#pragma unroll
      for (float& value : values) value *= early_.common;
      if (!fit_terms(sheet_, values)) unfit = 1;
      store(line, 0, as_halves(values));
    } else {
      if (!fit_terms(sheet_, values)) unfit = 1;
      split_into_terms(values, sheet_.terms,
                       [&](int term, const uint4& numbers) { store(line, term, numbers); });
    }
  }

  // Calls visit(line, its codes, the factors with the line's first). Shifting keeps the rolled
  // loop's arrays in registers.
  template <class Visit>
  static BLOCKSCALE_DEVICE void for_each_line_rolled(PatchCodes<kBits> codes, Factors factors,
                                                     const Visit& visit) {
#pragma unroll 1
    for (int line = 0; line < kPatchLines; ++line) {
      visit(line, codes[0], factors);
#pragma unroll
      for (int at = 1; at < kPatchLines; ++at) {
        codes[at - 1] = codes[at];
        if constexpr (kFactors == kPatchLines) factors[at - 1] = factors[at];
      }
    }
  }

  BLOCKSCALE_DEVICE Factors checked_factors(uint32_t& unfit) const {
    Factors scales = scale_values(sheet_, scales_);
    if (sheet_.defers_scales) scales.fill(split_global(scales[0]).early);
    Factors factors = scales;
    if (sheet_.has_row_factors) {
      const bool spans_rows = sheet_.along_k == (kFactors == kPatchLines);
      if (early_.table == nullptr) {
#pragma unroll
        for (float& factor : factors) factor *= early_.common;
      } else {
#pragma unroll
        for (int at = 0; at < kFactors; ++at) factors[at] *= early_.table[spans_rows ? at : 0];
      }
    }
    const uint32_t least = bits_of(sheet_.least_factor);
    bool is_safe = true;
#pragma unroll
    for (const float factor : factors)
      is_safe &= magnitude_bits(factor) - least <= bits_of(sheet_.most_factor) - least;
    if (!is_safe) [[unlikely]]
      unfit |= has_unfit_values(sheet_, codes_, scales, factors);
    return factors;
  }

  static __device__ __noinline__ uint32_t has_unfit_values(const Sheet& sheet,
                                                           PatchCodes<kBits> all_codes,
                                                           Factors scales, Factors all_factors) {
    uint32_t unfit = 0;
    // A factor that has lost bits must fail every element but zero: blocks of those have the least
    // scale.
#pragma unroll
    for (int at = 0; at < kFactors && sheet.has_row_factors; ++at) {
      float& factor = all_factors[at];
      if (fabsf(factor) < 0x1p-126F && scales[at] != 0) factor = 0x1p-149F;
      if (magnitude_bits(factor) == kInfinityBits) unfit = 1;
    }
    const float least_value = sheet.least_value;
    const bool is_half = sheet.is_half;
    for_each_line_rolled(
        all_codes, all_factors, [&](int, const Packed& codes, const Factors& factors) {
          const Chunk elements = values_of<kType>(codes);
#pragma unroll
          for (int at = 0; at < kChunk; ++at) {
            const float value = checked_product(elements[at], factors[kFactors == kChunk ? at : 0],
                                                unfit, least_value);
            if (kMayBeHalf && is_half && fabsf(__half2float(__float2half_rn(value)) - value) > 0)
              unfit = 1;
          }
        });
    return unfit;
  }

  const Sheet& sheet_;
  SheetOrigin origin_;
  int rows_;
  EarlyFactors early_;
  int last_factor_ = -1;  // Negative if the patch lies outside the operand.
  PatchCodes<kBits> codes_;
  std::array<uint32_t, kFactors> scales_;
};

// Calls use<the type of the sheet's reader>(), so that a loop has no choice of type in it.
template <bool kMayBeHalf, class Use>
BLOCKSCALE_INLINE void with_reader_type(const Sheet& sheet, const Use& use) {
  const auto read_as = [&]<DataType kType>() {
    if constexpr (type_info(kType).bits > 8) {
      use.template operator()<SheetReader<kType, 0, kMayBeHalf>>();
    } else if (sheet.has_column_factors) {
      use.template operator()<SheetReader<kType, kChunk, kMayBeHalf>>();
    } else {
      use.template operator()<SheetReader<kType, kPatchLines, kMayBeHalf>>();
    }
  };
  if (!visit_element_type(sheet.type, read_as))
    visit_type<DataType::BFLOAT16, DataType::HALF, DataType::FLOAT>(sheet.type, read_as);
}

}  // namespace blockscale::cuda
