// The GPU's own matmul kernels through the C++ API. Buffers have their exact sizes and the problems
// are small, so these are the tests to run under compute-sanitizer.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <random>
#include <tuple>

#include "base/sizes.hpp"
#include "format/codec.hpp"
#include "format/packing.hpp"
#include "support.hpp"

namespace blockscale::graph {
namespace {

using enum DataType;

struct Case {
  const char* name;
  DataType tokens;
  DataType weights;
  Dims mnk;
  uint32_t spread = 3;  // The width of the range of scale bytes.
  bool is_prepared = false;
  bool along_k = true;
  std::vector<int32_t> group_ends;
  bool has_least_scale = false;
};

std::ostream& operator<<(std::ostream& out, const Case& test) { return out << test.name; }

// Random rows of K elements, with block scales unless they have 16 bits.
struct RandomRows {
  std::vector<double> values;
  Buffer data;
  Buffer scales;

  RandomRows(const Handle& handle, DataType type, int64_t rows, const Case& test)
      : values(rows * test.mnk[2]) {
    const int64_t k = test.mnk[2];
    const TypeInfo info = type_info(type);
    const bool is_plain = info.bits == 16;
    std::mt19937 random(rows);
    std::normal_distribution<float> normal(0, is_plain ? 1 : info.max / 4);
    std::vector<uint8_t> codes(rows * k * info.bits / 8);
    std::vector<uint8_t> bytes(rows * k / 32);
    for (uint8_t& byte : bytes)
      byte = is_plain ? 127 : 120 - test.spread / 2 + random() % test.spread;
    if (!is_plain && test.has_least_scale) bytes[0] = 0;
    for (int64_t at = 0; at < rows * k; ++at) {
      const uint32_t code = encode(info, normal(random));
      store_code(codes.data(), test.along_k ? at : at % k * rows + at / k, info.bits, code);
      values[at] = std::ldexp(double{decode(info, code)}, bytes[at / 32] - 127);
    }
    data = upload(handle, codes);
    // memcheck counts a copy of part of an aligned word as a read of all of it.
    bytes.resize(round_up(std::ssize(bytes), 4));
    scales = upload(handle, bytes);
  }
};

class Routes : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (cuda_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  }
  void TearDown() override { unsetenv("BLOCKSCALE_CUDA_ROUTE"); }

  static double usual_error() { return static_cast<double>(GetParam().mnk[2]) * 0x1p-23; }

  // Runs the case, and holds each result to the element bound with this `e`.
  void check(const char* route, double e) {
    setenv("BLOCKSCALE_CUDA_ROUTE", route, 1);
    const Case& test = GetParam();
    const auto [m, n, k] = std::tuple(test.mnk[0], test.mnk[1], test.mnk[2]);
    const int64_t groups = std::max<int64_t>(std::ssize(test.group_ends), 1);
    const RandomRows x(handle, test.tokens, m, test);
    const RandomRows w(handle, test.weights, groups * n, test);

    const TensorPtr a = input("a", {1, m, k}, test.tokens);
    const TensorPtr b = input("b", {groups, k, n}, test.weights);
    const TensorPtr b_scale = input("b_scale", {groups, k / 32, n}, FP8_E8M0);
    test.along_k ? b->set_stride({n * k, 1, k}) : a->set_stride({m * k, 1, m});
    b_scale->set_stride({n * k / 32, 1, k / 32});
    std::unordered_map<TensorPtr, void*> pack{
        {a, x.data.data()}, {b, w.data.data()}, {b_scale, w.scales.data()}};

    auto blocks = BlockScaleDequantizeAttributes().set_block_size(32);
    Graph graph = float_graph();
    TensorPtr a_real = a;
    if (type_info(test.tokens).bits < 16) {
      const TensorPtr a_scale = input("a_scale", {1, m, k / 32}, FP8_E8M0);
      pack[a_scale] = x.scales.data();
      a_real = graph.block_scale_dequantize(a, a_scale, blocks);
    }
    const WeightShape shape{test.weights, n, k};
    const Buffer table = poisoned(handle, fold_table_size(handle, shape));
    if (test.is_prepared) {
      ASSERT_OK(fold_weights(handle, shape, w.data.data(), w.scales.data(), table.data()));
      blocks.set_fold_table(input("table", {static_cast<int64_t>(table.size())}, UINT8));
      pack[blocks.get_fold_table()] = table.data();
    }
    MatmulAttributes matmul;
    const Buffer ends = upload(handle, test.group_ends);
    if (!test.group_ends.empty()) {
      matmul.set_group_offsets(input("ends", {groups}, INT32));
      pack[matmul.get_group_offsets()] = ends.data();
    }
    const TensorPtr c =
        graph.matmul(a_real, graph.block_scale_dequantize(b, b_scale, blocks), matmul);
    c->set_output(true).set_data_type(BFLOAT16);
    const Buffer result = poisoned(handle, 2 * m * n);
    pack[c] = result.data();
    ASSERT_OK(graph.build(handle));
    const std::optional<Plan> plan = graph.get_plan();
    if (!plan) FAIL();
    step = plan->get_steps()[0];

    const Buffer workspace = poisoned(handle, plan->get_workspace_size());
    ASSERT_OK(graph.execute(handle, pack, workspace.data()));
    ASSERT_OK(plan->get_fast_share(handle, workspace.data(), fast_share));
    compare(x, w, result, e);
  }

