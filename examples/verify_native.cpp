// Checks the native MX route of each GPU against the CPU, in every pair of types and layouts.
// Usage: verify_native [size]. It exits with 0 if all that ran is right, 1 if something is wrong,
// and 2 if no GPU has a native route.
#include <blockscale/blockscale.hpp>
#include <cmath>
#include <cstring>
#include <iostream>
#include <map>
#include <random>

using namespace blockscale;
using namespace blockscale::graph;

namespace {

using Bytes = std::vector<uint8_t>;

struct Case {
  std::array<DataType, 2> elements;
  std::array<bool, 2> is_row_major;
  DataType result;
  int64_t m, n, k;
};

std::ostream& operator<<(std::ostream& out, const Case& each) {
  for (const int side : {0, 1})
    out << each.elements.at(side) << (each.is_row_major.at(side) ? " by rows" : " by columns")
        << ", ";
  return out << "to " << each.result << ", M N K = " << each.m << ' ' << each.n << ' ' << each.k;
}

Graph graph_of(const Case& each, DataType result) {
  Graph graph;
  graph.set_intermediate_data_type(DataType::FLOAT).set_compute_data_type(DataType::FLOAT);
  const auto input = [](int64_t uid, DataType type, int64_t rows, int64_t columns, bool by_rows) {
    return Graph::tensor(TensorAttributes()
                             .set_uid(uid)
                             .set_data_type(type)
                             .set_dim({rows, columns})
                             .set_stride({by_rows ? columns : 1, by_rows ? 1 : rows}));
  };
  const auto blocks = BlockScaleDequantizeAttributes().set_block_size(32);
  const auto [m, n, k] = std::array{each.m, each.n, each.k};
  const TensorPtr a =
      graph.block_scale_dequantize(input(0, each.elements[0], m, k, each.is_row_major[0]),
                                   input(1, DataType::FP8_E8M0, m, k / 32, true), blocks);
  const TensorPtr b =
      graph.block_scale_dequantize(input(2, each.elements[1], k, n, each.is_row_major[1]),
                                   input(3, DataType::FP8_E8M0, k / 32, n, true), blocks);
  graph.matmul(a, b, MatmulAttributes())->set_uid(4).set_output(true).set_data_type(result);
  return graph;
}

// The buffers are in order of uid, and the last takes the result.
Error run(const Handle& handle, const Graph& graph, std::vector<Bytes>& contents) {
  int64_t workspace_bytes = 0;
  Buffer workspace;
  BLOCKSCALE_CHECK_ERROR(graph.get_workspace_size(workspace_bytes));
  BLOCKSCALE_CHECK_ERROR(workspace.allocate(handle, workspace_bytes));
  std::vector<Buffer> buffers(contents.size());
  std::unordered_map<int64_t, void*> by_uid;
  for (int64_t uid = 0; uid < std::ssize(contents); ++uid) {
    BLOCKSCALE_CHECK_ERROR(buffers[uid].allocate(handle, contents[uid].size()));
    BLOCKSCALE_CHECK_ERROR(buffers[uid].copy_from_host(contents[uid].data(), contents[uid].size()));
    by_uid[uid] = buffers[uid].data();
  }
  BLOCKSCALE_CHECK_ERROR(graph.execute(handle, by_uid, workspace.data()));
  return buffers.back().copy_to_host(contents.back().data(), contents.back().size());
}

std::vector<Bytes> random_inputs(const Case& each, std::mt19937& random) {
  std::vector<Bytes> inputs;
  for (const int side : {0, 1}) {
    const int64_t count = (side == 0 ? each.m : each.n) * each.k;
    const int bits = bit_width(each.elements.at(side));
    // Without its top exponent bit, an FP8 code is finite and below 2.
    for (uint8_t& byte : inputs.emplace_back(count * bits / 8))
      byte = random() & (bits == 8 ? 0xbf : 0xff);
    for (uint8_t& byte : inputs.emplace_back(count / 32)) byte = 122 + random() % 4;
  }
  return inputs;
}

Error widened(const Bytes& results, DataType type, std::vector<float>& values) {
  Graph graph;
  graph.set_io_data_type(DataType::FLOAT).set_compute_data_type(DataType::FLOAT);
  const TensorPtr x = Graph::tensor(TensorAttributes()
                                        .set_uid(0)
                                        .set_data_type(type)
                                        .set_dim({std::ssize(values)})
                                        .set_stride({1}));
  graph.pointwise(x, PointwiseAttributes().set_mode(PointwiseMode::IDENTITY))
      ->set_uid(1)
      .set_output(true);
  std::vector<Bytes> buffers{results, Bytes(4 * values.size())};
  BLOCKSCALE_CHECK_ERROR(graph.build(Handle::cpu()));
  BLOCKSCALE_CHECK_ERROR(run(Handle::cpu(), graph, buffers));
  std::memcpy(values.data(), buffers[1].data(), buffers[1].size());
  return {};
}

// GRAPH_NOT_SUPPORTED if the engine declines.
Error verify(const Handle& handle, const Case& each, std::mt19937& random) {
  const char* engine = handle.get_device().kind == DeviceKind::HIP ? "hipblaslt" : "cublaslt";
  Graph native = graph_of(each, each.result);
  BLOCKSCALE_CHECK_ERROR(native.build_operation_graph(handle));
  BLOCKSCALE_CHECK_ERROR(native.create_execution_plan_ext(engine_id(engine)));
  BLOCKSCALE_CHECK_ERROR(native.build_plans());
  std::vector<Bytes> buffers = random_inputs(each, random);
  buffers.emplace_back(each.m * each.n * bit_width(each.result) / 8, 0xff);
  BLOCKSCALE_CHECK_ERROR(run(handle, native, buffers));
  std::vector<float> found(each.m * each.n);
  BLOCKSCALE_CHECK_ERROR(widened(buffers.back(), each.result, found));

  Graph on_cpu = graph_of(each, DataType::FLOAT);
  buffers.back().resize(4 * found.size());
  BLOCKSCALE_CHECK_ERROR(on_cpu.build(Handle::cpu()));
  BLOCKSCALE_CHECK_ERROR(run(Handle::cpu(), on_cpu, buffers));
  std::vector<float> wanted(found.size());
  BLOCKSCALE_CHECK_ERROR(widened(buffers.back(), DataType::FLOAT, wanted));
  double squares = 0;
  double wanted_squares = 0;
  for (size_t at = 0; at < found.size(); ++at) {
    squares += std::pow(found[at] - wanted[at], 2);
    wanted_squares += std::pow(wanted[at], 2);
  }
  // For the 16-bit types, 1.3 times the error of rounding.
  const double bound =
      each.result == DataType::FLOAT ? 2e-5 : (each.result == DataType::HALF ? 2.8e-4 : 2.2e-3);
  const double error = std::sqrt(squares / wanted_squares);
  if (error <= bound) return {};
  return {ErrorCode::GRAPH_EXECUTION_FAILED, "the relative error is " + std::to_string(error)};
}

std::vector<Case> all_cases(int64_t size) {
  using enum DataType;
  const std::array elements{FP8_E4M3, FP8_E5M2, FP6_E2M3, FP6_E3M2, FP4_E2M1};
  const std::array results{BFLOAT16, HALF, FLOAT};
  std::vector<Case> cases;
  for (int at = 0; at < 100; ++at) {
    // Vendors choose other kernels for few rows, and for extents that are off their tiles.
    const std::array<std::array<int64_t, 3>, 3> shapes{
        {{size, size, size}, {16, 2 * size, 2 * size}, {size + 48, 80, size + 128}}};
    for (int shape = 0; shape < 3; ++shape) {
      const auto [m, n, k] = shapes.at(shape);
      cases.push_back({{elements.at(at / 20), elements.at(at / 4 % 5)},
                       {at % 2 == 0, at % 4 > 1},
                       results.at((at + shape) % 3),
                       m,
                       n,
                       k});
    }
  }
  return cases;
}

}  // namespace

