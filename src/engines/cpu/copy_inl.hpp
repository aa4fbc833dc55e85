// Packs contiguous operands that have no scales. Part of kernels.cpp.

// FP32 kernels take a value with no scale as it is, unless a later factor is large.
HWY_INLINE bool checks_plain_values(const PackJob& job) {
  return job.packing == Packing::kPairs || job.smallest > 0x1p-126F;
}

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
HWY_INLINE bool has_plain_rows(const OperandMatrix& matrix) {
  const auto& [data, scale, global] = matrix;
  return data.base != nullptr && data.across.stride == 1 && data.across.block == 1 &&
         scale.type == DataType::NOT_SET && global.type == DataType::NOT_SET;
}

template <DataType kType>
HWY_INLINE Vector load_plain(const uint8_t* bytes) {
  if constexpr (kType == DataType::FLOAT) {
    return hn::LoadU(Tag(), reinterpret_cast<const float*>(bytes));
  } else {
    using Narrow = std::conditional_t<kType == DataType::HALF, hwy::float16_t, hwy::bfloat16_t>;
    const auto codes =
        hn::LoadU(hn::Rebind<uint16_t, Tag>(), reinterpret_cast<const uint16_t*>(bytes));
    return hn::PromoteTo(Tag(), hn::BitCast(hn::Rebind<Narrow, Tag>(), codes));
  }
}

HWY_INLINE bool can_copy_floats(const PackJob& job) {
  return job.packing == Packing::kFloats && job.depth >= kLanes &&
         is_wide_float(job.operand.data.type) && has_plain_rows(job.operand);
}

template <DataType kType>
HWY_NOINLINE bool copy_as_floats(const PackJob& job, Word* words, int64_t pitch, int rows_ahead) {
  constexpr int64_t kSize = type_info(kType).bits / 8;
  const WordTag d;
  const Matrix data = job.operand.data;
  const int64_t last = job.depth - kLanes;
  const int64_t ahead = kSize * rows_ahead * data.down.stride;
  // Of twice the magnitude less one, so that zero wraps round to the largest.
  auto least = hn::Set(d, ~0U);
  for (int64_t row = job.first_row, end = row + job.rows; row < end; ++row, words += pitch) {
    const uint8_t* from = data.base + kSize * (data.row(row).origin + job.first_k);
    const auto copy = [&](int64_t at) BLOCKSCALE_INLINED {
      if (ahead != 0) prefetch(from + kSize * at, ahead);
      const auto bits = hn::BitCast(d, load_plain<kType>(from + kSize * at));
      least = hn::Min(least, hn::Sub(hn::Add(bits, bits), hn::Set(d, 1)));
      hn::StoreU(bits, d, words + at);
    };
    for (int64_t at = 0; at < last; at += kLanes) copy(at);
    copy(last);
  }
  return !checks_plain_values(job) ||
         hn::GetLane(hn::MinOfLanes(d, least)) >= 2 * bits_of(job.smallest) - 1;
}

// To words[row][k], asking for the row `rows_ahead` further on. Returns whether every value was
// fit.
HWY_INLINE bool copy_floats(const PackJob& job, Word* words, int64_t pitch, int rows_ahead) {
  using enum DataType;
  const DataType type = job.operand.data.type;
  if (type == FLOAT) return copy_as_floats<FLOAT>(job, words, pitch, rows_ahead);
  return type == HALF ? copy_as_floats<HALF>(job, words, pitch, rows_ahead)
                      : copy_as_floats<BFLOAT16>(job, words, pitch, rows_ahead);
}
#endif

#if HWY_TARGET == HWY_AVX3
// Contiguous BF16 needs no widening to become pairs.
class PairCopier {
 public:
  HWY_INLINE PairCopier() : least_(hn::Set(Codes(), 0xffff)) {}

  static bool takes(const PackJob& job, const OperandMatrix& matrix) {
    return job.packing == Packing::kPairs && matrix.data.type == DataType::BFLOAT16 &&
           has_plain_rows(matrix);
  }

  // Both write whole vectors, and return whether every value was fit.
  HWY_INLINE bool along_k(const PackJob& job, Word* words, int64_t pitch) {
    const Matrix data = job.operand.data;
    for (int64_t row = 0; row < job.rows; ++row, words += pitch) {
      const uint16_t* from = line_at(data, job.first_row + row, job.first_k);
      for_each_vector(job.depth, [&](int64_t at, auto mask) BLOCKSCALE_INLINED {
        hn::StoreU(hn::BitCast(WordTag(), load(mask, from + at)), WordTag(), words + at / 2);
      });
    }
    return all_fit(job);
  }

  HWY_INLINE bool across_k(const PackJob& job, Word* words, int64_t pitch) {
    const Matrix data = job.operand.data.transposed();
    // Lines lie too far apart for the processor to foresee.
    const int64_t ahead = 2 * data.down.stride * (job.rows > 4 * kCodes ? 4 : 16);
    for (int64_t k = 0; k < job.depth; k += 2, words += pitch) {
      const bool has_high = k + 1 < job.depth;
      const uint16_t* low = line_at(data, job.first_k + k, job.first_row);
      const uint16_t* high = line_at(data, job.first_k + k + (has_high ? 1 : 0), job.first_row);
      for_each_vector(job.rows, [&](int64_t at, auto mask) BLOCKSCALE_INLINED {
        prefetch(low + at, ahead);
        prefetch(high + at, ahead);
        const __m512i lows = load(mask, low + at).raw;
        const __m512i highs = (has_high ? load(mask, high + at) : hn::Zero(Codes())).raw;
        for (int64_t half = 0; half < 2 && at + half * kLanes < job.rows; ++half) {
          const __m512i places = _mm512_loadu_si512(&kByTurns[half * kCodes]);
          _mm512_storeu_si512(words + at + half * kLanes,
                              _mm512_permutex2var_epi16(lows, places, highs));
        }
      });
    }
    return all_fit(job);
  }

 private:
  using Codes = hn::Repartition<uint16_t, Tag>;
  static constexpr int64_t kCodes = 2 * kLanes;
  static constexpr auto kByTurns = [] {
    std::array<uint16_t, 2 * kCodes> places{};
    for (size_t at = 0; at < places.size(); ++at) places[at] = at / 2 + at % 2 * kCodes;
    return places;
  }();

  static HWY_INLINE const uint16_t* line_at(const Matrix& data, int64_t line, int64_t first) {
    return reinterpret_cast<const uint16_t*>(data.base) + (data.row(line).origin + first);
  }

  template <class Visit>
  static HWY_INLINE void for_each_vector(int64_t count, const Visit& visit) {
    int64_t at = 0;
    for (; at + kCodes <= count; at += kCodes) visit(at, lanes_below(Codes(), kCodes));
    if (at < count) visit(at, lanes_below(Codes(), count - at));
  }

  HWY_INLINE hn::Vec<Codes> load(hn::Mask<Codes> mask, const uint16_t* from) {
    const auto codes = hn::MaskedLoad(mask, Codes(), from);
    least_ = hn::Min(least_, hn::Sub(hn::Add(codes, codes), hn::Set(Codes(), 1)));
    return codes;
  }

  HWY_INLINE bool all_fit(const PackJob& job) const {
    const auto bound = static_cast<uint16_t>(2 * (bits_of(job.smallest) >> 16) - 1);
    return hn::AllFalse(Codes(), hn::Lt(least_, hn::Set(Codes(), bound)));
  }

  // Of twice the magnitude less one, so that zero wraps round to the largest.
  hn::Vec<Codes> least_;
};
#endif
