// The parts of the fused route, and of the choice between routes, that need no GPU.
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>

#include "engines/cuda/fused/decoding.hpp"
#include "engines/cuda/fused/tiling.hpp"
#include "engines/cuda/kernels/divisor.hpp"
#include "engines/cuda/route_choice.hpp"
#include "engines/cuda/tiled/split.hpp"

namespace blockscale::cuda::fused {
namespace {

using enum DataType;

constexpr DeviceInfo kH100{0, kHopper, 132, 227 << 10, {132, 66, 39, 30, 22, 17, 15, 15}};
constexpr DeviceInfo kA100{0, 80, 108, 163 << 10};
constexpr DeviceInfo kL4{0, 89, 58, 99 << 10};

TEST(FusedDecoding, EveryCodeIsExactUnderEveryScaleOfTheWindow) {
  constexpr int kRoom = 6;
  for (const DataType wide_type : {BFLOAT16, HALF}) {
    for (const DataType type : {FP4_E2M1, FP6_E2M3, FP6_E3M2, FP8_E4M3, FP8_E5M2}) {
      const TypeInfo wide = type_info(wide_type);
      const TypeInfo element = type_info(type);
      const Decoding decoding(type, wide_type, kRoom, wide_type == HALF ? 2 : 0);
      ASSERT_GE(decoding.window_span, kLeastWindowSpan);
      for (uint32_t code = 0; code < 1U << element.bits; ++code) {
        const uint32_t top = code << (8 - element.bits);
        const uint32_t extended = top < 0x80 ? top : top | 0xff00;
        const uint32_t raw = extended * decoding.multiplier & decoding.mask & 0xffff;
        const double value = decode(element, code);
        ASSERT_EQ(std::isfinite(value), (raw & 0x7fff) < decoding.least_special);
        for (int above = 0; above <= decoding.window_span && std::isfinite(value); ++above) {
          const float product = std::ldexp(decode(wide, raw), decoding.least_factor + above);
          ASSERT_EQ(decode(wide, encode(wide, product)), product);
          ASSERT_TRUE(product == 0 || std::abs(product) >= std::ldexp(1., 1 - wide.bias - kRoom));
          ASSERT_EQ(std::ldexp(double{product},
                               decoding.unit_exponent(decoding.window_low) + decoding.token_lift),
                    std::ldexp(value, decoding.window_low + above - 127));
        }
      }
    }
  }
}

void check_tiling(const Extents& extents, const DeviceInfo& device, Flavour best) {
  const Tiling tiling = choose_tiling(extents, device, best);
  ASSERT_TRUE(tiling.flavour <= best && tiling.tokens <= most_tokens(tiling.flavour));
  ASSERT_TRUE(tiling.ring_size >= 2 && tiling.shared_bytes <= device.shared_bytes);
  if (tiling.flavour == Flavour::kSingle) {
    const int shares = tiling.rings * tiling.cluster_size;
    ASSERT_TRUE(shares <= tiling.stages && tiling.rings * tiling.box_weights == kTileWeights);
    return;
  }
  if (tiling.flavour == Flavour::kThin) return;

  const auto rows = static_cast<int>(extents.m);
  const int tiles = tiling.token_tiles(rows) * tiling.weight_tiles();
  const Schedule schedule = tiling.schedule(tiles);
  // For each tile: the stages done so far, and how many clusters did them.
  std::map<int, std::pair<int, int>> progress;
  for (int cluster = 0; cluster < tiling.clusters; ++cluster) {
    Work work{};
    int index = 0;
    for (; schedule.work_at(cluster, index, work); ++index) {
      auto& [done, parts] = progress[work.tile];
      ASSERT_EQ(work.begin, done);
      done = work.end;
      ASSERT_LE(++parts, Tiling::kMostParts + 2);
    }
    // The loader plans several works at once, and so looks past the end.
    for (int ahead = 1; ahead < 8; ++ahead)
      ASSERT_FALSE(schedule.work_at(cluster, index + ahead, work));
  }
  ASSERT_EQ(std::ssize(progress), tiles);

  // For each first weight: its tiles' first tokens, and where each of them ends.
  std::map<int, std::map<int, int>> columns;
  for (const auto& [tile, state] : progress) {
    ASSERT_EQ(state.first, ceil_div(extents.k, kStageDepth));
    const Place place = tiling.place_of(tile, 0, 0, rows);
    ASSERT_TRUE(place.tokens > 0 && place.tokens <= tiling.tokens);
    ASSERT_EQ(place.weights, std::min<int64_t>(extents.n - place.weight, kTileWeights));
    ASSERT_TRUE(columns[place.weight].emplace(place.token, place.token + place.tokens).second);
  }
  for (const auto& [weight, column] : columns) {
    int token = 0;
    for (const auto& [begin, end] : column) ASSERT_EQ(begin, std::exchange(token, end));
    ASSERT_EQ(token, rows);
  }
}

TEST(FusedTiling, FitsTheDeviceAndDoesEveryStageOnce) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed): tests are repeatable
  const auto up_to = [&](int64_t limit) { return static_cast<int64_t>(random() % limit) + 1; };
  for (int trial = 0; trial < 4000; ++trial) {
    const bool is_grouped = trial % 5 == 0;
    const Extents extents{is_grouped ? up_to(kMostGroups) : 1,
                          up_to(int64_t{1} << up_to(13)),
                          up_to(int64_t{1} << up_to(15)),
                          32 * up_to(600),
                          4 + 2 * (trial % 3),
                          is_grouped,
                          !is_grouped};
    for (const auto& [device, best] :
         {std::pair(kH100, Flavour::kSingle), std::pair(kH100, Flavour::kWide),
          std::pair(kA100, Flavour::kPortable), std::pair(kL4, Flavour::kPortable)})
      ASSERT_NO_FATAL_FAILURE(check_tiling(extents, device, best)) << trial;
  }
}

