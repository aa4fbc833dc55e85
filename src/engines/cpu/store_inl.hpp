// FP32 values to rows of elements. Part of kernels.cpp.

template <int kBits>
HWY_INLINE void pack_codes(const uint8_t* HWY_RESTRICT codes, int count,
                           uint8_t* HWY_RESTRICT bytes) {
  if constexpr (kBits == 4) {
    for (ptrdiff_t i = 0; i < count / 2; ++i) {
      const auto two = load_word<uint16_t>(codes + 2 * i);
      bytes[i] = static_cast<uint8_t>(two | two >> 4);
    }
  } else {
    HWY_ALIGN std::array<uint32_t, kSpanLength / 4> groups;
    for (ptrdiff_t i = 0; i < count / 4; ++i) {
      const auto four = load_word<uint32_t>(codes + 4 * i);
      const uint32_t twos = (four & 0x003f003fU) | (four >> 2 & 0x0fc00fc0U);
      groups[i] = (twos & 0xfff) | (twos >> 16 << 12);
    }
    ptrdiff_t i = 0;
#if HWY_TARGET != HWY_SCALAR
    // Each store runs on into the next one's place.
    static constexpr std::array<uint8_t, 16> kThrees{0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14};
    const hn::Full128<uint8_t> d;
    for (; i + 6 <= count / 4; i += 4) {
      hn::StoreU(hn::TableLookupBytes(hn::Load(d, reinterpret_cast<const uint8_t*>(&groups[i])),
                                      hn::LoadU(d, kThrees.data())),
                 d, bytes + 3 * i);
    }
#endif
    for (; i < count / 4; ++i) std::memcpy(bytes + 3 * i, &groups[i], 3);
  }
}

// Codes of a byte each, into a line of at most 8 bits.
template <int kBits>
HWY_INLINE void store_codes(const Line& line, int64_t first, int count, const uint8_t* codes) {
  const int64_t start = line.offset(first);
  const auto [begin, end] = aligned_part(start, line.axis.stride, count, kBits);
  uint8_t* bytes = line.base + first_byte(start + begin, kBits);
  if constexpr (kBits == 8) {
    std::memcpy(bytes, codes, end);
  } else {
    pack_codes<kBits>(codes + begin, end - begin, bytes);
  }
  const auto store_one = [&](int i) {
    store_code(line.base, start + i * line.axis.stride, kBits, codes[i]);
  };
  for (int i = 0; i < begin; ++i) store_one(i);
  for (int i = end; i < count; ++i) store_one(i);
}

// The processor converts FP16. Returns how many values it took.
HWY_INLINE int store_halves([[maybe_unused]] const float* values, [[maybe_unused]] int count,
                            [[maybe_unused]] uint8_t* bytes) {
  int done = 0;
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  const hn::Rebind<hwy::float16_t, Tag> d;
  for (; done + kLanes <= count; done += kLanes) {
    const Vector floats = hn::LoadU(Tag(), values + done);
    // NaN gets the codec's one code.
    const Vector fixed = hn::IfThenElse(hn::IsNaN(floats), broadcast(kMagnitudeMask), floats);
    hn::StoreU(hn::DemoteTo(d, fixed), d, reinterpret_cast<hwy::float16_t*>(bytes) + done);
  }
#endif
  return done;
}

// Values are encoded in chunks of a fixed length, which leave the compiler no scalar loop.
constexpr int64_t kStoreChunk = 32;

template <DataType kType>
HWY_INLINE void encode_run(const float* HWY_RESTRICT values, int count, int64_t stride,
                           uint8_t* HWY_RESTRICT bytes) {
  static constexpr TypeInfo kInfo = type_info(kType);
  const bool converts = kType == DataType::HALF && stride == 1;
#pragma GCC unroll 1
  for (int i = converts ? store_halves(values, count, bytes) : 0; i < count; ++i)
    store_whole_code(bytes, i * stride, kInfo.bits, encode(kInfo, values[i]));
}

template <DataType kType>
HWY_INLINE void encode_short_run(const float* values, int count, uint8_t* bytes) {
#if HWY_TARGET == HWY_AVX3
  constexpr int64_t kSize = type_info(kType).bits / 8;
  HWY_ALIGN std::array<float, kStoreChunk> padded;
  HWY_ALIGN std::array<uint8_t, kSize * kStoreChunk> codes;
  const Tag d;
  for (int64_t at = 0; at < kStoreChunk; at += kLanes)
    hn::Store(hn::MaskedLoad(lanes_below(d, count - at), d, values + at), d, &padded[at]);
  encode_run<kType>(padded.data(), kStoreChunk, 1, codes.data());
  const hn::CappedTag<uint8_t, kSize * kStoreChunk> out;
  for (int64_t at = 0; at < kSize * kStoreChunk; at += hn::MaxLanes(out))
    hn::BlendedStore(hn::Load(out, &codes[at]), lanes_below(out, kSize * count - at), out,
                     bytes + at);
#else
  encode_run<kType>(values, count, 1, bytes);
#endif
}

template <DataType kType>
HWY_NOINLINE void store_rows_as(const Matrix& matrix, const Patch& patch, const float* values,
                                int64_t pitch) {
  static constexpr TypeInfo kInfo = type_info(kType);
  constexpr int64_t kSize = kInfo.bits / 8;
  const Matrix to = matrix;  // Stores of bytes could change the original.
  const int64_t first = patch.first_column;
  const auto count = static_cast<int>(patch.columns);
  // The processor does not foresee the jump to the next row of a tile.
  const int64_t ahead = 2 * kSize * to.down.stride;
  for (int64_t row = patch.first_row, end = row + patch.rows; row < end; ++row, values += pitch) {
    const Line line = to.row(row);
    if constexpr (kInfo.bits < 8) {
      HWY_ALIGN std::array<uint8_t, kSpanLength> codes;
      for (int i = 0; i < count; ++i) codes[i] = static_cast<uint8_t>(encode(kInfo, values[i]));
      store_codes<kInfo.bits>(line, first, count, codes.data());
    } else if (uint8_t* bytes = line.base + kSize * line.offset(first); line.axis.stride != 1) {
      encode_run<kType>(values, count, line.axis.stride, bytes);
    } else if (count < kStoreChunk) {
      encode_short_run<kType>(values, count, bytes);
    } else {
      for (int64_t done = 0; done < count; done += kStoreChunk) {
        const int64_t at =
            std::min(done, count - kStoreChunk);  // The last overlaps the one before.
        for (int64_t byte = 0; byte < kSize * kStoreChunk; byte += 64)
          prefetch(bytes, ahead + kSize * at + byte);
        encode_run<kType>(values + at, kStoreChunk, 1, bytes + kSize * at);
      }
    }
  }
}

void store_rows(const Matrix& to, const Patch& patch, const float* values, int64_t pitch) {
  const auto store = [&]<DataType kType>() { store_rows_as<kType>(to, patch, values, pitch); };
  if (visit_common_type(to.type, store)) return;
  const TypeInfo info = type_info(to.type);
  for (int64_t row = 0; row < patch.rows; ++row) {
    const Line line = to.row(patch.first_row + row);
    for (int64_t at = 0; at < patch.columns; ++at) {
      store_code(line.base, line.offset(patch.first_column + at), info.bits,
                 encode(info, values[row * pitch + at]));
    }
  }
}

// Up to kSpanLength values.
HWY_INLINE void store_line(const Line& line, int64_t first, int count, const float* values) {
  store_rows({line.base, line.type, line.constant, line.origin, {}, line.axis},
             {0, 0, 1, first, count}, values, 0);
}
