// Folds each row of tokens as far as it can prove right against every row of the weights.
#include "engines/cuda/fold/row.cuh"

namespace blockscale::cuda::fold {
namespace {

// A row first tries a scale up to kWindow binades above its typical one, then lower ones. Each step
// down loses less, and keeps more blocks out of the fold.
constexpr int kWindow = 10;
constexpr int kStep = 2;

// Which blocks stay unfolded, beside those above the row's scale.
enum class Keep { kNoOthers, kLossyBesideLoudWeights, kAll };

struct Choice {
  int scale;
  Keep keep;
};

BLOCKSCALE_DEVICE bool is_beside_loud_weights(const FoldedRows& weights, int number) {
  return (weights.loud_anywhere()[number / 32] >> (number % 32) & 1) != 0;
}

// Beside a row's level counts: its lossy elements, and those of them that may meet loud weights.
constexpr int kLossy = kFoldLevels;
constexpr int kExposed = kFoldLevels + 1;

// Lane i has entry i of the row's `totals`. The lanes share the 64 pairs of levels.
template <DataType kTokens, DataType kWeights>
BLOCKSCALE_DEVICE Keep judge(uint32_t totals, const WeightSummary& summary) {
  constexpr TypeInfo kA = type_info(kTokens);
  constexpr TypeInfo kB = type_info(kWeights);
  const auto total = [&](int entry) { return __shfl_sync(kWholeWarp, totals, entry); };
  const auto a_level = static_cast<int>(threadIdx.x % kFoldLevels);
  const auto b_level = static_cast<int>(threadIdx.x % 32 / kFoldLevels);
  const uint32_t reached = total(a_level);
  float lower_bound =
      lower_bound_term(kA, a_level, reached, kB, b_level, summary.below_level[b_level]) +
      lower_bound_term(kA, a_level, reached, kB, b_level + 4, summary.below_level[b_level + 4]);
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    lower_bound += __shfl_xor_sync(kWholeWarp, lower_bound, distance);

  const uint32_t exposed = total(kExposed);
  const float room = kFoldBudget * lower_bound -
                     static_cast<float>(total(kLossy) - exposed) * worst_loss(kA, kB) -
                     static_cast<float>(summary.lossy) * worst_loss(kB, kA);
  if (room < 0) return Keep::kAll;
  const float loudest = power_of_two(static_cast<int>(min(summary.loudness, 127U)));
  return static_cast<float>(exposed) * worst_loss(kA, kB) * loudest <= room
             ? Keep::kNoOthers
             : Keep::kLossyBesideLoudWeights;
}

template <DataType kType, bool kQuantizes>
BLOCKSCALE_DEVICE Keep prove(const Row<kType, kQuantizes>& row, int scale,
                             const FoldedRows& weights) {
  constexpr DataType kFolded = folded_type(kType);
  const WeightSummary& summary = *weights.summary();
  std::array<uint32_t, kFoldLevels + 2> counts{};
  row.for_each_block([&](int number, const Block& block) {
    const LevelCounts levels =
        count_levels(type_info(kFolded), block.words, max(scale - block.scale, 0));
#pragma unroll
    for (int at = 0; at < kFoldLevels; ++at) counts[at] += levels[at];
    if (block.scale > scale || block.nonzero == levels[0]) return;
    counts[kLossy] += block.nonzero - levels[0];
    if (is_beside_loud_weights(weights, number)) counts[kExposed] += block.nonzero - levels[0];
  });
  const uint32_t totals = row.totals(counts);
  using enum DataType;
  return weights.element == FP8_E5M2 ? judge<kFolded, FP8_E5M2>(totals, summary)
                                     : judge<kFolded, FP8_E4M3>(totals, summary);
}

template <DataType kType, bool kQuantizes>
BLOCKSCALE_DEVICE Choice choose(const Row<kType, kQuantizes>& row, const Survey& survey,
                                const FoldedRows& weights) {
  int scale = min(survey.highest, survey.typical + kWindow);
  while (!survey.has_infinity) {
    const Keep keep = prove(row, scale, weights);
    if (keep != Keep::kAll) return {scale, keep};
    scale -= kStep;
    if (scale <= survey.typical) break;
    __syncthreads();  // The totals are about to be written again.
  }
  return {survey.highest, Keep::kAll};
}

template <DataType kType, bool kQuantizes>
__global__ void __launch_bounds__(kMostRowThreads, kQuantizes ? 2 : 4)
    fold_tokens(const __grid_constant__ RowJob source, const __grid_constant__ FoldedRows tokens,
                const __grid_constant__ FoldedRows weights, uint32_t* flags, int flag_count) {
  constexpr DataType kFolded = folded_type(kType);
  const Row<kType, kQuantizes> row(source, tokens);
  if (blockIdx.x == 0) {
    const auto count = static_cast<unsigned>(flag_count);
    for (unsigned at = threadIdx.x; at < count; at += blockDim.x) flags[at] = 0;
  }
  // The proof reads these two lines of memory.
  if (threadIdx.x < 2)
    prefetch(threadIdx.x == 0 ? static_cast<void*>(weights.summary()) : weights.loud_anywhere());
  const Survey survey = row.survey();
  // Products with such a row are zero or NaN, however it is folded.
  const bool is_moot = survey.is_empty || survey.has_nan_scale;
  const Choice choice = is_moot ? Choice{127, Keep::kNoOthers} : choose(row, survey, weights);

  const auto store = [&](int number, const Words& words) {
    // Threads of the product decode 8 neighbouring FP4 weights, where FP8 would give them 4 and 4.
    if (weights.element == DataType::FP4_E2M1) {
      row.store_words(
          number, {words[0], words[2], words[4], words[6], words[1], words[3], words[5], words[7]});
    } else {
      row.store_words(number, words);
    }
  };
  // E4M3 is zero long before FP16's factors end; E5M2 is not.
  constexpr int kDeepestShift = kFolded == DataType::FP8_E5M2 ? kTameSpan : 255;
  const bool keeps = !is_moot && (choice.keep != Keep::kNoOthers || survey.highest > choice.scale ||
                                  choice.scale - survey.lowest > kDeepestShift);
  bool is_wild = !is_moot && (survey.has_infinity || !row.is_tame_scale(choice.scale));
  if (!keeps) {
    // The product reads no more of such a row than its codes and its info.
    row.for_each_block([&](int number, const Block& block) {
      store(number, shifted<kFolded>(block.words, max(choice.scale - block.scale, 0)));
    });
  } else {
    row.for_each_block([&](int number, const Block& block) {
      const int shift = block.nonzero == 0 ? 0 : choice.scale - block.scale;
      bool is_kept =
          choice.keep == Keep::kAll ? block.nonzero != 0 : shift < 0 || shift > kDeepestShift;
      if (choice.keep == Keep::kLossyBesideLoudWeights && !is_kept &&
          is_beside_loud_weights(weights, number)) {
        is_kept = count_levels(type_info(kFolded), block.words, shift)[0] < block.nonzero;
      }
      is_wild |= is_kept && abs(shift) > kTameSpan;
      store(number, is_kept ? block.words : shifted<kFolded>(block.words, shift));
      row.store_kept(number, is_kept);
      row.store_shift(number, is_kept ? block.scale : choice.scale);
    });
    is_wild = __syncthreads_or(is_wild) != 0;
  }
  row.store_info(choice.scale, keeps, is_wild, survey.has_nan_scale);
}

}  // namespace

void launch_fold_tokens(const RowSource& source, const FoldedRows& tokens,
                        const FoldedRows& weights, uint32_t* flags, int flag_count,
                        cudaStream_t stream) {
  launch_rows(
      [&]<DataType kType>(TypeTag<kType>) {
        return source.scale.is_present() ? fold_tokens<kType, false> : fold_tokens<kType, true>;
      },
      stream, source, tokens, weights, flags, flag_count);
}

}  // namespace blockscale::cuda::fold