  static void compare(const RandomRows& x, const RandomRows& w, const Buffer& result, double e) {
    const auto [m, n, k] = std::tuple(GetParam().mnk[0], GetParam().mnk[1], GetParam().mnk[2]);
    const std::vector<int32_t>& ends = GetParam().group_ends;
    std::vector<uint16_t> codes(m * n);
    ASSERT_OK(result.copy_to_host(codes.data(), result.size()));
    for (int64_t at = 0; at < m * n; ++at) {
      const auto owner = std::ranges::find_if(ends, [&](int end) { return at / n < end; });
      const int64_t weight = (owner - ends.begin()) * n + at % n;
      double exact = 0;
      double magnitude = 0;
      for (int64_t depth = 0; depth < k && (ends.empty() || owner != ends.end()); ++depth) {
        const double product = x.values[at / n * k + depth] * w.values[weight * k + depth];
        exact += product;
        magnitude += std::abs(product);
      }
      ASSERT_NEAR(decode(type_info(BFLOAT16), codes[at]), exact,
                  std::abs(exact) / 256 + magnitude * e)
          << at;
    }
  }

  Handle handle = Handle::cuda();
  std::string step;
  double fast_share = -1;
};

using FoldOnGpu = Routes;
using FusedOnGpu = Routes;
using AnyLayoutOnGpu = Routes;

TEST_P(FoldOnGpu, MeetsTheElementBound) {
  const Case& test = GetParam();
  if (fold_table_size(handle, {FP8_E4M3, test.mnk[1], test.mnk[2]}) == 0)
    GTEST_SKIP() << "needs a Hopper GPU";
  check("fold", 0x1p-5);
  EXPECT_EQ(step,
            test.is_prepared ? "matmul: fold to fp8, prepared weights" : "matmul: fold to fp8");
  EXPECT_EQ(fast_share == 1, test.spread <= 3) << fast_share;
}

TEST_P(FusedOnGpu, MeetsTheElementBound) {
  for (const char* route : {"fused", "fused_portable"}) {
    check(route, usual_error());
    EXPECT_TRUE(step.starts_with("matmul: fused decode")) << step;
  }
}

// One test for each route, so that compute-sanitizer can be given our kernels without cuBLASLt's.
TEST_P(AnyLayoutOnGpu, DirectMeetsTheElementBound) {
  check("direct", usual_error());
  EXPECT_EQ(step, "matmul: direct, mma.sync");
}

TEST_P(AnyLayoutOnGpu, TiledMeetsTheElementBound) { check("tiled", usual_error()); }

TEST_P(AnyLayoutOnGpu, WidenedMeetsTheElementBound) { check("widened", usual_error()); }

std::string name_of(const testing::TestParamInfo<Case>& test) { return test.param.name; }

INSTANTIATE_TEST_SUITE_P(
    Cases, FoldOnGpu,
    testing::Values(Case{"fp8", FP8_E4M3, FP8_E4M3, {300, 136, 672}},
                    Case{"fp8_prepared_odd", FP8_E4M3, FP8_E4M3, {257, 131, 672}, 3, true},
                    Case{"fp4_prepared_shared_tile", FP8_E4M3, FP4_E2M1, {70, 264, 4128}, 3, true},
                    Case{"e5m2_transposed", FP8_E5M2, FP8_E5M2, {264, 40, 160}, 3, false, false},
                    Case{"fp6_transposed", FP4_E2M1, FP6_E2M3, {34, 44, 96}, 3, false, false},
                    Case{"kept_blocks", FP8_E4M3, FP4_E2M1, {260, 136, 1184}, 20, true},
                    Case{"wild_rows", FP6_E3M2, FP8_E4M3, {130, 133, 672}, 70},
                    Case{"long_rows", FP8_E4M3, FP8_E4M3, {5, 3, 20000}},
                    Case{"many_tiles", FP8_E4M3, FP8_E4M3, {17200, 8, 32}}),
    name_of);

INSTANTIATE_TEST_SUITE_P(
    Cases, FusedOnGpu,
    testing::Values(
        Case{"one_token", BFLOAT16, FP4_E2M1, {1, 2203, 2880}},
        Case{"several_thin_tiles", FP8_E4M3, FP8_E4M3, {13, 11001, 288}},
        Case{"thin_with_suspects", HALF, FP8_E5M2, {9, 45, 1184}, 60},
        Case{"few", FP4_E2M1, FP6_E3M2, {21, 263, 1216}},
        Case{"narrow_with_suspects", HALF, FP4_E2M1, {50, 131, 672}, 60},
        Case{"wide", BFLOAT16, MXINT8, {115, 6001, 416}},
        Case{"split_tiles", BFLOAT16, FP4_E2M1, {20, 35000, 352}},
        Case{"many_tiles", BFLOAT16, FP4_E2M1, {17900, 140, 160}},
        Case{"small_groups", BFLOAT16, FP4_E2M1, {30, 270, 288}, 3, false, true, {0, 3, 3, 25}},
        Case{"large_groups", FP8_E4M3, FP8_E4M3, {700, 130, 544}, 3, false, true, {290, 291, 700}},
        Case{"bad_offsets", BFLOAT16, FP4_E2M1, {90, 70, 96}, 3, false, true, {50, -7, 1 << 30}}),
    name_of);

INSTANTIATE_TEST_SUITE_P(
    Cases, AnyLayoutOnGpu,
    testing::Values(
        Case{"in_place", BFLOAT16, FP4_E2M1, {200, 136, 64}},
        Case{"cluster_odd", HALF, FP6_E2M3, {131, 67, 1056}},
        Case{"many_parts", FP8_E5M2, MXINT8, {5, 3, 20000}},
        Case{"transposed", BFLOAT16, FP8_E4M3, {72, 140, 544}, 3, false, false},
        Case{"unfit_rows", BFLOAT16, FP8_E4M3, {70, 130, 160}, 3, false, true, {}, true},
        Case{"groups", BFLOAT16, FP8_E4M3, {150, 72, 96}, 3, false, true, {0, 70, 140}}),
    name_of);

}  // namespace
}  // namespace blockscale::graph
