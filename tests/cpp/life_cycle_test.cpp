#include <sstream>
#include <utility>

#include "support.hpp"

namespace blockscale::graph {
namespace {

constexpr ErrorCode kBackendError = ErrorCode::HIPDNN_BACKEND_ERROR;

std::string engine_of(const Graph& graph) {
  const std::optional<Plan> plan = graph.get_plan();
  return plan ? plan->get_engine() : "no plan";
}

TEST(Error, ComparesByCodeAndPrints) {
  const Error error(ErrorCode::INVALID_VALUE, "why");
  EXPECT_TRUE(error.is_bad() && error == ErrorCode::INVALID_VALUE && error != Error());
  EXPECT_EQ(error, Error(ErrorCode::INVALID_VALUE, "other"));
  std::ostringstream text;
  text << error;
  EXPECT_EQ(text.str(), "{INVALID_VALUE, why}");
}

TEST(LifeCycle, StagesComeInOrder) {
  Graph graph = MxGraph().graph;
  int64_t bytes = -1;
  EXPECT_TRUE(fails(graph.create_execution_plans(), kBackendError, "build_operation_graph"));
  ASSERT_OK(graph.build_operation_graph(Handle::cpu()));
  EXPECT_TRUE(fails(graph.check_support(), kBackendError, "create_execution_plans"));
  EXPECT_TRUE(fails(graph.build_plans(), kBackendError, "create_execution_plans"));
  ASSERT_OK(graph.create_execution_plans());
  ASSERT_OK(graph.check_support());
  EXPECT_TRUE(is_invalid(graph.get_workspace_size(bytes), "no plan"));
  EXPECT_TRUE(is_invalid(
      graph.execute(Handle::cpu(), std::unordered_map<int64_t, void*>{}, nullptr), "no plan"));
  ASSERT_OK(graph.build_plans());
  ASSERT_OK(graph.get_workspace_size(bytes));
  EXPECT_EQ(bytes, 0);
  graph.pointwise(graph.getTensorsByName().at("c"), mode(PointwiseMode::NEG));
  EXPECT_EQ(engine_of(graph), "no plan");
}

TEST(LifeCycle, AutomaticUidsAreTheLowestFreeInOrder) {
  MxGraph mx;
  mx.b->set_uid(1);
  ASSERT_OK(mx.graph.is_supported_ext(Handle::cpu()));
  EXPECT_EQ((Dims{mx.a->get_uid(), mx.a_scale->get_uid(), mx.b_scale->get_uid(), mx.c->get_uid()}),
            (Dims{0, 2, 4, 6}));
  EXPECT_EQ(mx.graph.getTensorsByUid().at(1), mx.b);
}

TEST(LifeCycle, RankingAndPreference) {
  Graph graph = MxGraph().graph;
  ASSERT_OK(graph.build(Handle::cpu()));
  Dims ids;
  ASSERT_OK(graph.get_ranked_engine_ids(ids));
  EXPECT_EQ(ids, (Dims{engine_id("cpu"), engine_id("reference")}));
  ASSERT_EQ(graph.get_declined_engines().size(), engine_names().size() - 2);
  EXPECT_EQ(graph.get_declined_engines().back().engine, "cuda");

  for (const auto& [preferred, chosen] :
       {std::pair("reference", "reference"), {"cuda", "cpu"}, {"unheard of", "cpu"}, {"", "cpu"}}) {
    ASSERT_OK(graph.set_preferred_engine_id_ext(preferred).build(Handle::cpu()));
    EXPECT_EQ(engine_of(graph), chosen);
  }
  EXPECT_FALSE(graph.get_preferred_engine_id_ext());
}

TEST(LifeCycle, AForcedEngineThatDeclinesLeavesNoPlan) {
  Graph graph = MxGraph().graph;
  ASSERT_OK(graph.build(Handle::cpu()));
  EXPECT_TRUE(fails(graph.create_execution_plan_ext(engine_id("cuda")),
                    ErrorCode::GRAPH_NOT_SUPPORTED, "'cuda' declines"));
  EXPECT_EQ(graph.check_support(), kBackendError);
  EXPECT_TRUE(is_invalid(graph.create_execution_plan_ext(5), "engine id 5"));
  EXPECT_TRUE(is_invalid(graph.create_execution_plan_ext(engine_id("cpu"), {{"tile", int64_t{4}}}),
                         "knob 'tile'"));
}

TEST(LifeCycle, AMissingDeviceIsNamed) {
  EXPECT_TRUE(
      fails(MxGraph().graph.build(Handle::cuda(99)), ErrorCode::INVALID_CUDA_DEVICE, "cuda:99"));
  EXPECT_EQ(Handle().get_device().kind == DeviceKind::CUDA, cuda_device_count() > 0);
}

}  // namespace
}  // namespace blockscale::graph
