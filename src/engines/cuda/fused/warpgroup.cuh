// A warpgroup's products of decoded weights and a stage's tokens.
#pragma once

#include "engines/cuda/fused/weights.cuh"

namespace blockscale::cuda::fused {

// Calls use.operator()<width>() for a width from kLeast to kMost.
template <int kLeast, int kMost, int kWidest = kMost, class Use>
BLOCKSCALE_DEVICE void with_tile_width(int tokens, const Use& use) {
  // The widest is the most usual, so it is told apart first.
  constexpr int kMiddle =
      kMost == kWidest ? kMost - kTokenStep : (kLeast + kMost) / 2 / kTokenStep * kTokenStep;
  if constexpr (kLeast == kMost) {
    use.template operator()<kLeast>();
  } else if (tokens <= kMiddle) {
    with_tile_width<kLeast, kMiddle, kWidest>(tokens, use);
  } else {
    with_tile_width<kMiddle + kTokenStep, kMost, kWidest>(tokens, use);
  }
}

// It only starts the product. `rows` counts 16 bytes.
template <DataType kWide, int kWidth, int kDone = 0, size_t kCount>
BLOCKSCALE_DEVICE void multiply_by_warpgroup(std::array<float, kCount>& sums,
                                             const Fragment& weights, uint32_t rows) {
  constexpr int kPart = std::min(kWidth, 128);
  multiply<kWide, kWide, kPart, kDone / 2>(sums, weights, matrix_descriptor(rows + 8 * kDone), 1);
  if constexpr (kWidth > kPart)
    multiply_by_warpgroup<kWide, kWidth - kPart, kDone + kPart>(sums, weights, rows);
}

BLOCKSCALE_DEVICE uint32_t token_rows(const Product& p, const uint8_t* tokens, int half) {
  return (shared_address(tokens) & 0x3ffff) / 16 + half * p.tiling.tokens * 8;
}

// It waits for the products, while three other warpgroups keep the multiprocessor busy.
template <DataType kWide, int kMostTokens, size_t kCount>
BLOCKSCALE_DEVICE void add_half_by_warpgroup(std::array<float, kCount>& sums, Fragments fragments,
                                             int tokens, uint32_t rows) {
  for (Fragment& fragment : fragments) pin(fragment);
  with_tile_width<kTokenStep, kMostTokens>(tokens, [&]<int kWidth>() {
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; ++step)
      multiply_by_warpgroup<kWide, kWidth>(sums, fragments[step], rows + 2 * step);
    commit_products();
    finish_products(sums);
  });
}

}  // namespace blockscale::cuda::fused
