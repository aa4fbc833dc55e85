// MXFP4 times MXINT8 or MXFP4, on x86. Doubled FP4 elements are small integers, so a block's sum is
// exact. The instructions want one side unsigned, which an offset makes it. Part of kernels.cpp.

using Fp4 = BlockFormat<DataType::FP4_E2M1>;
using ByteTag = hn::Repartition<uint8_t, Tag>;
using IntegerTag = hn::RebindToSigned<Tag>;

constexpr int kOffset = 12;
constexpr Word kOffsets = 0x01010101U * kOffset;
constexpr int kScaleWord = 8;
constexpr int kCancelWord = 9;

template <int kAdded>
constexpr auto kDoubledFp4 = [] {
  std::array<uint8_t, 16> bytes{};
  for (int code = 0; code < 16; ++code)
    bytes[code] = static_cast<uint8_t>(static_cast<int>(2 * decode(Fp4::kInfo, code)) + kAdded);
  return bytes;
}();

// Each lane has two 16-bit sums. They wrap round on the way, but a block's true ones fit.
struct PairedDot {
  using Halves = hn::Repartition<int16_t, Tag>;

  static HWY_INLINE Vector apply(Vector offset, Vector plain, Vector sums) {
    Vector products;
    asm("vpmaddubsw %2, %1, %0" : "=v"(products.raw) : "v"(offset.raw), "v"(plain.raw));
    return hn::BitCast(Tag(), hn::Add(hn::BitCast(Halves(), sums), hn::BitCast(Halves(), products)));
  }
  static HWY_INLINE Vector negated(Vector sums) {
    return hn::BitCast(Tag(), hn::Neg(hn::BitCast(Halves(), sums)));
  }
  static HWY_INLINE Vector as_floats(Vector sums) {
    asm("vpmaddwd %1, %0, %0" : "+v"(sums.raw) : "v"(broadcast(0x00010001).raw));
    return hn::ConvertTo(Tag(), hn::BitCast(IntegerTag(), sums));
  }
};

struct VnniDot {
  static HWY_INLINE Vector apply(Vector offset, Vector plain, Vector sums) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(offset.raw), "v"(plain.raw));
    return sums;
  }
  static HWY_INLINE Vector negated(Vector sums) {
    return hn::BitCast(Tag(), hn::Neg(hn::BitCast(IntegerTag(), sums)));
  }
  static HWY_INLINE Vector as_floats(Vector sums) {
    return hn::ConvertTo(Tag(), hn::BitCast(IntegerTag(), sums));
  }
};

// The offset side's scale is an exponent, to add to the bits of the other side's.
template <class Format, Packing kPacking>
HWY_NOINLINE void pack_integers(const PackJob& job, Word* words, int64_t pitch) {
  constexpr bool kIsOffset = kPacking == Packing::kOffsetIntegers;
  static constexpr auto kScales = [] {
    std::array<Word, 256> scales{};
    for (int byte = 0; byte < 256; ++byte) {
      const float unit = Format::kInfo.bits == 4 ? 0.5F : power_of_two(-Format::kInfo.bias);
      scales[byte] = kIsOffset ? bits_of(Format::scale(byte)) - bits_of(1)
                               : bits_of(Format::scale(byte) * unit / 2);
    }
    return scales;
  }();
  const hn::FixedTag<uint8_t, kBlock> d;
  const hn::FixedTag<uint32_t, kBlock / 4> quads;
  for_each_block<Format, kPacking>(
      job, words, pitch, [&](const uint8_t* codes, const uint8_t* scales, Word* out) {
        hn::Vec<decltype(d)> bytes;
        if constexpr (Format::kInfo.bits == 4) {
          const auto nibbles = hn::Shr(hn::BitCast(quads, hn::LoadDup128(d, codes)),
                                       hn::And(hn::Iota(quads, 0), hn::Set(quads, 4)));
          bytes = hn::TableLookupBytes(hn::LoadDup128(d, kDoubledFp4<kIsOffset ? kOffset : 0>.data()),
                                       hn::And(hn::BitCast(d, nibbles), hn::Set(d, 15)));
        } else {
          const hn::Half<decltype(d)> half;
          const auto low = hn::LoadU(half, codes);
          const auto high = hn::LoadU(half, codes + kBlock / 2);
          bytes = hn::Combine(d, hn::ConcatOdd(half, high, low), hn::ConcatEven(half, high, low));
        }
        hn::StoreU(hn::BitCast(quads, bytes), quads, out);
        out[kScaleWord] = kScales[*scales];
      });
}

template <class Dot>
void cancel_offsets(Word* panel, int words, int width) {
  for (int block = 0; block < words; block += kIntegerBlockWords) {
    for (int64_t column = 0; column < width; column += kLanes) {
      Word* first = panel + int64_t{block} * width + column;
      Vector sums = hn::Zero(Tag());
      BLOCKSCALE_UNROLL for (int64_t word = 0; word < kScaleWord; ++word)
        sums = Dot::apply(broadcast(kOffsets), load_words(first + word * width), sums);
      store_words(Dot::negated(sums), first + int64_t{kCancelWord} * width);
    }
  }
}

