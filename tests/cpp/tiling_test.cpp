#include "engines/cpu/tiling.hpp"

#include <gtest/gtest.h>

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {
namespace {

TEST(Tiling, FitsTheKernelsAndKeepsThreadsBusy) {
  for (const int threads : {1, 2, 3, 16, 64}) {
    for (const int64_t m : {1, 17, 128, 1000, 5000}) {
      const int64_t n = 4100;
      const Tiling tiling = choose_tiling(1, m, n, 4096, threads);
      EXPECT_EQ(tiling.columns % kColumnStep, 0);
      EXPECT_LE(tiling.columns, kSpanLength);
      EXPECT_GE(ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns) * 9, threads * 8);
      EXPECT_EQ(tiling.words, choose_tiling(1, m, n, 4096, 1).words);
    }
  }
}

TEST(Tiling, ATinyProblemIsOneTask) {
  const Tiling tiling = choose_tiling(1, 40, 40, 64, 16);
  EXPECT_GE(tiling.rows, 40);
  EXPECT_GE(tiling.columns, 40);
}

}  // namespace
}  // namespace blockscale::cpu
