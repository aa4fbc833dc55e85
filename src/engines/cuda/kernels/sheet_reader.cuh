// A thread's patches of a regular sheet, as sums of BF16 terms.
#pragma once

#include "engines/cuda/kernels/block_codes.cuh"
#include "engines/cuda/kernels/sheet.hpp"

namespace blockscale::cuda {

constexpr int kTileThreads = kTile * kTile / (kChunk * kPatchLines);
// The last term of a smaller value is subnormal, and can lose bits.
constexpr float kLeastWithTerms = 0x1p-102F;

// Where a thread's patch starts in its tile.
struct PatchPlace {
  int line = static_cast<int>(threadIdx.x % kTileThreads) / (kTile / kChunk) * kPatchLines;
  int column = static_cast<int>(threadIdx.x) % (kTile / kChunk) * kChunk;

  BLOCKSCALE_DEVICE int row(const Sheet& sheet) const { return sheet.along_k ? line : column; }
  BLOCKSCALE_DEVICE int k(const Sheet& sheet) const { return sheet.along_k ? column : line; }
};

// Calls store(term, its eight numbers), largest term first.
template <class Store>
BLOCKSCALE_DEVICE void split_into_terms(Chunk values, int terms, const Store& store) {
#pragma unroll 1
  for (int term = 0;;) {
    const auto pair = [&](int at) {
      return __byte_perm(bits_of(values[at]), bits_of(values[at + 1]), 0x7632);
    };
    store(term, uint4{pair(0), pair(2), pair(4), pair(6)});
    if (++term == terms) return;
#pragma unroll
    for (float& value : values) value -= float_of(bits_of(value) & 0xffff0000U);
  }
}

// Whether no value is infinite, or too small for its terms.
BLOCKSCALE_DEVICE bool fit_terms(const Chunk& values) {
  float largest = 0;
  uint32_t least = ~0U;  // Zero wraps round to the largest.
#pragma unroll
  for (const float value : values) {
    largest = fmaxf(largest, fabsf(value));
    least = min(least, 2 * bits_of(value) - 1);
  }
  return bits_of(largest) != kInfinityBits && least >= 2 * bits_of(kLeastWithTerms) - 1;
}

// Where a thread's first row starts, in elements.
struct SheetOrigin {
  int64_t data;
  int64_t scale;
  int64_t global;

  // The operand and its shape are read only past the first batch.
  BLOCKSCALE_DEVICE SheetOrigin(const Sheet& sheet, const Operand& operand, const Shape& shape,
                                int batch, int row)
      : data(int64_t{row} * sheet.data.rows.step),
        scale(sheet.scale.rows.offset(row)),
        global(sheet.has_global ? sheet.global.rows.offset(row) : 0) {
    if (batch == 0) return;
    data += batch_origin(operand.data, shape, batch);
    if (sheet.scale_type != DataType::NOT_SET) scale += batch_origin(operand.scale, shape, batch);
    if (sheet.has_global) global += batch_origin(operand.global, shape, batch);
  }
};

// kFactors is the number of a patch's scales. The values are real, but for the late parts of
// deferred scales, and zero past the end of K.
template <DataType kType, int kFactors>
class SheetReader {
 public:
  // The thread has `rows` from its first to the operand's end.
  BLOCKSCALE_DEVICE SheetReader(const Sheet& sheet, const SheetOrigin& origin, int rows)
      : sheet_(sheet), origin_(origin), rows_(rows) {
    if (kFactors > 0 && sheet.has_global && rows > 0) global_ = early_global(origin.global);
  }

  // Starts the loads of the patch at k.
  BLOCKSCALE_DEVICE void fetch(int k) {
    k_ = k;
    const int depth = sheet_.depth - k;
    const int lines = sheet_.along_k ? rows_ : depth;
    const int columns = sheet_.along_k ? depth : rows_;
    codes_ = {};
    last_factor_ = min(lines, columns) <= 0 ? -1 : (kFactors == kChunk ? columns : lines) - 1;
    if (last_factor_ < 0) return;
    const int step = sheet_.data.within.step;
    int64_t first = origin_.data + int64_t{k} * sheet_.data.k.step;
    if (sheet_.is_packed && columns >= kChunk) {
      const uint8_t* chunk = sheet_.data.base + first_byte(first, kBits);
#pragma unroll
      for (int line = 0; line < kPatchLines; ++line, chunk += first_byte(step, kBits)) {
        if (line < lines) codes_[line] = load_global(reinterpret_cast<const Packed*>(chunk));
      }
    } else {
#pragma unroll
      for (int line = 0; line < kPatchLines; ++line, first += step)
        codes_[line] = gather(first, line < lines ? columns : 0);
    }
    if (sheet_.scale_type == DataType::FLOAT) {
      fetch_scales<uint32_t>();
    } else {
      fetch_scales<uint8_t>();
    }
  }