template <class Dot>
struct IntegerTile {
  template <int kRows, int kVectors>
  static HWY_NOINLINE void multiply(const Products& p, const Word* panel, float* c) {
    // A block's sums take the registers, so the real ones stay in the first cache.
    RegisterTile<kRows, kVectors> totals;
    start_tile<kRows, kVectors>(p, totals, c);
    asm("" : : "r"(&totals) : "memory");
    const int64_t width = p.width;
    const Word* end = p.strip + p.words;
    for (const Word* strip = p.strip; strip != end;
         strip += kIntegerBlockWords, panel += kIntegerBlockWords * width) {
      RegisterTile<kRows, kVectors> sums;
      for_each_register<kRows, kVectors>([&](int row, int at) {
        sums[row][at] = load_words(panel + kCancelWord * width + at * kLanes);
      });
      BLOCKSCALE_UNROLL for (int64_t word = 0; word < kScaleWord; ++word)
        add_products<Dot, kRows, kVectors>(sums, strip + word, panel + word * width);
      for_each_register<kRows, kVectors>([&](int row, int at) {
        const auto scale = hn::Add(hn::LoadU(WordTag(), panel + kScaleWord * width + at * kLanes),
                                   hn::Set(WordTag(), strip[row * kStripPitch + kScaleWord]));
        totals[row][at] =
            hn::MulAdd(Dot::as_floats(sums[row][at]), hn::BitCast(Tag(), scale), totals[row][at]);
      });
      asm("" : : "r"(&totals) : "memory");
    }
    store_tile<kRows, kVectors>(p, totals, c);
  }
};

// Every four lanes have a block. A packed row has a vector each of even elements, odd elements,
// what cancels the offsets, and scales.
template <class Dot>
struct IntegerStep {
  using Format = Fp4;
  static constexpr int64_t kBlocks = kLanes / 4;
  static constexpr int64_t kWords = 4 * kLanes;

  static HWY_INLINE void arrange(const Word* row, int64_t block, int64_t end, Word* to) {
    std::fill_n(to, kWords, 0);
    for (int64_t at = 0; at < std::min(kBlocks, end - block); ++at) {
      const Word* from = row + (block + at) * kIntegerBlockWords;
      std::memcpy(to + 4 * at, from, 16);
      std::memcpy(to + kLanes + 4 * at, from + 4, 16);
      std::fill_n(to + 3 * kLanes + 4 * at, 4, from[kScaleWord]);
    }
    const Vector even = Dot::apply(broadcast(kOffsets), load_words(to), hn::Zero(Tag()));
    store_words(Dot::negated(Dot::apply(broadcast(kOffsets), load_words(to + kLanes), even)),
                to + 2 * kLanes);
  }

  template <size_t kPacked>
  HWY_INLINE void add(const uint8_t* codes, const uint8_t* scales, const Word* packed,
                      std::array<Vector, kPacked>& sums) const {
    const ByteTag d;
    const auto doubled = [&](hn::Vec<ByteTag> nibbles) {
      return hn::BitCast(Tag(), hn::TableLookupBytes(hn::LoadDup128(d, kDoubledFp4<kOffset>.data()),
                                                     hn::And(nibbles, hn::Set(d, 15))));
    };
    const auto bytes = hn::LoadU(d, codes);
    const Vector even = doubled(bytes);
    const Vector odd = doubled(hn::BitCast(d, hn::ShiftRight<4>(hn::BitCast(WordTag(), bytes))));
    // Each block's scale byte goes to the top of its lanes, and from there to FP32's exponent.
    const auto places = hn::Or(hn::ShiftLeft<24>(hn::ShiftRight<2>(hn::Iota(WordTag(), 0))),
                               hn::Set(WordTag(), 0x808080));
    const Word four = load_word<std::conditional_t<kBlocks == 4, uint32_t, uint16_t>>(scales);
    const Vector scale = hn::BitCast(
        Tag(), hn::ShiftRight<1>(hn::TableLookupBytesOr0(hn::Set(WordTag(), four), places)));
    BLOCKSCALE_UNROLL for (size_t row = 0; row < kPacked; ++row, packed += kWords) {
      const Vector block = Dot::apply(odd, load_words(packed + kLanes),
                                      Dot::apply(even, load_words(packed), load_words(packed + 2 * kLanes)));
      sums[row] = hn::MulAdd(Dot::as_floats(block), hn::Mul(scale, load_words(packed + 3 * kLanes)), sums[row]);
    }
  }

  template <size_t kPacked>
  HWY_INLINE void add_some(const uint8_t* codes, const uint8_t* scales, int64_t blocks,
                           const Word* packed, std::array<Vector, kPacked>& sums) const {
    std::array<uint8_t, kBlocks * Fp4::kBytes> own_codes{};
    std::array<uint8_t, kBlocks> own_scales{};
    BLOCKSCALE_UNROLL for (int64_t at = 0; at < kBlocks - 1; ++at) {
      if (at >= blocks) break;
      std::memcpy(&own_codes[at * Fp4::kBytes], codes + at * Fp4::kBytes, Fp4::kBytes);
      own_scales[at] = scales[at];
    }
    add(own_codes.data(), own_scales.data(), packed, sums);
  }
};

template <class Dot>
constexpr Microkernel kIntegerKernel{.strip_packing = Packing::kOffsetIntegers,
                                     .panel_packing = Packing::kIntegers,
                                     .rows = kTileRows,
                                     .lanes = kLanes,
                                     .strip_depth = 1024,
                                     .stream_rows = kStreamRows,
                                     .multiply = multiply<IntegerTile<Dot>>,
                                     .stream = stream<IntegerStep<Dot>>,
                                     .finish_panel = cancel_offsets<Dot>};
