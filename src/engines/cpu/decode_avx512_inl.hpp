// AVX-512 looks 32 words up at once, so a block becomes BF16 through a table for its scale. Part of
// decode_inl.hpp.

using BlockWords = std::array<uint16_t, kBlock>;

template <class Entry>
constexpr BlockWords block_words(const Entry& entry) {
  BlockWords words{};
  for (int at = 0; at < kBlock; ++at) words[at] = static_cast<uint16_t>(entry(at));
  return words;
}

HWY_INLINE __m512i load(const BlockWords& words) { return _mm512_loadu_si512(words.data()); }

template <class Format>
class Decoder {
  static constexpr TypeInfo kInfo = Format::kInfo;
  static constexpr bool kIsInteger = kInfo.encoding == Encoding::kSigned;
  static constexpr int kShift = 7 - kInfo.mantissa_bits;
  // FP8 looks up only its codes for Inf and NaN, which wrap round to come first, and its subnormal
  // ones. The table ends with what to add to the others.
  static constexpr int kTopCodes = kInfo.encoding == Encoding::kIeee ? 1 << kInfo.mantissa_bits : 1;

  static constexpr size_t kEachScale = kInfo.bits == 6 ? 2 : 1;

  struct alignas(64) Tables : std::array<BlockWords, 256 * kEachScale> {
    Tables() : std::array<BlockWords, 256 * kEachScale>() {
      for (int row = 0; row < int{256 * kEachScale}; ++row) {
        const float scale = Format::scale(row / int{kEachScale});
        (*this)[row] = block_words([&](int at) -> uint32_t {
          if (kIsInteger) return at % 2 * (bits_of(scale * power_of_two(-kInfo.bias)) >> 16);
          if (kInfo.bits == 8 && at >= kBlock - 2)
            return (bits_of(scale) >> 16) - (kInfo.bias << 7) - (kTopCodes << kShift);
          const int code =
              kInfo.bits == 8 ? (at - kTopCodes) & 0x7f : (row * kBlock + at) % (1 << kInfo.bits);
          return bits_of(decode(kInfo, code) * scale) >> 16;
        });
      }
    }
  };

  static const Tables& tables() {
    static const Tables all;
    return all;
  }

