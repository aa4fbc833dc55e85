// A hipDNN program after its port. The four numbered lines are all that differ.
#include <blockscale/blockscale.hpp>  // 1. Was <hipdnn_frontend.hpp>.
#include <iostream>
#include <vector>

namespace frontend = blockscale;  // 2. Was hipdnn_frontend.
using frontend::DataType;
using frontend::Error;
using namespace frontend::graph;

namespace {

constexpr int64_t kM = 32;
constexpr int64_t kN = 64;
constexpr int64_t kK = 128;

std::shared_ptr<TensorAttributes> input(int64_t uid, DataType type,
                                        const std::vector<int64_t>& dims,
                                        const std::vector<int64_t>& strides) {
  return Graph::tensor(
      TensorAttributes().set_uid(uid).set_data_type(type).set_dim(dims).set_stride(strides));
}

Error multiply(std::vector<float>& results) {
  const frontend::Handle handle;  // 3. Was createHipdnnHandle().

  Graph graph;
  graph.set_io_data_type(DataType::FLOAT)
      .set_intermediate_data_type(DataType::FLOAT)
      .set_compute_data_type(DataType::FLOAT);
  const auto blocks = BlockScaleDequantizeAttributes().set_block_size(32);
  const auto a = graph.block_scale_dequantize(
      input(1, DataType::FP8_E4M3, {kM, kK}, {1, kM}),
      input(2, DataType::FP8_E8M0, {kM, kK / 32}, {kK / 32, 1}), blocks);
  const auto b =
      graph.block_scale_dequantize(input(3, DataType::FP8_E4M3, {kK, kN}, {kN, 1}),
                                   input(4, DataType::FP8_E8M0, {kK / 32, kN}, {kN, 1}), blocks);
  graph.matmul(a, b, MatmulAttributes())->set_uid(5).set_output(true);
  HIPDNN_CHECK_ERROR(graph.build(handle));
  int64_t workspace_bytes = 0;
  HIPDNN_CHECK_ERROR(graph.get_workspace_size(workspace_bytes));

  // By uid, after the workspace: elements of 1.0 scaled by 2, and elements of 2.0 scaled by 1/8.
  const std::vector<std::pair<int64_t, uint8_t>> contents{
      {workspace_bytes, 0}, {kM * kK, 0x38},     {kM * kK / 32, 128},
      {kK * kN, 0x40},      {kK * kN / 32, 124}, {kM * kN * sizeof(float), 0xff}};
  std::vector<frontend::Buffer> buffers(contents.size());  // 4. Was hipMalloc and hipMemcpy.
  std::unordered_map<int64_t, void*> variant_pack;
  for (int64_t uid = 0; uid < std::ssize(contents); ++uid) {
    const std::vector<uint8_t> bytes(contents[uid].first, contents[uid].second);
    HIPDNN_CHECK_ERROR(buffers[uid].allocate(handle, bytes.size()));
    HIPDNN_CHECK_ERROR(buffers[uid].copy_from_host(bytes.data(), bytes.size()));
    if (uid > 0) variant_pack[uid] = buffers[uid].data();
  }
  HIPDNN_CHECK_ERROR(graph.execute(handle, variant_pack, buffers[0].data()));
  return buffers[5].copy_to_host(results.data(), buffers[5].size());
}

}  // namespace

int main() {
  std::vector<float> results(kM * kN);
  if (const Error error = multiply(results); error.is_bad()) {
    std::cerr << error << '\n';
    return 1;
  }
  std::cout << "c[0][0] = " << results[0] << '\n';
  return results == std::vector<float>(kM * kN, kK / 2.0F) ? 0 : 1;
}
