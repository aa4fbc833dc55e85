#include <limits>
#include <utility>

#include "support.hpp"

namespace blockscale::graph {
namespace {

// Every node, and every addition of ours.
Graph full_graph() {
  Graph graph = float_graph();
  graph.set_name("näme \"quoted\"").set_preferred_engine_id_ext("reference");
  const TensorPtr global = input("g", {1});
  const auto [y, scale] =
      graph.block_scale_quantize(input("x", {4, 32}), BlockScaleQuantizeAttributes()
                                                          .set_block_size(16)
                                                          .set_axis(1)
                                                          .set_transpose(true)
                                                          .set_computed_global_scale(global));
  y->set_data_type(DataType::FP4_E2M1);
  scale->set_data_type(DataType::FP8_E4M3);
  const TensorPtr real = graph.block_scale_dequantize(
      y, scale, BlockScaleDequantizeAttributes().set_block_size({1, 16}).set_global_scale(global));
  TensorPtr values = graph.matmul(real, input("w", {32, 32}), MatmulAttributes().set_exact(true));
  values = graph.pointwise(values, Graph::tensor(TensorAttributes(0.1F)), mode(PointwiseMode::MUL));
  values = graph.pointwise(values, mode(PointwiseMode::RELU_FWD).set_relu_upper_clip(6));
  const auto [out, out_scale] = graph.block_scale_quantize(
      values, BlockScaleQuantizeAttributes().set_block_size(32).set_scale_rule(ScaleRule::EVEN));
  out->set_output(true).set_data_type(DataType::MXINT8).set_alignment(4);
  out_scale->set_output(true).set_data_type(DataType::FP8_E8M0);
  return graph;
}

// Format version 1, as stored by users. It must open in every later release.
constexpr const char* kStored =
    R"({"compute_data_type":"float","intermediate_data_type":"float","io_data_type":"float","name":"stored",
"nodes":[{"compute_data_type":"float","inputs":{"axis_tensor_uid":null,"elu_alpha":null,"in_0_tensor_uid":0,"in_1_tensor_uid":1,
"in_2_tensor_uid":null,"operation":"mul","relu_lower_clip":null,"relu_lower_clip_slope":null,"relu_upper_clip":null,
"softplus_beta":null,"swish_beta":null},"name":"n","outputs":{"out_0_tensor_uid":2},"type":"PointwiseAttributes"}],
"tensors":[{"data_type":"float","dims":[2],"name":"x","strides":[1],"uid":0,"virtual":false},
{"data_type":"float","dims":[1],"name":"k","strides":[1],"uid":1,"value":2.5,"value_type":"Float32Value","virtual":false},
{"data_type":"float","dims":[2],"name":"y","strides":[1],"uid":2,"virtual":false}]})";

Error read_changed(const std::string& from, const std::string& to) {
  std::string text = kStored;
  text.replace(text.find(from), from.size(), to);
  return Graph().from_json(Handle::cpu(), text);
}

TEST(Json, RoundTripKeepsEveryAttribute) {
  const auto [text, error] = full_graph().to_json();
  ASSERT_OK(error);
  for (const char* part :
       {R"("exact":true)", R"("scale_rule":"even")", R"("computed_global_scale_tensor_uid")",
        R"("global_scale_tensor_uid")", R"("transpose":true)", R"("axis":1)", R"("alignment":4)",
        R"("relu_upper_clip":6.0)", R"("mxint8")", "preferred_engine_id"}) {
    EXPECT_TRUE(text.contains(part)) << part;
  }
  Graph graph;
  ASSERT_OK(graph.from_json(text));
  EXPECT_EQ(graph.to_json().first, text);
  EXPECT_TRUE(is_invalid(std::as_const(graph).to_json().second, "must be built"));
  ASSERT_OK(graph.build(Handle::cpu()));
  EXPECT_EQ(std::as_const(graph).to_json().first, text);
}

TEST(Json, WritesHipdnnsKeys) {
  Graph graph;
  ASSERT_OK(graph.from_json(kStored));
  std::string expected = kStored;
  std::erase(expected, '\n');
  EXPECT_EQ(graph.to_json().first, expected);
}

TEST(Json, ReadsAsEditorsSave) {
  ASSERT_OK(read_changed("{", "\xEF\xBB\xBF{\r\n\t\"comment\": [1, {}],\r\n"));
}

TEST(Json, FaultsAreNamed) {
  EXPECT_TRUE(is_invalid(read_changed("]}", "]"), "not valid JSON"));
  EXPECT_TRUE(
      is_invalid(read_changed(R"("uid":0)", R"("uid":0,"uid":5)"), "repeats the key 'uid'"));
  EXPECT_TRUE(is_invalid(read_changed(R"("uid":0)", R"("uid":0,"ragged":1)"),
                         "'x' (uid 0) has the unknown key 'ragged'"));
  EXPECT_TRUE(is_invalid(read_changed(R"("uid":0)", R"("uid":1)"), "same uid"));
  EXPECT_TRUE(is_invalid(read_changed(R"("uid":0)", R"("uid":9)"), "'in_0_tensor_uid' holds 0"));
  EXPECT_TRUE(is_invalid(read_changed("[2]", "[2.5]"), "'dims' holds 2.5"));
  EXPECT_TRUE(is_invalid(read_changed("[2]", "[18446744073709551615]"), "64 bits"));
  EXPECT_TRUE(is_invalid(read_changed(R"("mul")", R"("times")"), "times"));
  EXPECT_TRUE(is_unset(read_changed(R"("strides":[1],)", ""), "lacks the key 'strides'"));
  EXPECT_TRUE(
      is_invalid(read_changed(R"("in_0_tensor_uid":0)", R"("in_0_tensor_uid":2)"), "cycle"));
}

TEST(Json, LimitsAreRefused) {
  Graph graph = MxGraph().graph;
  EXPECT_TRUE(
      is_invalid(graph.from_json(std::string(1'000'000, '[')), "deeper than the limit of 64"));
  EXPECT_TRUE(is_invalid(graph.from_json(std::string((16 << 20) + 1, ' ')), "16 MiB"));
  ASSERT_OK(graph.build(Handle::cpu()));
}

TEST(Json, WhatItCannotHoldIsNotWritten) {
  Graph graph = float_graph();
  graph
      .pointwise(input("x", {1}), mode(PointwiseMode::RELU_FWD)
                                      .set_relu_lower_clip(-std::numeric_limits<float>::infinity()))
      ->set_output(true);
  EXPECT_TRUE(is_invalid(graph.to_json().second, "relu_lower_clip"));
  EXPECT_TRUE(is_invalid(MxGraph().graph.set_name("\xff").to_json().second, "UTF-8"));
}

}  // namespace
}  // namespace blockscale::graph
