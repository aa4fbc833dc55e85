#include "base/failure.hpp"
#include "graph/validate.hpp"
#include "support.hpp"

namespace blockscale::graph {
namespace {

// A valid node, of which each test breaks or changes one property.
struct QuantizeNode : testing::Test {
  TensorPtr x = input("x", {2, 64, 32, 32});
  TensorPtr y = Graph::tensor(TensorAttributes().set_name("y").set_data_type(DataType::FP8_E4M3));
  TensorPtr scale =
      Graph::tensor(TensorAttributes().set_name("scale").set_data_type(DataType::FP8_E8M0));
  BlockScaleQuantizeAttributes node =
      BlockScaleQuantizeAttributes().set_x(x).set_y(y).set_scale(scale).set_block_size(32);

  static Error check(const BlockScaleQuantizeAttributes& attributes) {
    Model model{.nodes = {{attributes, {DataType::FLOAT, DataType::FLOAT, DataType::FLOAT}}}};
    return guarded([&] { validate(model); });
  }
  BlockScaleQuantizeAttributes copy() const { return node; }
};

TEST_F(QuantizeNode, MissingAttributes) {
  EXPECT_TRUE(is_unset(check(copy().set_x(nullptr)), "tensor x"));
  EXPECT_TRUE(is_unset(check(copy().set_y(nullptr)), "tensor y"));
  EXPECT_TRUE(is_unset(check(copy().set_scale(nullptr)), "tensor scale"));
  EXPECT_TRUE(is_unset(check(copy().set_block_size(std::nullopt)), "block_size"));
}

TEST_F(QuantizeNode, InvalidBlockSizeOrAxis) {
  EXPECT_TRUE(is_invalid(check(copy().set_block_size(0)), "block_size 0"));
  EXPECT_TRUE(is_invalid(check(copy().set_block_size(-32)), "block_size -32"));
  EXPECT_TRUE(is_invalid(check(copy().set_axis(-1)), "axis -1"));
  EXPECT_TRUE(is_invalid(check(copy().set_axis(4)), "axis 4"));
  EXPECT_TRUE(is_invalid(check(copy().set_axis(0)), "extent 2 along axis 0"));
  EXPECT_TRUE(is_invalid(check(copy().set_block_size(64)), "extent 32 along axis 3"));
}

TEST_F(QuantizeNode, OutputShapesMustAgree) {
  y->set_dim({2, 64, 32, 16});
  EXPECT_TRUE(is_invalid(check(node), "'y' has dims [2, 64, 32, 16]; expected [2, 64, 32, 32]"));
  y->set_dim({});
  scale->set_dim({2, 2, 32, 32});
  EXPECT_TRUE(is_invalid(check(node), "'scale' has dims [2, 2, 32, 32]; expected [2, 64, 32, 1]"));
}

TEST_F(QuantizeNode, TheAxisDefaultsToTheLast) {
  ASSERT_OK(check(node));
  EXPECT_EQ(y->get_dim(), x->get_dim());
  EXPECT_EQ(y->get_stride(), x->get_stride());
  EXPECT_EQ(scale->get_dim(), (Dims{2, 64, 32, 1}));
  EXPECT_EQ(scale->get_stride(), (Dims{2048, 32, 1, 1}));
}

TEST_F(QuantizeNode, OutputsFollowTheOrderOfX) {
  x->set_stride({65536, 1, 2048, 64});
  ASSERT_OK(check(node.set_axis(1)));
  EXPECT_EQ(y->get_stride(), x->get_stride());
  EXPECT_EQ(scale->get_stride(), (Dims{2048, 1, 64, 2}));
}

TEST_F(QuantizeNode, TransposePacksTheAxisAndKeepsTheDims) {
  ASSERT_OK(check(node.set_axis(1).set_transpose(true)));
  EXPECT_EQ(y->get_dim(), x->get_dim());
  EXPECT_EQ(y->get_stride(), (Dims{64, 1, 4096, 128}));
  EXPECT_EQ(scale->get_dim(), (Dims{2, 2, 32, 32}));
  EXPECT_EQ(scale->get_stride(), (Dims{2, 1, 128, 4}));
}

TEST_F(QuantizeNode, TransposeWithNoAxisRotatesNothing) {
  x->set_stride({65536, 1, 2048, 64});
  ASSERT_OK(check(node.set_transpose(true)));
  EXPECT_EQ(y->get_stride(), x->get_stride());
}

TEST_F(QuantizeNode, GivenStridesStay) {
  y->set_stride({1, 2, 128, 4096});
  ASSERT_OK(check(node.set_axis(1).set_transpose(true)));
  EXPECT_EQ(y->get_stride(), (Dims{1, 2, 128, 4096}));
}

TEST_F(QuantizeNode, NoAttributeIsIgnored) {
  const TensorPtr global = input("g", {1});
  EXPECT_TRUE(is_invalid(check(copy().set_global_scale(global)), "needs fp8_e4m3 block scales"));
  scale->set_data_type(DataType::FP8_E4M3);
  EXPECT_TRUE(is_invalid(check(copy().set_scale_rule(ScaleRule::FLOOR)), "scale rule floor"));
  EXPECT_TRUE(
      is_invalid(check(copy().set_global_scale(input("g", {32}))), "extent 1 along axis 3"));
  EXPECT_TRUE(is_invalid(check(copy().set_global_scale(Graph::tensor(TensorAttributes(0.F)))),
                         "finite and positive"));
  EXPECT_TRUE(is_invalid(
      check(copy().set_global_scale(global).set_computed_global_scale(input("h", {1}))), "both"));
  ASSERT_OK(check(copy().set_global_scale(global)));
}

}  // namespace
}  // namespace blockscale::graph
