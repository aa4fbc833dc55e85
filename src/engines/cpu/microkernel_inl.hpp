// The register tile of matmul, over any multiply-add of words. Part of kernels.cpp.

using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;

constexpr int64_t kLanes = hn::MaxLanes(Tag());
constexpr int kVectors = kLanes == 1 ? 4 : 2;
// The sums fill three quarters of the vector registers.
constexpr int kRows = (HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 24 : 12) / kVectors;

struct Fp32MultiplyAdd {
  static HWY_INLINE Vector apply(Vector a, Vector b, Vector sum) { return hn::MulAdd(a, b, sum); }
};

#if HWY_TARGET == HWY_AVX3
// Assembly, since the intrinsic would need a second target for this one instruction.
struct Bf16MultiplyAdd {
  static HWY_INLINE Vector apply(Vector a, Vector b, Vector sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};
#endif

template <class MultiplyAdd, int kTileRows>
HWY_NOINLINE void multiply_tile(int words, const Word* a, int64_t a_pitch, const Word* b, float* c,
                                int64_t c_pitch, bool accumulate) {
  const Tag d;
  const hn::RebindToUnsigned<Tag> bits;
  std::array<std::array<Vector, kVectors>, kTileRows> sums;
  BLOCKSCALE_UNROLL for (int row = 0; row < kTileRows; ++row) {
    BLOCKSCALE_UNROLL for (int at = 0; at < kVectors; ++at) {
      sums[row][at] = hn::Zero(d);
      __builtin_prefetch(c + row * c_pitch + at * kLanes, 1);
    }
  }
  for (int k = 0; k < words; ++k, b += kVectors * kLanes) {
    std::array<Vector, kVectors> columns;
    BLOCKSCALE_UNROLL for (int at = 0; at < kVectors; ++at) {
      columns[at] = hn::BitCast(d, hn::LoadU(bits, b + at * kLanes));
    }
    BLOCKSCALE_UNROLL for (int row = 0; row < kTileRows; ++row) {
      const Vector value = hn::BitCast(d, hn::Set(bits, a[row * a_pitch + k]));
      BLOCKSCALE_UNROLL for (int at = 0; at < kVectors; ++at) {
        sums[row][at] = MultiplyAdd::apply(value, columns[at], sums[row][at]);
      }
    }
  }
  BLOCKSCALE_UNROLL for (int row = 0; row < kTileRows; ++row) {
    BLOCKSCALE_UNROLL for (int at = 0; at < kVectors; ++at) {
      float* out = c + row * c_pitch + at * kLanes;
      hn::StoreU(accumulate ? hn::Add(sums[row][at], hn::LoadU(d, out)) : sums[row][at], d, out);
    }
  }
}

template <class MultiplyAdd, int kMostRows = kRows>
void multiply(int rows, int words, const Word* a, int64_t a_pitch, const Word* b, float* c,
              int64_t c_pitch, bool accumulate) {
  if constexpr (kMostRows > 1) {
    if (rows < kMostRows) {
      multiply<MultiplyAdd, kMostRows - 1>(rows, words, a, a_pitch, b, c, c_pitch, accumulate);
      return;
    }
  }
  multiply_tile<MultiplyAdd, kMostRows>(words, a, a_pitch, b, c, c_pitch, accumulate);
}
