// Hopper's fold through the C++ API. Buffers have their exact sizes and the problems are small, so
// these are the tests to run under compute-sanitizer.
#include <cmath>
#include <random>
#include <tuple>

#include "format/codec.hpp"
#include "format/packing.hpp"
#include "support.hpp"

namespace blockscale::graph {
namespace {

// Random rows of K elements. `spread` is the width of the range of their scale bytes.
struct RandomRows {
  std::vector<double> values;
  Buffer data;
  Buffer scales;

  RandomRows(const Handle& handle, DataType type, const Dims& dims, bool along_k, uint32_t spread)
      : values(dims[0] * dims[1]) {
    const auto [rows, k] = std::pair(dims[0], dims[1]);
    const TypeInfo info = type_info(type);
    std::mt19937 random(rows);
    std::normal_distribution<float> normal(0, info.max / 4);
    std::vector<uint8_t> codes(rows * k * info.bits / 8);
    std::vector<uint8_t> bytes(rows * k / 32);
    for (uint8_t& byte : bytes) byte = 120 - spread / 2 + random() % spread;
    for (int64_t at = 0; at < rows * k; ++at) {
      const uint32_t code = encode(info, normal(random));
      store_code(codes.data(), along_k ? at : at % k * rows + at / k, info.bits, code);
      values[at] = std::ldexp(double{decode(info, code)}, bytes[at / 32] - 127);
    }
    data = upload(handle, codes);
    scales = upload(handle, bytes);
  }
};

struct Case {
  const char* name;
  DataType tokens;
  DataType weights;
  Dims mnk;
  uint32_t spread = 3;
  bool is_prepared = false;
  bool along_k = true;
};

std::ostream& operator<<(std::ostream& out, const Case& test) { return out << test.name; }

using FoldOnGpu = testing::TestWithParam<Case>;

TEST_P(FoldOnGpu, MeetsTheElementBound) {
  const Case& test = GetParam();
  const auto [m, n, k] = std::tuple(test.mnk[0], test.mnk[1], test.mnk[2]);
  const Handle handle = Handle::cuda();
  if (fold_table_size(handle, {DataType::FP8_E4M3, n, k}) == 0)
    GTEST_SKIP() << "needs a Hopper GPU";
  const RandomRows x(handle, test.tokens, {m, k}, test.along_k, test.spread);
  const RandomRows w(handle, test.weights, {n, k}, test.along_k, test.spread);

  const TensorPtr a = input("a", {m, k}, test.tokens);
  const TensorPtr a_scale = input("a_scale", {m, k / 32}, DataType::FP8_E8M0);
  const TensorPtr b = input("b", {k, n}, test.weights);
  const TensorPtr b_scale = input("b_scale", {k / 32, n}, DataType::FP8_E8M0);
  test.along_k ? b->set_stride({1, k}) : a->set_stride({1, m});
  b_scale->set_stride({1, k / 32});
  const Buffer result = poisoned(handle, 2 * m * n);
  std::unordered_map<TensorPtr, void*> pack{{a, x.data.data()},
                                            {a_scale, x.scales.data()},
                                            {b, w.data.data()},
                                            {b_scale, w.scales.data()}};

  auto blocks = BlockScaleDequantizeAttributes().set_block_size(32);
  Graph graph = float_graph();
  const TensorPtr a_real = graph.block_scale_dequantize(a, a_scale, blocks);
  const WeightShape shape{test.weights, n, k};
  const Buffer table = poisoned(handle, fold_table_size(handle, shape));
  if (test.is_prepared) {
    ASSERT_OK(fold_weights(handle, shape, w.data.data(), w.scales.data(), table.data()));
    blocks.set_fold_table(input("table", {static_cast<int64_t>(table.size())}, DataType::UINT8));
    pack[blocks.get_fold_table()] = table.data();
  }
  const TensorPtr c =
      graph.matmul(a_real, graph.block_scale_dequantize(b, b_scale, blocks), MatmulAttributes());
  c->set_output(true).set_data_type(DataType::BFLOAT16);
  pack[c] = result.data();
  ASSERT_OK(graph.build(handle));
  const std::optional<Plan> plan = graph.get_plan();
  if (!plan) FAIL();
  EXPECT_EQ(plan->get_steps()[0],
            test.is_prepared ? "matmul: fold to fp8, prepared weights" : "matmul: fold to fp8");

  const Buffer workspace = poisoned(handle, plan->get_workspace_size());
  ASSERT_OK(graph.execute(handle, pack, workspace.data()));
  double share = -1;
  ASSERT_OK(plan->get_fast_share(handle, workspace.data(), share));
  EXPECT_EQ(share == 1, test.spread <= 3) << share;
  std::vector<uint16_t> codes(m * n);
  ASSERT_OK(result.copy_to_host(codes.data(), result.size()));
  for (int64_t at = 0; at < m * n; ++at) {
    double exact = 0;
    double magnitude = 0;
    for (int64_t depth = 0; depth < k; ++depth) {
      const double product = x.values[at / n * k + depth] * w.values[at % n * k + depth];
      exact += product;
      magnitude += std::abs(product);
    }
    ASSERT_NEAR(decode(type_info(DataType::BFLOAT16), codes[at]), exact,
                std::abs(exact) / 256 + magnitude / 32)
        << at;
  }
}

using enum DataType;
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
    [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace blockscale::graph
