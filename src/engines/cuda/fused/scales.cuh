// Where a thread finds the scales of its two rows of weights. Each of a row's four threads takes
// those of a quarter of a stage.
#pragma once

#include "engines/cuda/fused/stage.cuh"

namespace blockscale::cuda::fused {

// For each half of the thread's quarter, or just the first: both rows' bytes, sign-extended.
using Scales = std::array<uint32_t, 2>;

BLOCKSCALE_DEVICE uint32_t quarter() { return threadIdx.x % 4; }

// wgmma reads the tokens in their own order, so each of a row's four threads takes two of every 8
// codes. mma.sync takes any order, and there each thread has one block to itself. That block's two
// runs of 16 are the halves of the stage, and two of the threads swap them to spare bank conflicts.
BLOCKSCALE_DEVICE uint32_t own_run(int half) {
  return 2 * quarter() + (half ^ threadIdx.x / 2 % 2);
}

BLOCKSCALE_DEVICE uint32_t join_rows(int first, int second) {
  return __byte_perm(first, second, 0x5410);
}

// In the stages, where a Copier has put them.
template <int kBits, DataType kScale, Flavour kFlavour>
class StagedScales {
  static constexpr int kEach = stage_scales(kScale) / 4;
  using Layout = StageLayout<kBits, block_weights(kFlavour)>;

 public:
  BLOCKSCALE_DEVICE StagedScales(const Product& p, const Source& source, int first_row) : p_(p) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int skew =
          p.has_skewed_scales
              ? skew_of(scales_of(p, source, first_weight<kFlavour>() + first_row + row))
              : 0;
      offsets_[row] = (first_row + row) * kScaleRowBytes + skew + quarter() * kEach;
    }
  }

  BLOCKSCALE_DEVICE Scales load(const uint8_t* stage) const {
    const auto* bytes = reinterpret_cast<const int8_t*>(stage + Layout::kScales);
    const auto both = [&](int at) {
      return join_rows(bytes[offsets_[0] + at], bytes[offsets_[1] + at]);
    };
    if constexpr (kEach == 1) return {both(0)};
    const int first = uses_wgmma(kFlavour) ? 0 : static_cast<int>(own_run(0) % 2);
    return {both(first), both(first ^ 1)};
  }

  // From a job's first or last stage.
  BLOCKSCALE_DEVICE BothRows globals(const uint8_t* stage) const {
    const View& global = p_.problem.b.global;
    if (kEach == 1 || global.base == nullptr) return {global.constant, global.constant};
    const auto* first =
        reinterpret_cast<const float*>(stage + Layout::kScales + Layout::kGlobalScale +
                                       offsets_[0] / kScaleRowBytes * kScaleRowBytes);
    return {first[0], first[kScaleRowBytes / 4]};
  }

 private:
  const Product& p_;
  std::array<uint32_t, 2> offsets_;
};

// In global memory. They are read a stage ahead, from L2, for wgmma.
template <DataType kScale>
class DirectScales {
  static constexpr int kEach = stage_scales(kScale) / 4;

 public:
  BLOCKSCALE_DEVICE DirectScales(const Product& p, const Source& source, int first_row,
                                 int first_stage)
      : p_(p) {
    const uint8_t* first = scales_of(p, source, first_row);
    const auto own = static_cast<int>(4 * first_stage + quarter()) * kEach;
    second_row_ = static_cast<int>(opaque(scales_of(p, source, first_row + 1) - first));
    next_ = first + own;
    left_ = p.scale_row_bytes - own;
  }

  BLOCKSCALE_DEVICE void prefetch(int stages) const {
    const int end = min(4 * kEach * (stages - 1), left_);
#pragma unroll 1
    for (auto byte = static_cast<int>(quarter() / 2 * 64); byte < end; byte += 2 * 64)
      prefetch_to_l2(next_ + static_cast<int>(quarter() % 2) * second_row_ + byte);
    __syncwarp();
  }

  BLOCKSCALE_DEVICE Scales current() const {
    return {join_rows(ahead_[0], ahead_[1]),
            join_rows(ahead_[2 * kEach - 2], ahead_[2 * kEach - 1])};
  }

  // Blocks past K are zero, and keep the scales before them.
  BLOCKSCALE_DEVICE void read_ahead() {
    asm volatile("" : "+l"(next_), "+r"(left_));
#pragma unroll
    for (int at = 0; at < 2 * kEach; ++at)
      load_signed_byte(ahead_[at], next_ + at % 2 * second_row_ + at / 2, at / 2 < left_);
    next_ += 4 * kEach;
    left_ -= 4 * kEach;
  }

  BLOCKSCALE_DEVICE BothRows globals(const Source& source, int first_row) const {
    const View& global = p_.problem.b.global;
    if (kEach == 1 || global.base == nullptr) return {global.constant, global.constant};
    const auto of = [&](int row) {
      return source.global_scales[clamped_row(p_, source.place, row) * global.stride[0]];
    };
    return {of(first_row), of(first_row + 1)};
  }

 private:
  const Product& p_;
  const uint8_t* next_;
  int second_row_;
  int left_;
  std::array<int, size_t{2} * kEach> ahead_{};
};

}  // namespace blockscale::cuda::fused
