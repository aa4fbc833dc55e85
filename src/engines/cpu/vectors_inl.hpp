// What all vector code shares. Part of kernels.cpp.

using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;
using WordTag = hn::RebindToUnsigned<Tag>;

constexpr int64_t kLanes = hn::MaxLanes(Tag());
constexpr int kRegisters = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 32 : 16;

// Words of any packing travel as floats.
HWY_INLINE Vector load_words(const Word* words) {
  return hn::BitCast(Tag(), hn::LoadU(WordTag(), words));
}
HWY_INLINE Vector broadcast(Word word) { return hn::BitCast(Tag(), hn::Set(WordTag(), word)); }
HWY_INLINE void store_words(Vector vector, Word* words) {
  hn::StoreU(hn::BitCast(WordTag(), vector), WordTag(), words);
}

// For any count.
template <class D>
HWY_INLINE hn::Mask<D> lanes_below(D d, int64_t count) {
  return hn::FirstN(d, std::clamp<int64_t>(count, 0, hn::MaxLanes(d)));
}

// The address may lie past any buffer.
HWY_INLINE void prefetch(const void* near, int64_t ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(near) + ahead));
}

#if HWY_TARGET != HWY_SCALAR
// Moves the fields of codes at the top of 16 bits into those of FP16, whose conversion also takes
// subnormal codes. The bias stays FP16's.
template <DataType kType, class D>
HWY_INLINE hn::Vec<D> half_fields(D d, hn::Vec<D> top) {
  constexpr TypeInfo kInfo = type_info(kType);
  constexpr int kDown = 5 - (kInfo.bits - 1 - kInfo.mantissa_bits);
  if constexpr (kDown == 0) return top;
  constexpr auto kFields =
      static_cast<int16_t>(0x8000 | (codec::sign_bit(kInfo) - 1) << (10 - kInfo.mantissa_bits));
  const auto fields = hn::And(hn::ShiftRight<kDown>(top), hn::Set(d, kFields));
  if constexpr (kInfo.encoding != Encoding::kNanAtTop) return fields;
  // Only NaN's code carries into the top bit of the exponent.
  return hn::Or(fields, hn::And(hn::Add(fields, hn::Set(d, 0x80)), hn::Set(d, 0x4000)));
}
#endif

struct Fp32MultiplyAdd {
  static constexpr Packing kPacking = Packing::kFloats;
  static HWY_INLINE Vector apply(Vector a, Vector b, Vector sum) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
    // With the intrinsic, GCC may keep an operand in memory though registers are free.
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
#else
    return hn::MulAdd(a, b, sum);
#endif
  }
};

#if HWY_TARGET == HWY_AVX3
// Assembly, since the intrinsic would need a second target for this one instruction.
struct Bf16MultiplyAdd {
  static constexpr Packing kPacking = Packing::kPairs;
  static HWY_INLINE Vector apply(Vector a, Vector b, Vector sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};
#endif

// Calls use.operator()<count>() for a count from 1 to kMost.
template <int kMost, class Use>
HWY_INLINE void with_count(int count, const Use& use) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, use);
  }
  use.template operator()<kMost>();
}