  HWY_INLINE __m512i fp4(const uint8_t* codes, const uint8_t* scales) const {
    static constexpr BlockWords kShifts = block_words([](int at) { return at / 8 * 4; });
    const __m512i indices = _mm512_srlv_epi16(
        _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes))),
        load(kShifts));
    const __m512i values = _mm512_permutexvar_epi16(indices, load(tables_[scales[0]]));
    if constexpr (Format::kIsMx) return values;
    return _mm512_mask_permutexvar_epi16(values, 0xf0f0f0f0U, indices, load(tables_[scales[1]]));
  }

  HWY_INLINE __m512i fp6(const uint8_t* codes, const uint8_t* scales) const {
    // Half of the codes lie in the block's first 16 bytes, and half in its last 16.
    static constexpr BlockWords kBytes =
        block_words([](int at) { return (at * 6 / 8 - at / 16 * 8) * 0x101 + 0x100; });
    static constexpr BlockWords kShifts = block_words([](int at) { return at * 6 % 8; });
    const __m512i bytes = _mm512_mask_broadcast_i32x4(
        _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes))), 0xff00,
        _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + 8)));
    const __m512i indices =
        _mm512_srlv_epi16(_mm512_shuffle_epi8(bytes, load(kBytes)), load(kShifts));
    const BlockWords* table = &tables_[kEachScale * scales[0]];
    return _mm512_permutex2var_epi16(load(table[0]), indices, load(table[1]));
  }

  HWY_INLINE __m512i fp8(const uint8_t* codes, const uint8_t* scales) const {
    const BlockWords& table = tables_[scales[0]];
    const __m512i wide =
        _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)));
    const __m512i turned = _mm512_and_si512(_mm512_add_epi16(wide, _mm512_set1_epi16(kTopCodes)),
                                            _mm512_set1_epi16(0x7f));
    const __m512i normal = _mm512_add_epi16(
        _mm512_slli_epi16(turned, kShift),
        _mm512_set1_epi32(load_word<int>(reinterpret_cast<const uint8_t*>(&table[kBlock - 2]))));
    const __mmask32 is_special =
        _mm512_cmplt_epu16_mask(turned, _mm512_set1_epi16(kTopCodes + (1 << kInfo.mantissa_bits)));
    const __m512i magnitudes =
        _mm512_mask_permutexvar_epi16(normal, is_special, turned, load(table));
    return _mm512_ternarylogic_epi32(magnitudes, wide, _mm512_set1_epi16(-0x8000), 0xf8);
  }

  HWY_INLINE __m512 integers(const uint8_t* codes, const uint8_t* scales) const {
    const __m512i wide =
        _mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes)));
    const auto scale = load_word<float>(reinterpret_cast<const uint8_t*>(&tables_[scales[0]]));
    return _mm512_mul_ps(_mm512_cvtepi32_ps(wide), _mm512_set1_ps(scale));
  }

 public:
  // The element at a place among the pairs' halves. Their order is whichever costs least.
  static constexpr int element_at(int place) {
    if (kIsInteger) return place / 2 + place % 2 * 16;
    return kInfo.bits == 4 ? place % 8 * 4 + place / 8 : place;
  }

  HWY_INLINE __m512i pairs(const uint8_t* codes, const uint8_t* scales) const {
    if constexpr (kIsInteger) {
      return _mm512_or_si512(_mm512_srli_epi32(_mm512_castps_si512(integers(codes, scales)), 16),
                             _mm512_castps_si512(integers(codes + 16, scales)));
    } else if constexpr (kInfo.bits == 8) {
      return fp8(codes, scales);
    } else {
      return kInfo.bits == 4 ? fp4(codes, scales) : fp6(codes, scales);
    }
  }

  // The pairs' first halves, then their second ones.
  HWY_INLINE BlockFloats floats(const uint8_t* codes, const uint8_t* scales) const {
    if constexpr (kIsInteger)
      return {Vector{integers(codes, scales)}, Vector{integers(codes + 16, scales)}};
    const __m512i both = pairs(codes, scales);
    return {Vector{_mm512_castsi512_ps(_mm512_slli_epi32(both, 16))},
            Vector{_mm512_castsi512_ps(_mm512_and_si512(both, _mm512_set1_epi32(-0x10000)))}};
  }

  // In the order of K.
  template <Packing kPacking>
  HWY_INLINE void store(const uint8_t* codes, const uint8_t* scales, Word* words) const {
    static constexpr BlockWords kPlaces = block_words([](int element) {
      int place = 0;
      while (element_at(place) != element) ++place;
      return place;
    });
    const __m512i both = pairs(codes, scales);
    if constexpr (kPacking == Packing::kPairs) {
      _mm512_storeu_si512(words,
                          kPlaces[1] == 1 ? both : _mm512_permutexvar_epi16(load(kPlaces), both));
    } else {
      static constexpr std::array kHalves{block_words([](int at) { return kPlaces[at / 2]; }),
                                          block_words([](int at) { return kPlaces[16 + at / 2]; })};
      for (int64_t half = 0; half < 2; ++half) {
        _mm512_storeu_si512(words + half * kLanes,
                            _mm512_maskz_permutexvar_epi16(0xaaaaaaaaU, load(kHalves[half]), both));
      }
    }
  }

  // Puts the other operand's block into the order of pairs() or floats().
  template <Packing kPacking>
  static HWY_INLINE void arrange(const Word* from, Word* to) {
    if constexpr (kPacking == Packing::kPairs) {
      static constexpr BlockWords kElements = block_words(element_at);
      _mm512_storeu_si512(to, _mm512_permutexvar_epi16(load(kElements), _mm512_loadu_si512(from)));
    } else {
      static constexpr std::array kElements{block_words([](int at) { return element_at(at & ~1); }),
                                            block_words([](int at) { return element_at(at | 1); })};
      for (int64_t half = 0; half < 2; ++half) {
        _mm512_storeu_si512(to + half * kLanes, _mm512_permutex2var_epi32(
                                                    _mm512_loadu_si512(from), load(kElements[half]),
                                                    _mm512_loadu_si512(from + kLanes)));
      }
    }
  }

 private:
  const Tables& tables_ = tables();
};
