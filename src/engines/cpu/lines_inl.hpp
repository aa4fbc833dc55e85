// Runs of elements to FP32 and back. Part of kernels.cpp, which compiles it for each instruction
// set; the loops are written for the compiler to vectorise around the one codec.

template <class Visitor>
HWY_INLINE bool visit_common_type(DataType type, const Visitor& visit) {
  using enum DataType;
  return visit_type<FLOAT, BFLOAT16, HALF>(type, visit) || visit_element_type(type, visit);
}

// The fewest elements of a width that fill whole bytes.
constexpr int group_size(int bits) { return bits % 8 == 0 ? 1 : (bits == 4 ? 2 : 4); }

template <int kBits>
HWY_INLINE void unpack_codes(const uint8_t* HWY_RESTRICT bytes, int count,
                             uint8_t* HWY_RESTRICT codes) {
  if constexpr (kBits == 4) {
    for (ptrdiff_t i = 0; i < count / 2; ++i) {
      codes[2 * i] = bytes[i] & 15;
      codes[2 * i + 1] = bytes[i] >> 4;
    }
  } else {
    for (ptrdiff_t i = 0; i < count / 4; ++i) {
      codes[4 * i] = bytes[3 * i] & 63;
      codes[4 * i + 1] = (bytes[3 * i] >> 6) | ((bytes[3 * i + 1] & 15) << 2);
      codes[4 * i + 2] = (bytes[3 * i + 1] >> 4) | ((bytes[3 * i + 2] & 3) << 4);
      codes[4 * i + 3] = bytes[3 * i + 2] >> 2;
    }
  }
}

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

// Of `count` elements from offset `start`, [begin, end) are those in whole contiguous groups.
struct Aligned {
  int begin = 0;
  int end = 0;
};

HWY_INLINE Aligned aligned_part(int64_t start, int64_t stride, int count, int bits) {
  const int group = group_size(bits);
  const auto begin = static_cast<int>(-start & (group - 1));
  if (stride != 1 || begin >= count) return {};
  return {begin, begin + (count - begin) / group * group};
}

// The processor converts FP16, which also holds FP8's values. Both return how many they took.
template <DataType kType>
HWY_INLINE int load_through_halves([[maybe_unused]] const uint8_t* bytes,
                                   [[maybe_unused]] int count, [[maybe_unused]] float* values) {
  int done = 0;
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  using enum DataType;
  const hn::Rebind<int16_t, Tag> d;
  if constexpr (kType == HALF || kType == FP8_E5M2 || kType == FP8_E4M3) {
    for (; done + kLanes <= count; done += kLanes) {
      hn::Vec<decltype(d)> halves;
      if constexpr (kType == HALF) {
        halves = hn::LoadU(d, reinterpret_cast<const int16_t*>(bytes) + done);
      } else {
        const auto codes = hn::LoadU(hn::Rebind<uint8_t, Tag>(), bytes + done);
        halves = half_fields<kType>(d, hn::ShiftLeft<8>(hn::PromoteTo(d, codes)));
      }
      const Vector floats =
          hn::PromoteTo(Tag(), hn::BitCast(hn::Rebind<hwy::float16_t, Tag>(), halves));
      hn::StoreU(hn::Mul(floats, hn::Set(Tag(), power_of_two(15 - type_info(kType).bias))), Tag(),
                 values + done);
    }
  }
#endif
  return done;
}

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

