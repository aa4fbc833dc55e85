#include <thread>

#include "mx_problem.hpp"

namespace blockscale::graph {
namespace {

class Execute : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam().ends_with("cuda")) {
      if (cuda_device_count() == 0) GTEST_SKIP() << "needs a GPU";
      handle = Handle::cuda();
    }
    mx.graph.set_preferred_engine_id_ext(GetParam().substr(0, GetParam().find('_')));
    ASSERT_OK(mx.graph.build(handle));
  }

  Handle handle = Handle::cpu();
  MxGraph mx;
};

TEST_P(Execute, OnePlanServesManyThreads) {
  std::vector<std::jthread> threads;
  threads.reserve(16);
  for (unsigned seed = 0; seed < 16; ++seed) {
    threads.emplace_back([&, seed] {
      const MxProblem problem(handle, mx, seed);
      for (int repeat = 0; repeat < 5; ++repeat) {
        ASSERT_OK(mx.graph.execute(handle, problem.pack, problem.workspace.data()));
        EXPECT_EQ(download(problem.c), problem.expected);
      }
    });
  }
}

TEST_P(Execute, APlanOutlivesItsGraphAndAlignsItsWorkspace) {
  const MxProblem problem(handle, mx, 1);
  const std::optional<Plan> plan = mx.graph.get_plan();
  if (!plan) FAIL();
  std::vector<void*> pointers;
  for (const PlanArgument& argument : plan->get_arguments()) {
    pointers.push_back(problem.pack.at(mx.graph.getTensorsByUid().at(argument.uid)));
  }
  mx.graph = Graph();
  ASSERT_OK(plan->execute(handle, pointers, static_cast<char*>(problem.workspace.data()) + 1));
  EXPECT_EQ(download(problem.c), problem.expected);
}

TEST_P(Execute, BadBuffersAreNamedBeforeAnyWrite) {
  const MxProblem problem(handle, mx, 2);
  const auto with = [&](const TensorPtr& tensor, void* pointer) {
    auto pack = problem.pack;
    pack[tensor] = pointer;
    return mx.graph.execute(handle, pack, problem.workspace.data());
  };
  EXPECT_TRUE(is_invalid(with(mx.b, nullptr), "'b' (uid 3) has a null buffer"));
  EXPECT_TRUE(is_invalid(with(mx.a, problem.c.data()), "overlaps that of tensor 'a'"));
  EXPECT_TRUE(is_invalid(with(nullptr, nullptr), "null tensor"));
  EXPECT_TRUE(is_invalid(with(input("stray", {1}), nullptr), "no uid"));
  auto pack = problem.pack;
  pack.erase(mx.a_scale);
  EXPECT_TRUE(is_invalid(mx.graph.execute(handle, pack, problem.workspace.data()),
                         "'a_scale' (uid 1) has no buffer"));
  EXPECT_TRUE(is_invalid(mx.graph.execute(Handle::cuda(7), problem.pack, problem.workspace.data()),
                         "cuda:7"));
  for (const float value : download(problem.c)) ASSERT_TRUE(std::isnan(value));
}

TEST_P(Execute, TheWorkspaceIsChecked) {
  mx.c->set_output(false);
  mx.c = mx.graph.pointwise(mx.c, mode(PointwiseMode::IDENTITY));
  mx.c->set_output(true);
  ASSERT_OK(mx.graph.build(handle));
  const MxProblem problem(handle, mx, 3);
  EXPECT_TRUE(is_invalid(mx.graph.execute(handle, problem.pack, nullptr), "workspace is null"));
  EXPECT_TRUE(is_invalid(mx.graph.execute(handle, problem.pack, problem.c.data()),
                         "overlaps the workspace"));
  ASSERT_OK(mx.graph.execute(handle, problem.pack, problem.workspace.data()));
  EXPECT_EQ(download(problem.c), problem.expected);
}

INSTANTIATE_TEST_SUITE_P(Engines, Execute,
                         testing::Values("reference", "cpu", "cuda", "reference_cuda"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace blockscale::graph
