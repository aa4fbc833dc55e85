#include <cuda_runtime_api.h>

#include "mx_problem.hpp"

namespace blockscale::graph {
namespace {

struct Cuda : testing::Test {
  void SetUp() override {
    if (cuda_device_count() == 0) GTEST_SKIP() << "needs a GPU";
    ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
    handle.set_stream(stream);
    ASSERT_OK(mx.graph.build(handle));
  }
  void TearDown() override {
    if (stream != nullptr) cudaStreamDestroy(stream);
  }

  cudaStream_t stream = nullptr;
  Handle handle = Handle::cuda();
  MxGraph mx;
};

// Capture fails on any allocation or synchronisation.
TEST_F(Cuda, TheFirstCallCanBeCaptured) {
  const MxProblem problem(handle, mx, 1);
  cudaGraph_t captured = nullptr;
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_EQ(mx.graph.execute(handle, problem.pack, problem.workspace.data()), Error());
  ASSERT_EQ(cudaStreamEndCapture(stream, &captured), cudaSuccess);
  EXPECT_TRUE(std::isnan(download(problem.c)[0]));
  ASSERT_EQ(cudaGraphInstantiate(&executable, captured), cudaSuccess);
  ASSERT_EQ(cudaGraphLaunch(executable, stream), cudaSuccess);
  EXPECT_EQ(download(problem.c), problem.expected);
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(captured);
}

TEST_F(Cuda, HostMemoryIsRefused) {
  MxProblem problem(handle, mx, 2);
  std::vector<uint8_t> host(4096);
  problem.pack[mx.b] = host.data();
  EXPECT_TRUE(is_invalid(mx.graph.execute(handle, problem.pack, problem.workspace.data()),
                         "'b' (uid 3) is not in memory that cuda:0"));
}

TEST_F(Cuda, RunningOutOfMemoryIsAnErrorThatPasses) {
  EXPECT_TRUE(fails(Buffer().allocate(handle, size_t{1} << 50), ErrorCode::CUDA_API_FAILED,
                    "out of memory"));
  const MxProblem problem(handle, mx, 3);
  ASSERT_OK(mx.graph.execute(handle, problem.pack, problem.workspace.data()));
  EXPECT_EQ(download(problem.c), problem.expected);
}

}  // namespace
}  // namespace blockscale::graph
