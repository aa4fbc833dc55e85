// A stage in shared memory, and where its contents come from.
#pragma once

#include "engines/cuda/fused/tiles.cuh"

namespace blockscale::cuda::fused {

// Where things lie in a stage. Rows of weights and tokens are swizzled as the copy engine does it.
template <int kBits, int kRows>
struct StageLayout {
  static constexpr int kRowBytes = stage_row_bytes(kBits);
  static constexpr int kScales = kRows * kRowBytes;
  // Within a weight's scales, of the first and last stages of a job.
  static constexpr int kGlobalScale = kScaleRowBytes - 4;
  // Two halves of K, each as rows of 128 bytes.
  static constexpr int kTokens = kScales + kRows * kScaleRowBytes;

  BLOCKSCALE_DEVICE static uint32_t weight_offset(uint32_t row, uint32_t byte) {
    return row * kRowBytes + (byte ^ (kBits == 4 ? row / 2 % 4 : row % 8) * 16);
  }
};

BLOCKSCALE_DEVICE uint32_t token_offset(uint32_t row, uint32_t byte) {
  return row * 128 + (byte ^ row % 8 * 16);
}

constexpr int stage_scales(DataType scale) {
  return kStageDepth / (scale == DataType::FP8_E4M3 ? 16 : 32);
}

// A thread's sums. For each 8 tokens: two with its first weight, and two with its second.
// wgmma's wrapper names 64 at a time, and those past the tile's tokens take no registers.
template <Flavour kFlavour>
using TileSums = std::array<float, uses_wgmma(kFlavour) ? (kFlavour == Flavour::kPaired ? 192 : 64)
                                                        : most_tokens(kFlavour) / 2>;

using BothRows = std::array<float, 2>;

// Of the weights that this block has, within a tile.
template <Flavour kFlavour>
BLOCKSCALE_DEVICE int first_weight() {
  return static_cast<int>(blockIdx.x % tile_blocks(kFlavour)) * block_weights(kFlavour);
}

// Where a tile's operands lie.
struct Source {
  Place place;
  // Of the batch's first weight.
  const uint8_t* scales;
  const float* global_scales;
  // Of the tile's first weight and token: from the start of the buffer, and that in whole rows.
  int64_t weight_byte;
  int64_t token_element;
  int weight_row;
  int token_row;
};

template <int kBits>
BLOCKSCALE_DEVICE Source locate(const Product& p, const Place& place) {
  const auto& [data, scale, global] = p.problem.b;
  const int row = row_of_weight(p, place.weight);
  // Without a batch axis, the batch is 0.
  const auto origin = [&](const View& view) { return place.batch * view.stride[0]; };
  return {place,
          scale.base + origin(scale),
          reinterpret_cast<const float*>(global.base) + origin(global),
          first_byte(origin(data), kBits) + row * p.weight_pitch,
          origin(p.tokens.rows) + place.token * p.tokens.pitch,
          place.batch * p.batch_weight_rows + row,
          place.batch * p.batch_token_rows + place.token};
}

// Weights past the tile repeat its last one's scales, which keeps them off the slow paths.
BLOCKSCALE_DEVICE int clamped_row(const Product& p, const Place& place, int weight) {
  return row_of_weight(p, place.weight + min(weight, place.weights - 1));
}

BLOCKSCALE_DEVICE const uint8_t* scales_of(const Product& p, const Source& source, int weight) {
  return source.scales +
         (clamped_row(p, source.place, weight) >> p.scale_row_shift) * p.scale_pitch;
}

// A row's scales lie this far into the words that a stage has of them.
BLOCKSCALE_DEVICE int skew_of(const uint8_t* scales) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(scales) % 4);
}

// From the tile's weight `first` on, if the tile starts at `tile_row`.
BLOCKSCALE_DEVICE void load_weight_box(const Product& p, uint8_t* to, int byte, int tile_row,
                                       int first, Barrier& full, uint64_t policy) {
  if (p.second_half == 0) {
    load_box(to, p.weight_map, byte, tile_row + first, full, policy);
  } else {
    // The map's rows come in twos, and its middle axis counts those two.
    load_box(to, p.weight_map, byte, 0, tile_row + first / 2, full, policy);
  }
}

BLOCKSCALE_DEVICE void load_token_boxes(const Product& p, uint8_t* to, int stage, int token_row,
                                        Barrier& full) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    load_box(to + half * p.tiling.tokens * 128, p.token_map, stage * kStageDepth + half * 64,
             token_row, full, ordinary_policy());
}

BLOCKSCALE_DEVICE void prefetch_maps(const Product& p) {
  if (threadIdx.x != 64 || !p.has_maps) return;
  prefetch_map(p.weight_map);
  prefetch_map(p.token_map);
}

// `choose` maps the tags of the types that a kernel is built for to the kernel. One element type
// stands for all floating-point ones of its width.
template <class Choose>
ProductKernel kernel_for(const KernelTypes& types, const Choose& choose) {
  using enum DataType;
  ProductKernel kernel = nullptr;
  const auto with_codes = [&]<DataType kCodes, DataType kScale>(TypeTag<kCodes> codes,
                                                                TypeTag<kScale> scale) {
    kernel = types.tokens == HALF ? choose(codes, scale, TypeTag<HALF>())
                                  : choose(codes, scale, TypeTag<BFLOAT16>());
  };
  if (types.scale == FP8_E4M3) {
    with_codes(TypeTag<FP4_E2M1>(), TypeTag<FP8_E4M3>());
  } else {
    const DataType element = types.element;
    visit_type<FP4_E2M1, FP6_E2M3, FP8_E4M3, MXINT8>(
        element == FP8_E5M2 ? FP8_E4M3 : (element == FP6_E3M2 ? FP6_E2M3 : element),
        [&]<DataType kCodes>() { with_codes(TypeTag<kCodes>(), TypeTag<FP8_E8M0>()); });
  }
  return kernel;
}

}  // namespace blockscale::cuda::fused
