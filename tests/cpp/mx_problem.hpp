#pragma once

#include <cmath>
#include <random>
#include <unordered_map>

#include "support.hpp"

namespace blockscale::graph {

// Random buffers for an MxGraph, and their product. The values are small whole numbers times powers
// of two, so every engine's sum is exact.
class MxProblem {
 public:
  MxProblem(const Handle& handle, const MxGraph& mx, unsigned seed) {
    const int64_t m = mx.a->get_dim()[0];
    const int64_t k = mx.a->get_dim()[1];
    const int64_t n = mx.b->get_dim()[1];
    std::mt19937 random(seed);
    const auto draw = [&](const TensorPtr& tensor,
                          const std::vector<std::pair<uint8_t, float>>& choices) {
      std::vector<uint8_t> codes;
      std::vector<float> values;
      for (int64_t at = 0; at < tensor->get_volume(); ++at) {
        const auto [code, value] = choices[random() % choices.size()];
        codes.push_back(code);
        values.push_back(value);
      }
      pack[tensor] = buffers_.emplace_back(upload(handle, codes)).data();
      return values;
    };
    const std::vector<std::pair<uint8_t, float>> elements{{0, 0}, {0x38, 1}, {0xc0, -2}, {0x44, 3}};
    const std::vector<std::pair<uint8_t, float>> scales{{126, 0.5F}, {127, 1}, {129, 4}};
    const std::vector<float> a = draw(mx.a, elements);
    const std::vector<float> b = draw(mx.b, elements);
    const std::vector<float> a_scale = draw(mx.a_scale, scales);
    const std::vector<float> b_scale = draw(mx.b_scale, scales);
    expected.resize(m * n);
    for (int64_t at = 0; at < m * k; ++at) {
      for (int64_t column = 0; column < n; ++column) {
        expected[at / k * n + column] +=
            a[at] * a_scale[at / 32] * b[at % k * n + column] * b_scale[at % k / 32 * n + column];
      }
    }
    c = poisoned(handle, m * n * 4);
    pack[mx.c] = c.data();
    int64_t bytes = 0;
    EXPECT_EQ(mx.graph.get_workspace_size(bytes), Error());
    workspace = poisoned(handle, bytes + 1);
  }

  std::unordered_map<TensorPtr, void*> pack;
  Buffer c;
  Buffer workspace;  // One byte more than the plan needs.
  std::vector<float> expected;

 private:
  std::vector<Buffer> buffers_;
};

}  // namespace blockscale::graph
