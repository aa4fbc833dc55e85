// Blocks of a named format to vectors, with their scales applied. Part of kernels.cpp.

template <DataType kElement, DataType kScaleType = DataType::FP8_E8M0>
struct BlockFormat {
  static constexpr DataType kType = kElement;
  static constexpr TypeInfo kInfo = type_info(kElement);
  static constexpr bool kIsMx = kScaleType == DataType::FP8_E8M0;
  static constexpr int64_t kBytes = kBlock * kInfo.bits / 8;
  static constexpr int64_t kScales = kIsMx ? 1 : 2;

  // Only zeros have a scale that is not tame.
  static constexpr float scale(int byte) {
    return decode(type_info(kScaleType),
                  kIsMx ? std::clamp(byte, kLeastTameScale, kLargestTameScale) : byte);
  }
};

template <class Visit>
HWY_INLINE void visit_format(const OperandMatrix& operand, const Visit& visit) {
  using enum DataType;
  if (operand.scale.type == FP8_E4M3) return visit(BlockFormat<FP4_E2M1, FP8_E4M3>());
  visit_element_type(operand.data.type, [&]<DataType kType>() { visit(BlockFormat<kType>()); });
}

struct CodeRow {
  const uint8_t* codes;
  const uint8_t* scales;
};

template <class Format>
HWY_INLINE CodeRow code_row(const PackJob& job, int64_t index) {
  const Line codes = job.operand.data.row(job.first_row + index);
  const Line scales = job.operand.scale.row(job.first_row + index);
  const int64_t block = job.first_k / kBlock;
  return {codes.base + first_byte(codes.origin, Format::kInfo.bits) + block * Format::kBytes,
          scales.base + scales.origin + block * Format::kScales};
}

HWY_INLINE bool are_all_tame(const uint8_t* scales, int64_t count) {
  constexpr uint8_t kRange = kLargestTameScale - kLeastTameScale;
#if HWY_TARGET == HWY_AVX3
  // Short rows are common, and the compiler would leave them to a scalar loop.
  const hn::Repartition<uint8_t, Tag> d;
  auto furthest = hn::Zero(d);
  for (int64_t at = 0; at < count; at += hn::MaxLanes(d)) {
    const auto mask = lanes_below(d, count - at);
    const auto above = hn::Sub(hn::MaskedLoad(mask, d, scales + at), hn::Set(d, kLeastTameScale));
    furthest = hn::Max(furthest, hn::IfThenElseZero(mask, above));
  }
  return hn::AllFalse(d, hn::Gt(furthest, hn::Set(d, kRange)));
#else
  uint8_t furthest = 0;
  for (int64_t at = 0; at < count; ++at)
    furthest = std::max(furthest, static_cast<uint8_t>(scales[at] - kLeastTameScale));
  return furthest <= kRange;
#endif
}

// Whether each block's scale is tame, or is smaller and has only zeros under it.
bool has_tame_scales(const PackJob& job) {
  if (job.operand.scale.type != DataType::FP8_E8M0) return true;
  const int64_t blocks = job.depth / kBlock;
  const Axis down = job.operand.scale.down;
  const int64_t together = down.stride == blocks && down.block == 1 ? job.rows : 1;
  const TypeInfo info = type_info(job.operand.data.type);
  const uint32_t magnitude = (1U << (info.bits - (info.encoding == Encoding::kSigned ? 0 : 1))) - 1;
  for (int64_t row = 0; row < job.rows; row += together) {
    const Line line = job.operand.scale.row(job.first_row + row);
    const uint8_t* scales = line.base + line.origin + job.first_k / kBlock;
    if (are_all_tame(scales, together * blocks)) continue;
    for (int64_t at = 0; at < together * blocks; ++at) {
      if (scales[at] > kLargestTameScale) return false;
      if (scales[at] >= kLeastTameScale) continue;
      const Line codes = job.operand.data.row(job.first_row + row + at / blocks);
      const int64_t first = codes.origin + job.first_k + at % blocks * kBlock;
      const uint8_t* bytes = codes.base + first_byte(first, info.bits);
      if (std::all_of(bytes, bytes + kBlock * info.bits / 8, std::logical_not())) continue;
      for (int i = 0; i < kBlock; ++i) {
        if ((load_code(bytes, i, info.bits) & magnitude) != 0) return false;
      }
    }
  }
  return true;
}

using BlockFloats = std::array<Vector, kBlock / kLanes>;

#if HWY_TARGET == HWY_AVX3
#include "engines/cpu/decode_avx512_inl.hpp"
#else
// Codes go through FP16.
template <class Format>
class Decoder {
  static constexpr TypeInfo kInfo = Format::kInfo;
  static constexpr bool kIsInteger = kInfo.encoding == Encoding::kSigned;
  using Halves = hn::Repartition<int16_t, Tag>;

