// The parts of Hopper's fold that need no GPU.
#include <cmath>
#include <map>
#include <random>

#include "engines/cuda/fold/proof.hpp"
#include "engines/cuda/fold/schedule.hpp"
#include "support.hpp"

namespace blockscale::cuda::fold {
namespace {

static_assert(lift_of(DataType::FP8_E4M3) == 0 && lift_of(DataType::FP4_E2M1) == 6 &&
              lift_of(DataType::FP6_E2M3) == 5);

// Finite codes, of which a random share is zero.
Words random_block(const TypeInfo& type, std::mt19937& random) {
  const uint32_t zeros = random() % 5;
  Words words{};
  for (int at = 0; at < kFoldBlock; ++at) {
    const uint32_t code = random() % 256;
    if (std::isfinite(decode(type, code)) && random() % 8 >= zeros)
      words[at / 4] |= code << (at % 4 * 8);
  }
  return words;
}

double magnitude(const TypeInfo& type, const Words& words, int at, int shift) {
  return std::ldexp(std::abs(double{decode(type, words[at / 4] >> (at % 4 * 8) & 0xff)}), -shift);
}

TEST(FoldProof, LevelsAreCountedAndBoundTheSumFromBelow) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests are repeatable
  int useful_bounds = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const TypeInfo a = type_info(trial % 2 == 0 ? DataType::FP8_E4M3 : DataType::FP8_E5M2);
    const TypeInfo b = type_info(trial % 3 == 0 ? DataType::FP8_E4M3 : DataType::FP8_E5M2);
    const Words x = random_block(a, random);
    const Words y = random_block(b, random);
    const int shift = trial % 5 == 0 ? static_cast<int>(random() % 255) : trial % 7;
    LevelCounts expected{};
    uint32_t nonzero = 0;
    double sum = 0;
    for (int at = 0; at < kFoldBlock; ++at) {
      const double value = magnitude(a, x, at, shift);
      for (int level = 0; level < kFoldLevels; ++level)
        expected[level] += value >= level_magnitude(a, level);
      nonzero += value > 0;
      sum += value * magnitude(b, y, at, 0);
    }
    ASSERT_EQ(count_levels(a, x, shift), expected);
    ASSERT_EQ(count_nonzero(x), nonzero);
    double bound = 0;
    for (int pair = 0; pair < kFoldLevels * kFoldLevels; ++pair) {
      bound += lower_bound_term(a, pair / 8, expected[pair / 8], b, pair % 8,
                                kFoldBlock - count_levels(b, y, 0)[pair % 8]);
    }
    ASSERT_LE(bound, sum);
    useful_bounds += bound > 0;
  }
  EXPECT_GT(useful_bounds, 5000);
}

TEST(FoldProof, NoElementLosesMoreThanIsCounted) {
  for (const DataType name : {DataType::FP8_E4M3, DataType::FP8_E5M2}) {
    const TypeInfo type = type_info(name);
    for (uint32_t code = 0; decode(type, code) < type.max; ++code) {
      for (int shift = 0; shift < 40; ++shift) {
        const float value = std::ldexp(decode(type, code), -shift);
        const float allowed =
            value < level_magnitude(type, 0) ? worst_loss(type, type) / type.max : 0;
        ASSERT_LE(std::abs(decode(type, encode(type, value)) - value), allowed);
      }
    }
  }
}

void check_schedule(int64_t batches, int64_t m, int64_t n, int64_t k, int clusters) {
  const Tiling tiling = choose_tiling({{3, {batches, m, n}}, k}, clusters);
  const Schedule& schedule = tiling.schedule;
  ASSERT_LE(schedule.clusters, clusters);
  // For each tile: the stages done so far, and the first cluster that did any.
  std::map<std::array<int, 3>, std::pair<int, int>> progress;
  for (int cluster = 0; cluster < schedule.clusters; ++cluster) {
    Work work{};
    int hand_overs = 0;
    bool has_waited = false;
    for (int index = 0; schedule.work_at(cluster, index, work); ++index) {
      const TilePlace place = schedule.place_of(work.tile);
      ASSERT_TRUE(place.batch < batches && place.token_tile < schedule.token_tiles &&
                  place.weight_tile < schedule.weight_tiles);
      auto& [done, first] =
          progress.try_emplace({place.batch, place.token_tile, place.weight_tile}, 0, cluster)
              .first->second;
      ASSERT_EQ(work.begin, done);
      done = work.end;
      if (work.end < schedule.stages) {
        ASSERT_TRUE(++hand_overs == 1 && !has_waited && schedule.splits_tiles());
      } else {
        ASSERT_EQ(schedule.first_sharer(cluster, work), first);
        has_waited |= first < cluster;
      }
    }
  }
  ASSERT_EQ(std::ssize(progress),
            batches * ceil_div(m, int64_t{2} * tiling.part_width) * ceil_div(n, 256));
  for (const auto& [place, state] : progress) ASSERT_EQ(state.first, ceil_div(k, 128));
}

TEST(FoldSchedule, EveryStageIsDoneOnceAndNoClusterWaitsBeforeItHandsOver) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): tests are repeatable
  const auto up_to = [&](int limit) { return static_cast<int>(random() % limit) + 1; };
  for (int trial = 0; trial < 3000; ++trial) {
    const int size = 1 << up_to(13);
    ASSERT_NO_FATAL_FAILURE(check_schedule(up_to(3), up_to(size), up_to(8192),
                                           int64_t{32} * up_to(600),
                                           trial % 2 == 0 ? 66 : up_to(70)));
  }
}

TEST(FoldTable, IsCheckedAndHasNoJsonForm) {
  using namespace graph;
  const auto with_table = [](int64_t bytes, const Dims& w_strides) {
    Graph graph = float_graph();
    const TensorPtr w = input("w", {64, 8}, DataType::FP8_E4M3);
    const TensorPtr scales = input("s", {2, 8}, DataType::FP8_E8M0);
    w->set_stride(w_strides);
    scales->set_stride({1, 2});
    const auto node = BlockScaleDequantizeAttributes().set_block_size(32).set_fold_table(
        input("t", {bytes}, DataType::UINT8));
    graph
        .matmul(input("x", {4, 64}), graph.block_scale_dequantize(w, scales, node),
                MatmulAttributes())
        ->set_output(true);
    return graph;
  };
  const int64_t bytes = FoldTableLayout(8, 64).bytes;
  ASSERT_OK(with_table(bytes, {1, 64}).build(Handle::cpu()));
  EXPECT_TRUE(is_invalid(with_table(bytes - 1, {1, 64}).build(Handle::cpu()), "contiguous uint8"));
  EXPECT_TRUE(is_invalid(with_table(bytes, {1, 96}).build(Handle::cpu()), "to be dense"));
  EXPECT_TRUE(is_invalid(with_table(bytes, {1, 64}).to_json().second, "no JSON form"));
  EXPECT_EQ(fold_table_size(Handle::cpu(), {DataType::FP8_E4M3, 8, 64}), 0);
  EXPECT_TRUE(is_invalid(
      fold_weights(Handle::cpu(), {DataType::FP8_E4M3, 8, 64}, nullptr, nullptr, nullptr),
      "no fold table"));
}

}  // namespace
}  // namespace blockscale::cuda::fold
