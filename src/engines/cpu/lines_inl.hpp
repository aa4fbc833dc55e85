// Runs of elements to FP32. Part of kernels.cpp, which compiles it for each instruction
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

// The processor converts FP16, which also holds FP8's values. Returns how many it took.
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