template <DataType kType>
HWY_NOINLINE void load_run(const uint8_t* base, int64_t start, int64_t stride, int count,
                           float* HWY_RESTRICT values) {
  static constexpr TypeInfo kInfo = type_info(kType);
  const auto [begin, end] = aligned_part(start, stride, count, kInfo.bits);
  const uint8_t* HWY_RESTRICT bytes = base + first_byte(start + begin, kInfo.bits);
  float* HWY_RESTRICT aligned = values + begin;
  if constexpr (kInfo.bits >= 8) {
    for (int i = load_through_halves<kType>(bytes, end - begin, aligned); i < end - begin; ++i)
      aligned[i] = decode(kInfo, load_code(bytes, i, kInfo.bits));
  } else {
    HWY_ALIGN std::array<uint8_t, kSpanLength> codes;
    unpack_codes<kInfo.bits>(bytes, end - begin, codes.data());
    for (int i = 0; i < end - begin; ++i) aligned[i] = decode(kInfo, codes[i]);
  }
  const auto load_one = [&](int i) {
    values[i] = decode(kInfo, load_code(base, start + i * stride, kInfo.bits));
  };
  for (int i = 0; i < begin; ++i) load_one(i);
  for (int i = end; i < count; ++i) load_one(i);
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

template <DataType kType>
HWY_NOINLINE void store_run(const Line& line, int64_t first, int count,
                            const float* HWY_RESTRICT values) {
  static constexpr TypeInfo kInfo = type_info(kType);
  if constexpr (kInfo.bits < 8) {
    HWY_ALIGN std::array<uint8_t, kSpanLength> codes;
    for (int i = 0; i < count; ++i) codes[i] = static_cast<uint8_t>(encode(kInfo, values[i]));
    store_codes<kInfo.bits>(line, first, count, codes.data());
  } else {
    uint8_t* HWY_RESTRICT bytes = line.base + first_byte(line.offset(first), kInfo.bits);
    const auto store_each = [&](int64_t stride) BLOCKSCALE_INLINED {
      const bool converts = kType == DataType::HALF && stride == 1;
      for (int i = converts ? store_halves(values, count, bytes) : 0; i < count; ++i)
        store_whole_code(bytes, i * stride, kInfo.bits, encode(kInfo, values[i]));
    };
    line.axis.stride == 1 ? store_each(1) : store_each(line.axis.stride);
  }
}

// Only for contiguous lines, which may end before `first`.
HWY_INLINE void prefetch_line(const Line& line, int64_t first, int64_t count) {
  if (line.axis.stride != 1 || line.axis.block != 1) return;
  const int bits = type_info(line.type).bits;
  const int64_t end = end_byte(line.origin + first + count - 1, bits);
  for (int64_t at = first_byte(line.origin + first, bits); at < end; at += 64)
    prefetch(line.base, at);
}

HWY_INLINE void load_stored(const Line& line, int64_t start, int count, float* values) {
  const auto load = [&]<DataType kType>() {
    load_run<kType>(line.base, start, line.axis.stride, count, values);
  };
  if (visit_type<DataType::FP8_E8M0>(line.type, load) || visit_common_type(line.type, load)) return;
  const Line elements{line.base, line.type, 0, start, {line.axis.stride}};
  for (int i = 0; i < count; ++i) values[i] = elements.load(i);
}

// Calls `use` with the block size as a compile-time constant where it is a common one.
template <class Use>
HWY_INLINE void with_block_size(int64_t size, const Use& use) {
  if (size == 32) {
    use(std::integral_constant<int64_t, 32>());
  } else if (size == 16) {
    use(std::integral_constant<int64_t, 16>());
  } else {
    use(size);
  }
}

// Up to kSpanLength values; a block's value is repeated for each of its indices.
void load_line(const Line& line, int64_t first, int count, float* HWY_RESTRICT values) {
  if (line.base == nullptr || line.axis.stride == 0) {
    std::fill_n(values, count, line.load(0));
    return;
  }
  if (line.axis.block == 1) {
    load_stored(line, line.offset(first), count, values);
    return;
  }
  with_block_size(line.axis.block, [&](auto block) {
    HWY_ALIGN std::array<float, kSpanLength> stored;
    const int64_t skipped = first % block;
    const int64_t blocks = ceil_div(skipped + count, block);
    load_stored(line, line.origin + first / block * line.axis.stride, static_cast<int>(blocks),
                stored.data());
    for (int64_t at = 0; at < blocks; ++at) {
      const int64_t begin = at * block - skipped;
      if (begin >= 0 && begin + block <= count) {
        for (int64_t i = 0; i < block; ++i) values[begin + i] = stored[at];
      } else {
        std::fill(values + std::max<int64_t>(begin, 0),
                  values + std::min<int64_t>(begin + block, count), stored[at]);
      }
    }
  });
}

// Up to kSpanLength values.
void store_line(const Line& line, int64_t first, int count, const float* values) {
  const int64_t start = line.offset(first);
  const auto store = [&]<DataType kType>() { store_run<kType>(line, first, count, values); };
  if (visit_common_type(line.type, store)) return;
  const TypeInfo info = type_info(line.type);
  for (int i = 0; i < count; ++i) {
    store_code(line.base, start + i * line.axis.stride, info.bits, encode(info, values[i]));
  }
}