Operand operand_of(DataType type, int64_t k) {
  Operand operand{.data = {.slot = 0, .type = type, .alignment = 16, .stride = {k, 1}}};
  if (bit_width(type) <= 8) {
    operand.scale = {.slot = 1, .type = FP8_E8M0, .stride = {k / 32, 1}};
    operand.scale.block[1] = 32;
  }
  return operand;
}

MatmulProblem problem_of(DataType tokens, DataType weights, int64_t m, int64_t n, int64_t k) {
  MatmulProblem problem{{2, {m, n}}, k, operand_of(tokens, k), operand_of(weights, k)};
  problem.c.type = BFLOAT16;
  problem.b_table.view.type = UINT8;
  problem.allows_fp8_sums = true;
  return problem;
}

TEST(RouteChoice, FollowsTheBatchSizeAndTheDevice) {
  using enum RouteKind;
  const auto first = [](const MatmulProblem& problem, const DeviceInfo& device = kH100) {
    return rank_routes(problem, device).front().kind;
  };
  EXPECT_EQ(first(problem_of(FP8_E4M3, FP4_E2M1, 1, 8192, 8192)), kFused);
  EXPECT_EQ(first(problem_of(FP8_E4M3, FP8_E4M3, 16, 8192, 8192)), kFused);
  EXPECT_EQ(first(problem_of(BFLOAT16, FP4_E2M1, 4096, 4096, 4096)), kFused);
  EXPECT_EQ(first(problem_of(FP4_E2M1, BFLOAT16, 8192, 4, 8192)), kFusedSwapped);
  EXPECT_EQ(first(problem_of(BFLOAT16, BFLOAT16, 4, 8192, 8192)), kWidened);
  EXPECT_EQ(first(problem_of(FLOAT, FLOAT, 4, 64, 64)), kDirect);
  // With an odd N the fused kernel stores single results, and with a short K that is all it does.
  EXPECT_EQ(first(problem_of(BFLOAT16, FP4_E2M1, 6000, 2001, 64)), kTiled);
  MatmulProblem large = problem_of(FP8_E4M3, FP8_E4M3, 8192, 8192, 8192);
  EXPECT_EQ(first(large), kFold);
  EXPECT_EQ(first(large, kA100), kWidened);
  large.allows_fp8_sums = false;
  for (const RouteEstimate& route : rank_routes(large, kH100)) EXPECT_NE(route.kind, kFold);
}

// test_layouts.py relies on these to reach that kernel.
TEST(RouteChoice, TakesTheWidestTilesWhereTheyFillTheDevice) {
  const auto split = [](int64_t m, int64_t n, int64_t k) {
    return tiled::split_widened(problem_of(BFLOAT16, FP4_E2M1, m, n, k), kH100);
  };
  constexpr int kWidest = tiled::kWidestTiles * kTile;
  EXPECT_EQ(split(1350, 2830, 2080).tile_columns, kWidest);
  EXPECT_EQ(split(1300, 3000, 2080).tile_columns, kWidest);
  EXPECT_EQ(split(700, 2500, 8992).tile_columns, kWidest);
  EXPECT_TRUE(split(700, 2500, 8992).is_cluster);
  EXPECT_EQ(split(4096, 128, 4096).tile_columns, tiled::kWideTile);
}

// The steps that remain are where a tile gets wider; docs/performance.md has them as measured.
TEST(RouteChoice, ExpectsOneMoreTokenToCostLittle) {
  for (const DataType tokens : {BFLOAT16, FP8_E4M3}) {
    for (const DataType weights : {FP4_E2M1, FP8_E4M3}) {
      for (const auto& [n, k] : {std::pair(8192, 8192), {5760, 2880}, {4096, 14336}}) {
        double before = 1e9;
        for (int m = 1; m <= 2100; ++m) {
          const double time =
              rank_routes(problem_of(tokens, weights, m, n, k), kH100)[0].microseconds;
          const double most = m == 17 ? 1.55 : (m % 64 == 1 ? 1.36 : 1.25);
          EXPECT_LE(time, most * before)
              << m << " x " << n << " x " << k << " " << tokens << weights;
          before = time;
        }
      }
    }
  }
}

TEST(Divisor, IsExactOnBothSidesOfEachMultiple) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): tests are repeatable
  for (int trial = 0; trial < 200'000; ++trial) {
    const auto divisor = static_cast<int64_t>(random() >> (24 + random() % 40)) + 1;
    const auto multiple =
        static_cast<int64_t>(random() >> (14 + random() % 50)) / divisor * divisor;
    for (const int64_t dividend : {multiple, std::max<int64_t>(multiple - 1, 0)})
      ASSERT_EQ(Divisor(divisor).quotient_of(dividend), dividend / divisor) << divisor;
  }
}

}  // namespace
}  // namespace blockscale::cuda::fused