int main(int count, char** arguments) {
  const int64_t size = count > 1 ? std::strtol(arguments[1], nullptr, 10) : 1024;
  if (count > 2 || size < 128 || size > 16384 || size % 128 != 0) {
    std::cerr << "usage: verify_native [size], a multiple of 128 up to 16384\n";
    return 1;
  }
  std::vector<Handle> handles;
  if (cuda_device_count() > 0) handles.push_back(Handle::cuda());
  if (hip_device_count() > 0) handles.push_back(Handle::hip());
  std::mt19937 random(size);
  int right = 0;
  int wrong = 0;
  for (const Handle& handle : handles) {
    std::map<std::string, int> reasons;
    for (const Case& each : all_cases(size)) {
      const Error error = verify(handle, each, random);
      if (error == ErrorCode::GRAPH_NOT_SUPPORTED) {
        ++reasons[error.err_msg];
        continue;
      }
      ++(error.is_good() ? right : wrong);
      if (error.is_bad()) std::cout << "WRONG: " << each << ": " << error.err_msg << '\n';
    }
    for (const auto& [reason, times] : reasons)
      std::cout << to_string(handle.get_device()) << ", " << times << " cases: " << reason << '\n';
  }
  std::cout << right << " cases are right and " << wrong << " are wrong, on " << handles.size()
            << " kind(s) of GPU\n";
  return wrong > 0 ? 1 : (right > 0 ? 0 : 2);
}
