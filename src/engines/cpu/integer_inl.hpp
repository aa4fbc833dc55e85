// MXFP4 times MXINT8 or MXFP4, on x86. Doubled FP4 elements are small integers, so a block's sum is
// exact. The instructions want one side unsigned, which an offset makes it. Part of kernels.cpp.

using Fp4 = BlockFormat<DataType::FP4_E2M1>;
using ByteTag = hn::Repartition<uint8_t, Tag>;
using IntegerTag = hn::RebindToSigned<Tag>;

constexpr int kOffset = 12;
constexpr Word kOffsets = 0x01010101U * kOffset;
constexpr int kScaleWord = 8;
constexpr int kCancelWord = 9;
constexpr int kIntegerDepth = 1024;
constexpr int kStripScales = kIntegerDepth / 4;  // Where they start in a row.

template <int kAdded>
constexpr auto kDoubledFp4 = [] {
  std::array<uint8_t, 16> bytes{};
  for (int code = 0; code < 16; ++code)
    bytes[code] =
        static_cast<uint8_t>(static_cast<int>(2 * blockscale::decode(Fp4::kInfo, code)) + kAdded);
  return bytes;
}();

// Each lane has two 16-bit sums. They wrap round on the way, but a block's true ones fit.
struct PairedDot {
  using Halves = hn::Repartition<int16_t, Tag>;