  // Calls store(line, term, its eight numbers) for the patch that was fetched. Sets `unfit` if the
  // terms do not hold a value.
  template <class Store>
  BLOCKSCALE_DEVICE void emit(uint32_t& unfit, const Store& store) const {
    Factors factors{};
    if constexpr (kFactors > 0) {
      if (last_factor_ >= 0) factors = checked_factors(unfit);
    }
#pragma unroll
    for (int line = 0; line < kPatchLines; ++line) {
      Chunk values;
#pragma unroll
      for (int at = 0; at < kChunk; ++at) {
        values[at] = value_of<kType>(codes_[line].code(at));
        if constexpr (kFactors > 0) values[at] *= factors[kFactors == kChunk ? at : line];
      }
      if constexpr (kBits > 8 && kType != DataType::BFLOAT16) unfit |= fit_terms(values) ? 0 : 1;
      split_into_terms(values, kType == DataType::BFLOAT16 ? 1 : sheet_.terms,
                       [&](int term, const uint4& numbers) { store(line, term, numbers); });
    }
  }

  // What the values of the patch that was fetched lack of their scale.
  BLOCKSCALE_DEVICE float late_scale() const {
    if constexpr (kFactors > 0) {
      if (sheet_.defers_scales) return split_scale(float_of(scales_[0])).late;
    }
    return 1;
  }

 private:
  static constexpr int kBits = type_info(kType).bits;
  using Packed = PackedChunk<kBits>;
  using Factors = std::array<float, kFactors>;

  // `count` codes from any place, and then zeros.
  BLOCKSCALE_DEVICE Packed gather(int64_t first, int count) const {
    const uint8_t* start = sheet_.data.base + first_byte(first, kBits);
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
    return Packed::of(codes);
  }

  // Factors past the last repeat it.
  BLOCKSCALE_DEVICE int offset_within(const Plane& plane, int at) const {
    return (min(at, last_factor_) >> plane.within.shift) * plane.within.step;
  }

  template <class Code>
  BLOCKSCALE_DEVICE void fetch_scales() {
    const Plane& plane = sheet_.scale;
    const Code* first =
        reinterpret_cast<const Code*>(plane.base) + origin_.scale + plane.k.offset(k_);
#pragma unroll
    for (int at = 0; at < kFactors; ++at)
      scales_[at] = load_global(first + offset_within(plane, at));
  }

  BLOCKSCALE_DEVICE float early_global(int64_t offset) const {
    const auto* values = reinterpret_cast<const float*>(sheet_.global.base);
    const float global = values == nullptr ? sheet_.constant_global : load_global(values + offset);
    return sheet_.defers_global ? split_global(global).early : global;
  }

  BLOCKSCALE_DEVICE Factors checked_factors(uint32_t& unfit) const {
    Factors factors;
    visit_type<DataType::FP8_E8M0, DataType::FP8_E4M3, DataType::FLOAT>(
        sheet_.scale_type, [&]<DataType kScale>() {
#pragma unroll
          for (int at = 0; at < kFactors; ++at) factors[at] = value_of<kScale>(scales_[at]);
        });
    if (sheet_.defers_scales) {
      const float early = split_scale(factors[0]).early;
#pragma unroll
      for (float& factor : factors) factor = early;
    } else if (sheet_.has_global) {
      const Plane& plane = sheet_.global;
#pragma unroll
      for (int at = 0; at < kFactors; ++at) {
        const float global =
            sheet_.has_one_global
                ? global_
                : early_global(origin_.global + plane.k.offset(k_) + offset_within(plane, at));
        factors[at] = checked_product(factors[at], global, unfit);
      }
    }
    // An element of a named format times a factor within these fits.
    bool is_safe = true;
#pragma unroll
    for (const float factor : factors)
      is_safe &= magnitude_bits(factor) - bits_of(0x1p-80F) <= bits_of(0x1p80F) - bits_of(0x1p-80F);
    if (!is_safe) unfit |= has_unfit_values(codes_, factors, sheet_.terms);
    return factors;
  }

  static __device__ __noinline__ uint32_t has_unfit_values(std::array<Packed, kPatchLines> codes,
                                                           Factors factors, int terms) {
    uint32_t unfit = 0;
#pragma unroll 1
    for (int line = 0; line < kPatchLines; ++line) {
#pragma unroll
      for (int at = 0; at < kChunk; ++at) {
        checked_product(value_of<kType>(codes[line].code(at)),
                        factors[kFactors == kChunk ? at : line], unfit,
                        terms > 1 ? kLeastWithTerms : 0x1p-126F);
      }
    }
    return unfit;
  }

  const Sheet& sheet_;
  SheetOrigin origin_;
  int rows_;
  float global_ = 1;
  int k_ = 0;
  int last_factor_ = -1;  // Negative if the patch lies outside the operand.
  std::array<Packed, kPatchLines> codes_;
  std::array<uint32_t, kFactors> scales_;
};

// Calls use(the sheet's reader), so that a loop along K has no choice of type in it.
template <class Use>
BLOCKSCALE_DEVICE void with_reader(const Sheet& sheet, const SheetOrigin& origin, int rows,
                                   const Use& use) {
  const auto read_as = [&]<DataType kType>() {
    if constexpr (type_info(kType).bits > 8) {
      use(SheetReader<kType, 0>(sheet, origin, rows));
    } else if (sheet.has_column_factors) {
      use(SheetReader<kType, kChunk>(sheet, origin, rows));
    } else {
      use(SheetReader<kType, kPatchLines>(sheet, origin, rows));
    }
  };
  if (!visit_element_type(sheet.type, read_as)) with_value_type(sheet.type, read_as);
}

}  // namespace blockscale::cuda