  static constexpr auto kFactors = [] {
    std::array<float, 256> factors{};
    for (int byte = 0; byte < 256; ++byte) {
      const float scale = Format::scale(byte);
      factors[byte] =
          scale != scale ? scale : scale * power_of_two((kIsInteger ? 0 : 15) - kInfo.bias);
    }
    return factors;
  }();

  // A vector's codes come from 16 bytes that start here.
  static constexpr int window(int element) { return kInfo.bits == 6 && element >= 16 ? 8 : 0; }

  struct Spread {
    std::array<uint8_t, 2 * kBlock> bytes;    // The two that hold each code.
    std::array<int16_t, kBlock> multipliers;  // They move it to the top.
  };
  HWY_ALIGN static constexpr Spread kSpread = [] {
    Spread spread{};
    for (size_t at = 0; at < kBlock; ++at) {
      const int bit = static_cast<int>(at) * kInfo.bits - 8 * window(static_cast<int>(at));
      spread.bytes[2 * at] = bit / 8 % 16;
      spread.bytes[2 * at + 1] = (bit / 8 + 1) % 16;
      spread.multipliers[at] = static_cast<int16_t>(1 << (16 - kInfo.bits - bit % 8));
    }
    return spread;
  }();

  static HWY_INLINE hn::Vec<Halves> halves(const uint8_t* codes, int first) {
    const Halves d;
    const hn::Repartition<uint8_t, Tag> bytes;
    hn::Vec<Halves> top;
    if constexpr (kInfo.bits == 8) {
      top = hn::ShiftLeft<8>(
          hn::PromoteTo(d, hn::LoadU(hn::Rebind<uint8_t, Halves>(), codes + first)));
    } else {
      const auto spread = hn::TableLookupBytes(hn::LoadDup128(bytes, codes + window(first)),
                                               hn::LoadU(bytes, &kSpread.bytes[2 * first]));
      top = hn::Mul(hn::BitCast(d, spread), hn::LoadU(d, &kSpread.multipliers[first]));
    }
    return half_fields<Format::kType>(d, top);
  }

 public:
  // Puts the other operand's block into the order of floats().
  template <Packing>
  static HWY_INLINE void arrange(const Word* from, Word* to) {
    std::copy_n(from, kBlock, to);
  }

  HWY_INLINE BlockFloats floats(const uint8_t* codes, const uint8_t* scales) const {
    const Tag d;
    BlockFloats values;
    BLOCKSCALE_UNROLL for (int at = 0; at < kBlock / kLanes; ++at) {
      const int first = at * int{kLanes};
      if constexpr (kIsInteger) {
        const auto* integers = reinterpret_cast<const int8_t*>(codes + first);
        values[at] =
            hn::ConvertTo(d, hn::PromoteTo(hn::RebindToSigned<Tag>(),
                                           hn::LoadU(hn::Rebind<int8_t, Tag>(), integers)));
      } else {
        const hn::Half<Halves> half;
        const auto both = halves(codes, at / 2 * 2 * int{kLanes});
        const auto own = at % 2 == 0 ? hn::LowerHalf(half, both) : hn::UpperHalf(half, both);
        values[at] = hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, Tag>(), own));
      }
      values[at] =
          hn::Mul(values[at], hn::Set(d, kFactors[scales[first * Format::kScales / kBlock]]));
    }
    return values;
  }

  template <Packing>
  HWY_INLINE void store(const uint8_t* codes, const uint8_t* scales, Word* words) const {
    const BlockFloats values = floats(codes, scales);
    BLOCKSCALE_UNROLL for (int at = 0; at < kBlock / kLanes; ++at)
        store_words(values[at], words + at * kLanes);
  }
};
#endif

// Calls write(codes, scales, words) for each block.
template <class Format, Packing kPacking, class Write>
HWY_INLINE void for_each_block(const PackJob& job, Word* words, int64_t pitch, const Write& write) {
  constexpr int kWords = words_for(kPacking, kBlock);
  const int64_t blocks = job.depth / kBlock;
  for (int64_t index = 0; index < job.rows; ++index) {
    const auto [codes, scales] = code_row<Format>(job, index);
    Word* out = words + index * pitch;
    // No check of NVFP4's scales has brought them into the cache.
    if (!Format::kIsMx) prefetch(scales, job.rows * job.operand.scale.down.stride + 63);
#pragma GCC unroll 4
    for (int64_t at = 0; at < blocks; ++at)
      write(codes + at * Format::kBytes, scales + at * Format::kScales, out + at * kWords);
  }
}

template <class Format, Packing kPacking>
HWY_NOINLINE void decode_rows(const PackJob& job, Word* words, int64_t pitch) {
  const Decoder<Format> decoder;
  for_each_block<Format, kPacking>(job, words, pitch,
                                   [&](const uint8_t* codes, const uint8_t* scales, Word* out) {
                                     decoder.template store<kPacking>(codes, scales, out);
                                   });
}