  static HWY_INLINE Vector apply(Vector offset, Vector plain, Vector sums) {
    Vector products;
    // As one statement, or the compiler reorders the sums and runs out of registers.
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+v"(sums.raw), "=&v"(products.raw)
        : "v"(offset.raw), "v"(plain.raw));
    return sums;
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

// A byte for each of the FP4 codes that fill half of a vector.
template <int kAdded, class Bytes>
HWY_INLINE void store_doubled(Bytes d, const uint8_t* codes, Word* words) {
  const hn::Repartition<uint16_t, Bytes> halves;
  const auto both = hn::PromoteTo(halves, hn::LoadU(hn::Half<Bytes>(), codes));
  const auto nibbles = hn::And(hn::Or(both, hn::ShiftLeft<4>(both)), hn::Set(halves, 0x0f0f));
  hn::StoreU(
      hn::TableLookupBytes(hn::LoadDup128(d, kDoubledFp4<kAdded>.data()), hn::BitCast(d, nibbles)),
      d, reinterpret_cast<uint8_t*>(words));
}

using BlockBytes = hn::FixedTag<uint8_t, kBlock>;

// Its scales are exponents, to add to the bits of the other operand's.
void pack_offset_integers(const PackJob& job, Word* words, int64_t pitch) {
  constexpr int64_t kTogether = kLanes / kScaleWord;
  const int64_t blocks = job.depth / kBlock;
  for (int64_t index = 0; index < job.rows; ++index) {
    const auto [codes, scales] = code_row<Fp4>(job, index);
    Word* HWY_RESTRICT out = words + index * pitch;
    int64_t at = 0;
#pragma GCC unroll 4
    for (; at + kTogether <= blocks; at += kTogether)
      store_doubled<kOffset>(ByteTag(), codes + at * Fp4::kBytes, out + at * kScaleWord);
    if (at < blocks)
      store_doubled<kOffset>(BlockBytes(), codes + at * Fp4::kBytes, out + at * kScaleWord);
    const WordTag d;
    for (at = 0; at + kLanes <= blocks; at += kLanes) {
      const auto bytes = hn::PromoteTo(d, hn::LoadU(hn::Rebind<uint8_t, Tag>(), scales + at));
      hn::StoreU(
          hn::ShiftLeft<23>(hn::Sub(hn::Max(bytes, hn::Set(d, kLeastTameScale)), hn::Set(d, 127))),
          d, out + kStripScales + at);
    }
    for (; at < blocks; ++at) out[kStripScales + at] = bits_of(Fp4::scale(scales[at])) - bits_of(1);
  }
}

template <class Format>
void pack_integers(const PackJob& job, Word* words, int64_t pitch) {
  // Of an integer, times that of the other operand's.
  constexpr float kUnit = (Format::kInfo.bits == 4 ? 0.5F : power_of_two(-Format::kInfo.bias)) / 2;
  for_each_block<Format, Packing::kIntegers>(
      job, words, pitch, [&](const uint8_t* codes, const uint8_t* scales, Word* out) {
        if constexpr (Format::kInfo.bits == 4) {
          store_doubled<0>(BlockBytes(), codes, out);
        } else {
          std::memcpy(out, codes, kBlock);
        }
        out[kScaleWord] = bits_of(Format::scale(*scales) * kUnit);
      });
}

template <class Dot>
void cancel_offsets(Word* panel, int words, int width) {
  for (int block = 0; block < words; block += kIntegerBlockWords) {
    for (int64_t column = 0; column < width; column += kLanes) {
      Word* first = panel + int64_t{block} * width + column;
      Vector sums = hn::Zero(Tag());
      BLOCKSCALE_UNROLL for (int64_t word = 0; word < kScaleWord; ++word) sums =
          Dot::apply(broadcast(kOffsets), load_words(first + word * width), sums);
      store_words(Dot::negated(sums), first + int64_t{kCancelWord} * width);
    }
  }
}

template <class Dot>
struct IntegerTile {
  template <int kRows, int kVectors>
  static HWY_NOINLINE void multiply(const Products& p, const Word* panel, float* c,
                                    Lookahead& lookahead) {
    // Each sum takes two registers: one for the block, and one for all blocks.
    if constexpr (kRows * kVectors > kTileRows) {
      Products half = p;
      multiply<kRows / 2, kVectors>(half, panel, c, lookahead);
      half.strip += kRows / 2 * kStripPitch;
      return multiply<kRows / 2, kVectors>(half, panel, c + kRows / 2 * p.sums_pitch, lookahead);
    }
    RegisterTile<kRows, kVectors> totals;
    start_tile<kRows, kVectors>(p, totals, c);
    Lookahead own = lookahead;
    const int64_t width = p.width;
    const Word* scales = p.strip + kStripScales;
    const Word* end = scales + p.words / kIntegerBlockWords;
    for (const Word* strip = p.strip; scales != end;
         strip += kScaleWord, ++scales, panel += kIntegerBlockWords * width) {
      own.ask(3);
      RegisterTile<kRows, kVectors> sums;
      for_each_register<kRows, kVectors>([&](int row, int at) {
        sums[row][at] = load_words(panel + kCancelWord * width + at * kLanes);
      });
      BLOCKSCALE_UNROLL for (int64_t word = 0; word < kScaleWord; ++word)
          add_products<Dot, kRows, kVectors>(sums, strip + word, panel + word * width);
      for_each_register<kRows, kVectors>([&](int row, int at) {
        const auto scale = hn::Add(hn::LoadU(WordTag(), panel + kScaleWord * width + at * kLanes),
                                   hn::Set(WordTag(), scales[row * kStripPitch]));
        totals[row][at] =
            hn::MulAdd(Dot::as_floats(sums[row][at]), hn::BitCast(Tag(), scale), totals[row][at]);
      });
    }
    lookahead = own;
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
  struct Decoded {
    Vector even;
    Vector odd;
    Vector scale;
  };

  static HWY_INLINE void arrange(const Word* row, int64_t block, int64_t end, Word* to) {
    std::fill_n(to, kWords, 0);
    for (int64_t at = 0; at < std::min(kBlocks, end - block); ++at) {
      const Word* from = row + (block + at) * kIntegerBlockWords;
      const hn::Full128<uint8_t> d;
      const auto low = hn::LoadU(d, reinterpret_cast<const uint8_t*>(from));
      const auto high = hn::LoadU(d, reinterpret_cast<const uint8_t*>(from + 4));
      hn::StoreU(hn::ConcatEven(d, high, low), d, reinterpret_cast<uint8_t*>(to + 4 * at));
      hn::StoreU(hn::ConcatOdd(d, high, low), d, reinterpret_cast<uint8_t*>(to + kLanes + 4 * at));
      std::fill_n(to + 3 * kLanes + 4 * at, 4, from[kScaleWord]);
    }
    const Vector even = Dot::apply(broadcast(kOffsets), load_words(to), hn::Zero(Tag()));
    store_words(Dot::negated(Dot::apply(broadcast(kOffsets), load_words(to + kLanes), even)),
                to + 2 * kLanes);
  }

  static HWY_INLINE Decoded decode(const uint8_t* codes, const uint8_t* scales) {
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
    return {even, odd, scale};
  }

  static HWY_INLINE Vector add(const Decoded& values, const Word* packed, Vector sum) {
    const Vector even =
        Dot::apply(values.even, load_words(packed), load_words(packed + 2 * kLanes));
    const Vector both = Dot::apply(values.odd, load_words(packed + kLanes), even);
    return hn::MulAdd(Dot::as_floats(both), hn::Mul(values.scale, load_words(packed + 3 * kLanes)),
                      sum);
  }
};

template <class Dot>
constexpr Microkernel kIntegerKernel{.strip_packing = Packing::kOffsetIntegers,
                                     .panel_packing = Packing::kIntegers,
                                     .rows = kTileRows,
                                     .lanes = kLanes,
                                     .strip_depth = kIntegerDepth,
                                     .stream_rows = std::min(kStreamRows, 6),
                                     .multiply = multiply<IntegerTile<Dot>>,
                                     .stream = stream<IntegerStep<Dot>>,
                                     .finish_panel = cancel_offsets<Dot>};
