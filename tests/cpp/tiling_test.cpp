#include "engines/cpu/tiling.hpp"

#include <gtest/gtest.h>

namespace blockscale::cpu {
namespace {

TEST(Tiling, FitsTheKernelsAndKeepsThreadsBusy) {
  for (const Kernels& kernels : available_kernels()) {
    for (const bool is_turned : {false, true}) {
      const Tiling largest = largest_tile({.kernel = &kernels.fp32, .is_turned = is_turned}, 5000,
                                          4100, 16384, 1 << 20);
      for (const int threads : {1, 2, 3, 16, 64}) {
        for (const int64_t m : {1, 17, 128, 1000, 5000}) {
          const int64_t n = 4100;
          const Tiling tiling = choose_tiling(largest, 1, m, n, 16384, threads);
          EXPECT_EQ(tiling.columns % kColumnStep, 0);
          EXPECT_LE(is_turned ? tiling.rows : tiling.columns, kSpanLength);
          EXPECT_GT(ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns) * 2, threads);
        }
      }
    }
  }
}

TEST(Tiling, ARaggedEdgeDoesNotShrinkTheTiles) {
  const Tiling tiling = choose_tiling({1024, 512}, 1, 578, 1824, 1792, 2);
  EXPECT_GE(tiling.rows * tiling.columns, 578 * 256);
}

TEST(Tiling, ATinyProblemIsOneTask) {
  const Tiling tiling = choose_tiling({512, 512}, 1, 40, 40, 64, 16);
  EXPECT_GE(tiling.rows, 40);
  EXPECT_GE(tiling.columns, 40);
}

TEST(Tiling, CutsKOnlyWhereTilesAreFewAndKIsLong) {
  EXPECT_EQ(part_depth(1, 1, 4096, 14336), 14336);
  EXPECT_EQ(part_depth(40, 64, 64, 30000), 30000);
  EXPECT_EQ(part_depth(1, 4, 4, 4000), 4000);
  EXPECT_EQ(part_depth(1, 2024, 64, 320), 320);
  EXPECT_EQ(part_depth(1, 64, 64, 30000), 1024);
}

TEST(Tiling, PanelsHoldWholeStripsAndFitTheCache) {
  const Microkernel& kernel = available_kernels().front().fp32;
  for (const int rows : {1, 16, 100, 256}) {
    const int64_t depth = panel_depth(kernel, rows, 512 << 10);
    EXPECT_EQ(depth % kernel.strip_depth, 0);
    EXPECT_LE(depth * rows * 4, 512 << 10);
  }
}

}  // namespace
}  // namespace blockscale::cpu
