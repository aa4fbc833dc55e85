// Brings a job's stages into shared memory. Weights and tokens come through the copy engine where
// there is one and it can describe them. Scales, whose rows have any length, always come by
// cp.async.
#pragma once

#include "engines/cuda/fused/stage.cuh"

namespace blockscale::cuda::fused {

// For the kThreads threads that fill a stage together. A stage has kScales scales in each row.
template <int kBits, int kScales, Flavour kFlavour, int kThreads, bool kHasCopyEngine>
class Copier {
  static constexpr int kRows = block_weights(kFlavour);
  static constexpr int kStageStep = kStageDepth * kBits / 8;  // Along a row of weights.
  using Layout = StageLayout<kBits, kRows>;

 public:
  // Each thread arrives once at a stage's barrier, and the first twice.
  static constexpr int kArrivals = kThreads + 1;

  BLOCKSCALE_DEVICE explicit Copier(const Product& p) : p_(p) {}

  BLOCKSCALE_DEVICE void start(const Source& source) {
#pragma unroll
    for (int at = 0; at < kRows / kThreads; ++at)
      scales_[at] = scales_of(p_, source, first_weight<kFlavour>() + thread() + at * kThreads);
  }

  // A stage past K brings nothing but global scales.
  BLOCKSCALE_DEVICE void copy(const Source& source, int stage, bool with_global_scales, uint8_t* to,
                              Barrier& full) const {
    const bool is_real = kFlavour != Flavour::kThin || stage < p_.tiling.stages;
    if (is_real && (kFlavour == Flavour::kPaired || (kHasCopyEngine && p_.has_maps))) {
      if (kThreads == 32 || uniform(thread() < 32) != 0) load_boxes(source, stage, to, full);
    } else {
      if (thread() == 0) full.arrive();
      if (is_real) copy_rows(source, stage, shared_address(to));
    }
    if (is_real) copy_scales(stage, shared_address(to) + Layout::kScales);
    if (kScales == 8 && with_global_scales)
      copy_global_scales(source, shared_address(to) + Layout::kScales);
    full.arrive_after_copies();
  }

 private:
  BLOCKSCALE_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kThreads); }

  // The thin kernel's sources are in registers, where the assembler can see that lanes agree.
  BLOCKSCALE_DEVICE static int uniform_field(int value) {
    return kFlavour == Flavour::kThin ? value : static_cast<int>(uniform(value));
  }

  BLOCKSCALE_DEVICE void load_boxes(const Source& source, int stage, uint8_t* to,
                                    Barrier& full) const {
    if constexpr (kHasCopyEngine) {
      constexpr int kBoxRows = kFlavour == Flavour::kThin ? kStripWeights : kRows;
      constexpr int kBoxBytes = kBoxRows * Layout::kRowBytes;
      const auto weight_row = uniform_field(source.weight_row);
      const auto token_row = uniform_field(source.token_row);
      const int boxes = kBoxRows == kRows ? 1 : (source.place.weights + kBoxRows - 1) / kBoxRows;
      if (!is_chosen_lane()) return;
      full.arrive_expecting(boxes * kBoxBytes +
                            2 * 128 * p_.box_tokens *
                                (kFlavour == Flavour::kPaired ? p_.token_boxes : 1));
#pragma unroll
      for (int box = 0; box < kRows / kBoxRows; ++box) {
        if (box == boxes) break;
        load_weight_box(p_, to + box * kBoxBytes, stage * kStageStep, weight_row,
                        first_weight<kFlavour>() + box * kBoxRows, full,
                        kFlavour == Flavour::kThin || p_.reads_weights_once ? evict_first_policy()
                                                                            : ordinary_policy());
      }
      to += Layout::kTokens;
      if constexpr (kFlavour == Flavour::kPaired) {
        const auto half = static_cast<int>(blockIdx.x % 2);
#pragma unroll 1
        for (int row = 0; row < p_.token_boxes * p_.box_tokens; row += p_.box_tokens) {
          broadcast_box(to + (half * p_.tiling.tokens + row) * 128, p_.token_map,
                        stage * kStageDepth + half * 64, token_row + row, full);
        }
      } else {
        load_token_boxes(p_, to, stage, token_row, full);
      }
    }
  }

  // A row has kPieces pieces of 16 bytes, and a thread copies the same one of several rows. Bytes
  // past K become zero, and rows past the tile keep what they held.
  template <int kPieces, class RowOf, class Place>
  BLOCKSCALE_DEVICE static void copy_pieces(const uint8_t* from, int64_t pitch, int rows, int bytes,
                                            const RowOf& row_of, const Place& place_of) {
    const int byte = thread() % kPieces * 16;
    const int count = __vimin_s32_relu(bytes - byte, 16);
    int row = thread() / kPieces;
    from += row_of(row) * pitch + byte;
    const int64_t step = row_of(kThreads / kPieces) * pitch;
#pragma unroll 4
    for (; row < rows; row += kThreads / kPieces, from += step)
      copy_async<16>(place_of(row, byte), from, count);
  }

  BLOCKSCALE_DEVICE void copy_rows(const Source& source, int stage, uint32_t to) const {
    copy_pieces<Layout::kRowBytes / 16>(
        p_.problem.b.data.base + source.weight_byte + stage * kStageStep, p_.weight_pitch,
        source.place.weights, min(p_.row_bytes - stage * kStageStep, kStageStep),
        [&](int row) { return row_of_weight(p_, row); },
        [&](int row, int byte) { return to + Layout::weight_offset(row, byte); });
    copy_pieces<kStageDepth / 8>(
        p_.tokens.rows.base + 2 * (source.token_element + stage * kStageDepth), 2 * p_.tokens.pitch,
        source.place.tokens, 2 * (static_cast<int>(p_.problem.k) - stage * kStageDepth),
        [](int row) { return row; },
        [&](int row, int byte) {
          return to + Layout::kTokens + byte / 128 * p_.tiling.tokens * 128 +
                 token_offset(row, byte % 128);
        });
  }

  // The aligned words that hold the stage's scales. Bytes past the row become zero.
  BLOCKSCALE_DEVICE void copy_scales(int stage, uint32_t to) const {
    to += thread() * kScaleRowBytes;
    const int along = stage * kScales;
    if (!p_.has_skewed_scales) {
      const int count = min(p_.scale_row_bytes - along, kScales);
#pragma unroll
      for (int at = 0; at < kRows / kThreads; ++at)
        copy_async<kScales>(to + at * kThreads * kScaleRowBytes, scales_[at] + along, count);
      return;
    }
#pragma unroll
    for (int at = 0; at < kRows / kThreads; ++at) {
      const int first = along - skew_of(scales_[at]);
#pragma unroll
      for (int byte = 0; byte <= kScales; byte += 4) {
        copy_async<4>(to + at * kThreads * kScaleRowBytes + byte, scales_[at] + first + byte,
                      __vimin_s32_relu(p_.scale_row_bytes - first - byte, 4));
      }
    }
  }

  BLOCKSCALE_DEVICE void copy_global_scales(const Source& source, uint32_t to) const {
    const View& global = p_.problem.b.global;
    if (global.base == nullptr) return;
#pragma unroll 1
    for (int row = thread(); row < kRows; row += kThreads) {
      const int weight = clamped_row(p_, source.place, first_weight<kFlavour>() + row);
      copy_async<4>(to + Layout::kGlobalScale + row * kScaleRowBytes,
                    source.global_scales + weight * global.stride[p_.problem.shape.rank - 2], 4);
    }
  }

  const Product& p_;
  std::array<const uint8_t*, kRows / kThreads> scales_{};
};

}  // namespace blockscale::cuda::fused
