#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "blockscale/blockscale.hpp"
#include "graph/strides.hpp"

namespace blockscale::graph {

inline testing::AssertionResult fails(const Error& error, ErrorCode code, const std::string& text) {
  if (error.code == code && error.err_msg.contains(text)) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "got " << error << "; expected " << code << " with '" << text << "'";
}

inline testing::AssertionResult is_invalid(const Error& error, const std::string& text) {
  return fails(error, ErrorCode::INVALID_VALUE, text);
}

inline testing::AssertionResult is_unset(const Error& error, const std::string& text) {
  return fails(error, ErrorCode::ATTRIBUTE_NOT_SET, text);
}

#define ASSERT_OK(call) ASSERT_EQ((call), Error())

inline Graph float_graph() {
  Graph graph;
  graph.set_io_data_type(DataType::FLOAT)
      .set_intermediate_data_type(DataType::FLOAT)
      .set_compute_data_type(DataType::FLOAT);
  return graph;
}

inline TensorPtr input(const std::string& name, const Dims& dims,
                       DataType type = DataType::NOT_SET) {
  return Graph::tensor(TensorAttributes()
                           .set_name(name)
                           .set_dim(dims)
                           .set_stride(row_major_strides(dims))
                           .set_data_type(type));
}

inline PointwiseAttributes mode(PointwiseMode value) {
  return PointwiseAttributes().set_mode(value);
}

// The main job: MXFP8 times MXFP8.
struct MxGraph {
  Graph graph = float_graph();
  TensorPtr a, a_scale, b, b_scale, c;

  explicit MxGraph(int64_t m = 32, int64_t n = 48, int64_t k = 64)
      : a(input("a", {m, k}, DataType::FP8_E4M3)),
        a_scale(input("a_scale", {m, k / 32}, DataType::FP8_E8M0)),
        b(input("b", {k, n}, DataType::FP8_E4M3)),
        b_scale(input("b_scale", {k / 32, n}, DataType::FP8_E8M0)) {
    const auto blocks = BlockScaleDequantizeAttributes().set_block_size(32);
    const TensorPtr a_real = graph.block_scale_dequantize(a, a_scale, blocks);
    const TensorPtr b_real = graph.block_scale_dequantize(b, b_scale, blocks);
    c = graph.matmul(a_real, b_real, MatmulAttributes());
    c->set_name("c").set_output(true);
  }
};

template <class Item>
Buffer upload(const Handle& handle, const std::vector<Item>& items) {
  Buffer buffer;
  EXPECT_EQ(buffer.allocate(handle, items.size() * sizeof(Item)), Error());
  EXPECT_EQ(buffer.copy_from_host(items.data(), buffer.size()), Error());
  return buffer;
}

inline std::vector<float> download(const Buffer& buffer) {
  std::vector<float> values(buffer.size() / sizeof(float));
  EXPECT_EQ(buffer.copy_to_host(values.data(), buffer.size()), Error());
  return values;
}

// Filled with ones, which read as NaN in every float type.
inline Buffer poisoned(const Handle& handle, int64_t bytes) {
  return upload(handle, std::vector<uint8_t>(bytes, 0xff));
}

}  // namespace blockscale::graph
