// Quantizes two random matrices to MXFP8 and multiplies them, on the GPU if there is one.
#include <bit>
#include <blockscale/blockscale.hpp>
#include <chrono>
#include <cmath>
#include <iostream>
#include <random>
#include <vector>

using namespace blockscale;
using namespace blockscale::graph;

namespace {

constexpr int32_t kBlock = 32;

Graph new_graph() {
  Graph graph;
  graph.set_io_data_type(DataType::FLOAT)
      .set_intermediate_data_type(DataType::FLOAT)
      .set_compute_data_type(DataType::FLOAT);
  return graph;
}

// A square matrix in MXFP8, with its blocks along `axis`.
struct Quantized {
  std::vector<float> original;
  TensorPtr data;
  TensorPtr scales;
  Buffer data_buffer;
  Buffer scales_buffer;
};

Error run(const Handle& handle, const Graph& graph,
          const std::unordered_map<TensorPtr, void*>& buffers, int repeats, double& seconds) {
  int64_t bytes = 0;
  Buffer workspace;
  BLOCKSCALE_CHECK_ERROR(graph.get_workspace_size(bytes));
  BLOCKSCALE_CHECK_ERROR(workspace.allocate(handle, bytes));
  const auto start = std::chrono::steady_clock::now();
  for (int repeat = 0; repeat < repeats; ++repeat)
    BLOCKSCALE_CHECK_ERROR(graph.execute(handle, buffers, workspace.data()));
  BLOCKSCALE_CHECK_ERROR(synchronize(handle));
  seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
  return {};
}

Error quantize_random(const Handle& handle, int64_t size, int64_t axis, Quantized& result) {
  std::mt19937 random(axis);
  std::normal_distribution<float> normal;
  result.original.resize(size * size);
  for (float& value : result.original) value = normal(random);
  Buffer input;
  BLOCKSCALE_CHECK_ERROR(input.allocate(handle, size * size * sizeof(float)));
  BLOCKSCALE_CHECK_ERROR(input.copy_from_host(result.original.data(), input.size()));
  BLOCKSCALE_CHECK_ERROR(result.data_buffer.allocate(handle, size * size));
  BLOCKSCALE_CHECK_ERROR(result.scales_buffer.allocate(handle, size * size / kBlock));

  Graph graph = new_graph();
  const TensorPtr x = Graph::tensor(TensorAttributes().set_dim({size, size}).set_stride({size, 1}));
  const auto [data, scales] = graph.block_scale_quantize(
      x, BlockScaleQuantizeAttributes().set_block_size(kBlock).set_axis(axis).set_transpose(true));
  data->set_output(true).set_data_type(DataType::FP8_E4M3);
  scales->set_output(true).set_data_type(DataType::FP8_E8M0);
  BLOCKSCALE_CHECK_ERROR(graph.build(handle));
  result.data = Graph::tensor_like(data);
  result.scales = Graph::tensor_like(scales);
  double seconds = 0;
  return run(
      handle, graph,
      {{x, input.data()}, {data, result.data_buffer.data()}, {scales, result.scales_buffer.data()}},
      1, seconds);
}

// Of the first row of c, which is BF16, against the product of the unquantized matrices.
double relative_error(const Quantized& a, const Quantized& b, const std::vector<uint16_t>& row) {
  double error = 0;
  double norm = 0;
  for (size_t column = 0; column < row.size(); ++column) {
    double exact = 0;
    for (size_t k = 0; k < row.size(); ++k)
      exact += double{a.original[k]} * b.original[k * row.size() + column];
    error += std::pow(std::bit_cast<float>(uint32_t{row[column]} << 16) - exact, 2);
    norm += exact * exact;
  }
  return std::sqrt(error / norm);
}

Error example() {
  const Handle handle;
  const int64_t size = handle.get_device().kind == DeviceKind::CPU ? 2048 : 8192;
  Quantized a;
  Quantized b;
  BLOCKSCALE_CHECK_ERROR(quantize_random(handle, size, 1, a));
  BLOCKSCALE_CHECK_ERROR(quantize_random(handle, size, 0, b));

  Graph graph = new_graph();
  const auto blocks = BlockScaleDequantizeAttributes().set_block_size(kBlock);
  const TensorPtr a_real = graph.block_scale_dequantize(a.data, a.scales, blocks);
  const TensorPtr b_real = graph.block_scale_dequantize(b.data, b.scales, blocks);
  const TensorPtr c = graph.matmul(a_real, b_real, MatmulAttributes());
  c->set_output(true).set_data_type(DataType::BFLOAT16);
  BLOCKSCALE_CHECK_ERROR(graph.build(handle));

  Buffer result;
  BLOCKSCALE_CHECK_ERROR(result.allocate(handle, size * size * sizeof(uint16_t)));
  const std::unordered_map<TensorPtr, void*> buffers{{a.data, a.data_buffer.data()},
                                                     {a.scales, a.scales_buffer.data()},
                                                     {b.data, b.data_buffer.data()},
                                                     {b.scales, b.scales_buffer.data()},
                                                     {c, result.data()}};
  double seconds = 0;
  BLOCKSCALE_CHECK_ERROR(run(handle, graph, buffers, 2, seconds));  // Warms up.
  BLOCKSCALE_CHECK_ERROR(run(handle, graph, buffers, 10, seconds));
  std::vector<uint16_t> first_row(size);
  BLOCKSCALE_CHECK_ERROR(result.copy_to_host(first_row.data(), size * sizeof(uint16_t)));

  const double error = relative_error(a, b, first_row);
  std::cout.precision(4);
  std::cout << "MXFP8 x MXFP8 -> BF16, M = N = K = " << size << ", on "
            << to_string(handle.get_device()) << '\n';
  if (const std::optional<Plan> plan = graph.get_plan()) {
    std::cout << "engine: " << plan->get_engine() << " (" << plan->get_steps().front() << ")\n";
  }
  std::cout << "error:  " << error << " relative RMS against the unquantized product\n"
            << "speed:  " << seconds * 1e3 << " ms, " << 2e-12 * std::pow(size, 3) / seconds
            << " TFLOP/s\n";
  // Rounding both operands to E4M3 costs about 0.04.
  return error < 0.05 ? Error() : Error(ErrorCode::GRAPH_EXECUTION_FAILED, "the result is wrong");
}

}  // namespace

int main() {
  const Error error = example();
  if (error.is_bad()) std::cerr << error << '\n';
  return error.is_bad() ? 1 : 0;
}
