#include <functional>
#include <limits>

#include "support.hpp"

namespace blockscale::graph {
namespace {

using PointwiseMode::ADD, PointwiseMode::NEG, PointwiseMode::RELU_BWD;

Error with_tensor(const std::function<void(TensorAttributes&)>& change) {
  TensorAttributes tensor = *input("t", {2, 3}, DataType::FLOAT);
  change(tensor);
  return tensor.validate();
}

TEST(Tensor, Validation) {
  using T = TensorAttributes;
  constexpr int64_t kHuge = int64_t{1} << 40;
  ASSERT_OK(with_tensor([](T&) {}));
  EXPECT_TRUE(is_unset(with_tensor([](T& t) { t.set_data_type(DataType::NOT_SET); }),
                       "'t' has no data type"));
  EXPECT_TRUE(
      is_invalid(with_tensor([](T& t) { t.set_value(1.F).set_is_virtual(true); }), "virtual"));
  EXPECT_TRUE(is_invalid(with_tensor([](T& t) { t.set_stride({1}); }), "strides [1]"));
  EXPECT_TRUE(is_unset(with_tensor([](T& t) { t.set_dim({}).set_stride({}); }), "no dims"));
  EXPECT_TRUE(is_invalid(with_tensor([](T& t) { t.set_dim({2, 0}); }), "[2, 0]"));
  EXPECT_TRUE(is_invalid(with_tensor([](T& t) { t.set_alignment(0); }), "alignment 0"));
  EXPECT_TRUE(is_invalid(with_tensor([](T& t) { t.set_dim(Dims(9, 1)).set_stride(Dims(9, 1)); }),
                         "rank 9"));
  EXPECT_TRUE(is_invalid(with_tensor([](T& t) { t.set_dim({kHuge, kHuge}); }), "2^48"));
  EXPECT_TRUE(is_invalid(
      with_tensor([](T& t) { t.set_stride({std::numeric_limits<int64_t>::min(), 1}); }), "2^48"));
}

TEST(Tensor, CopiesAndScalars) {
  const TensorPtr original = Graph::tensor(TensorAttributes(2.5).set_uid(7).set_name("half"));
  EXPECT_EQ(original->get_data_type(), DataType::DOUBLE);
  EXPECT_EQ(original->get_dim(), Dims{1});
  const TensorPtr like = Graph::tensor_like(original, "other");
  EXPECT_FALSE(like->has_uid());
  EXPECT_EQ(like->get_name(), "other");
  EXPECT_EQ(like->get_value(), 2.5);
}

TEST(Dequantize, BlockSizeSetters) {
  using Sizes = std::vector<int32_t>;
  const Sizes two{4, 8};
  BlockScaleDequantizeAttributes node;
  EXPECT_EQ(node.set_block_size(32, 2).get_block_size(), (Sizes{1, 1, 32}));
  EXPECT_EQ(node.set_block_size(5, -1).set_block_size(two.data(), 0).get_block_size(),
            (Sizes{1, 1, 32}));
  EXPECT_EQ(node.set_block_size(two.data(), 2).get_block_size(), two);
  EXPECT_EQ(node.set_block_size({16}).get_block_size(), Sizes{16});
}

Error dequantize(const Dims& scale_dims, const std::vector<int32_t>& block_size) {
  Graph graph = float_graph();
  graph.block_scale_dequantize(input("x", {2, 64, 100}), input("s", scale_dims),
                               BlockScaleDequantizeAttributes().set_block_size(block_size));
  return graph.validate();
}

TEST(Dequantize, TheScaleShapeMustFitTheBlocks) {
  ASSERT_OK(dequantize({2, 64, 4}, {32}));
  ASSERT_OK(dequantize({2, 2, 100}, {32}));
  ASSERT_OK(dequantize({2, 2, 4}, {32, 32}));
  EXPECT_TRUE(is_invalid(dequantize({2, 2, 4}, {32}), "'s' has dims [2, 2, 4]"));
  EXPECT_TRUE(is_invalid(dequantize({2, 2, 100}, {1, 32}), "expected [2, 64, 4]"));
  EXPECT_TRUE(is_unset(dequantize({2, 64, 4}, {}), "block_size"));
  EXPECT_TRUE(is_invalid(dequantize({2, 64, 4}, {0}), "[0]"));
  EXPECT_TRUE(is_invalid(dequantize({2, 64, 4}, {1, 1, 1, 32}), "at most 3"));
}

Error matmul(const Dims& a, const Dims& b) {
  Graph graph = float_graph();
  graph.matmul(input("a", a), input("b", b), MatmulAttributes());
  return graph.validate();
}

TEST(Matmul, Shapes) {
  ASSERT_OK(matmul({2, 3, 4}, {6, 4, 5}));
  EXPECT_TRUE(is_invalid(matmul({4}, {4}), "ranks"));
  EXPECT_TRUE(is_invalid(matmul({3, 4}, {1, 4, 5}), "ranks"));
  EXPECT_TRUE(is_invalid(matmul({3, 4}, {5, 6}), "K is 4 in one and 5"));
  EXPECT_TRUE(is_invalid(matmul({2, 3, 4}, {3, 4, 5}), "batch axis 0"));
}

Error pointwise(const PointwiseAttributes& node, const Dims& first, const Dims& second = {}) {
  Graph graph = float_graph();
  graph.pointwise(input("p", first), second.empty() ? nullptr : input("q", second), node);
  return graph.validate();
}

TEST(Pointwise, ModesInputsAndParameters) {
  ASSERT_OK(pointwise(mode(ADD), {4}, {3, 4}));
  EXPECT_TRUE(is_unset(pointwise({}, {4}), "no mode"));
  EXPECT_TRUE(is_invalid(pointwise(mode(ADD), {4}), "takes 2"));
  EXPECT_TRUE(is_invalid(pointwise(mode(NEG), {4}, {4}), "takes 1"));
  EXPECT_TRUE(is_invalid(pointwise(mode(ADD), {4}, {4, 3}), "'q' has dims [4, 3]"));
  EXPECT_TRUE(is_unset(pointwise(mode(ADD), {4}, {3, 1}), "needs strides"));
  EXPECT_TRUE(is_invalid(pointwise(mode(NEG).set_swish_beta(2), {4}), "swish_beta"));
  EXPECT_TRUE(
      fails(pointwise(mode(RELU_BWD), {4}, {4}), ErrorCode::GRAPH_NOT_SUPPORTED, "relu_bwd"));
}

TEST(Graph, NamesTypesAndShapesAreInferred) {
  Graph graph = float_graph();
  graph.set_io_data_type(DataType::HALF);
  const TensorPtr a = input("", {2, 3, 4});
  const TensorPtr c = graph.matmul(a, input("b", {6, 4, 5}), MatmulAttributes());
  const TensorPtr out = graph.pointwise(c, mode(NEG));
  EXPECT_TRUE(out->get_is_virtual());
  out->set_output(true);
  graph.set_io_data_type(DataType::BFLOAT16);
  ASSERT_OK(graph.validate());
  EXPECT_EQ(a->get_name(), "Matmul_0::A");
  EXPECT_EQ(out->get_name(), "Pointwise_1::OUT_0");
  EXPECT_EQ(c->get_data_type(), DataType::FLOAT);
  EXPECT_EQ(out->get_data_type(), DataType::HALF);
  EXPECT_EQ(out->get_dim(), (Dims{6, 3, 5}));
  EXPECT_EQ(out->get_stride(), (Dims{15, 5, 1}));
  EXPECT_FALSE(out->has_uid());
}

TEST(Graph, StructuralFaults) {
  MxGraph twins;
  twins.a->set_uid(3);
  twins.c->set_uid(3);
  EXPECT_TRUE(is_invalid(twins.graph.validate(), "same uid"));

  MxGraph apart;
  apart.graph.pointwise(input("z", {1}), mode(NEG));
  EXPECT_TRUE(is_invalid(apart.graph.validate(), "not connected"));

  MxGraph wide;
  wide.c->set_data_type(DataType::DOUBLE);
  EXPECT_TRUE(fails(wide.graph.validate(), ErrorCode::GRAPH_NOT_SUPPORTED, "'c' has type double"));

  Graph untyped;
  untyped.set_io_data_type(DataType::FLOAT).pointwise(input("z", {1}), mode(NEG))->set_output(true);
  EXPECT_TRUE(is_unset(untyped.validate(), "compute type"));
  EXPECT_TRUE(is_invalid(Graph().build(Handle::cpu()), "no nodes"));
}

TEST(Graph, TheLongestChainReusesItsWorkspace) {
  Graph graph = float_graph();
  TensorPtr last = input("x", {1024});
  for (int count = 0; count < 4096; ++count) last = graph.pointwise(last, mode(NEG));
  last->set_output(true);
  ASSERT_OK(graph.build(Handle::cpu()));
  int64_t bytes = 0;
  ASSERT_OK(graph.get_workspace_size(bytes));
  EXPECT_LT(bytes, 3 * 4096);
  graph.pointwise(last, mode(NEG));
  EXPECT_TRUE(is_invalid(graph.validate(), "4097 nodes"));
}

}  // namespace
}  // namespace blockscale::graph
