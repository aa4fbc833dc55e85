// The weights' share of the fold. It changes no value: a block moves to its row's scale only where
// that is exact. The product shifts the others as it reads them.
#include "engines/cuda/fold/row.cuh"

namespace blockscale::cuda::fold {
namespace {

// Binades above a row's typical scale from which a block is kept out of the fold.
constexpr int kWindow = 5;

// FP4 blocks are kept too if they lie further below it than this, which leaves their codes normal.
BLOCKSCALE_INLINE constexpr int deepest_shift(DataType element) {
  return element == DataType::FP4_E2M1 ? 11 : 255;
}

BLOCKSCALE_DEVICE void raise_to(uint32_t* maximum, uint32_t value) {
  if (value > __ldcg(maximum)) atomicMax(maximum, value);
}

template <DataType kFolded>
BLOCKSCALE_DEVICE bool restores(const Words& folded, int shift, const Words& original) {
  if (shift > 15) return false;
  const Words restored = shifted<kFolded>(folded, -shift);
  uint32_t difference = 0;
#pragma unroll
  for (size_t at = 0; at < restored.size(); ++at) difference |= restored[at] ^ original[at];
  return difference == 0;
}

template <DataType kType>
__global__ void __launch_bounds__(kMostRowThreads)
    fold_weights(const __grid_constant__ RowJob source,
                 const __grid_constant__ FoldedRows weights) {
  constexpr DataType kFolded = folded_type(kType);
  const Row<kType> row(source, weights);
  const Survey survey = row.survey();
  // Products with such a row are zero or NaN, however it is folded.
  const bool is_moot = survey.is_empty || survey.has_nan_scale;
  const int scale = is_moot ? 127 : min(survey.highest, survey.typical + kWindow);
  const bool is_wild = !is_moot && (survey.has_infinity || !row.is_tame_scale(scale) ||
                                    max(survey.highest - scale, scale - survey.lowest) > kTameSpan);

  std::array<uint32_t, kFoldLevels + 1> counts{};
  row.for_each_block([&](int number, Block block) {
    int shift = is_moot || block.nonzero == 0 ? 0 : scale - block.scale;
    const bool is_loud = shift < 0;
    const bool is_kept = is_loud || shift > deepest_shift(kType);
    const LevelCounts levels = count_levels(type_info(kFolded), block.words, max(shift, 0));
#pragma unroll
    for (int level = 0; level < kFoldLevels; ++level) counts[level] += levels[level];
    const uint32_t lossy = is_kept ? 0 : block.nonzero - levels[0];
    counts[kFoldLevels] += lossy;

    if constexpr (kType == DataType::FP4_E2M1) {
      if (number < weights.blocks) {
        reinterpret_cast<uint4*>(weights.codes)[row.index() * weights.blocks + number] =
            *reinterpret_cast<const uint4*>(row.source(number));
      }
    } else {
      if (shift > 0 && !is_wild) {
        const Words folded = shifted<kFolded>(block.words, shift);
        if (lossy == 0 || restores<kFolded>(folded, shift, block.words)) {
          block = {folded, scale};
          shift = 0;
          if (weights.scales != nullptr)
            weights.scales[row.index() * weights.blocks + number] = static_cast<uint8_t>(scale);
        }
      }
      row.store_words(number, block.words);
    }
    row.store_kept(number, is_kept);
    const uint32_t loud = __ballot_sync(kWholeWarp, is_loud);
    uint32_t* anywhere = weights.loud_anywhere() + number / 32;
    if (row.lane() == 0 && loud != 0 && (loud & ~__ldcg(anywhere)) != 0) atomicOr(anywhere, loud);

    row.store_shift(number, is_wild ? (block.nonzero == 0 ? scale : block.scale)
                                    : abs(shift) * kShiftUnit + (is_loud ? kLoudShift : 0));
  });
  const bool keeps =
      !is_moot && (survey.highest > scale || scale - survey.lowest > deepest_shift(kType));
  row.store_info(scale, keeps, is_wild, survey.has_nan_scale);

  const uint32_t total = row.totals(counts);
  if (is_moot) return;
  WeightSummary& summary = *weights.summary();
  if (threadIdx.x < kFoldLevels)
    raise_to(&summary.below_level[threadIdx.x], weights.blocks * kFoldBlock - total);
  if (threadIdx.x == kFoldLevels) raise_to(&summary.lossy, total);
  if (threadIdx.x == kFoldLevels + 1) raise_to(&summary.loudness, survey.highest - scale);
}

// Unlike a memset, a kernel can overlap its neighbours in the stream.
__global__ void clear_summary(const __grid_constant__ FoldedRows weights) {
  follow_previous_kernel();
  for (int64_t at = threadIdx.x; at < weights.layout.row_info / 4; at += blockDim.x)
    weights.at<uint32_t>(0)[at] = 0;
}

}  // namespace

void launch_fold_weights(const RowSource& source, const FoldedRows& weights, cudaStream_t stream) {
  launch_overlapped(clear_summary, 1, kMostRowThreads, 0, stream, weights);
  launch_rows([]<DataType kType>(TypeTag<kType>) { return fold_weights<kType>; }, stream, source,
              weights);
}

}  // namespace blockscale::cuda::fold
