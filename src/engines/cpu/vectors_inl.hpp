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

// The address may lie past any buffer.
HWY_INLINE void prefetch(const void* near, int64_t ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(near) + ahead));
}

struct Fp32MultiplyAdd {
  static constexpr Packing kPacking = Packing::kFloats;
  static HWY_INLINE Vector apply(Vector a, Vector b, Vector sum) {
#if HWY_TARGET == HWY_AVX3
    // With the intrinsic, GCC 12 may keep an operand in memory though registers are free.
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
