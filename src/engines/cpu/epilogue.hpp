// From a matmul's FP32 sums to its stored results.
#pragma once

#include <optional>

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {

// For the rows of one batch. Rows may be short, so it works out once what they share.
class RowFinisher {
 public:
  RowFinisher(const MatmulProblem& problem, const Kernels& kernels, int64_t batch);

  // For `count` results from `first`. It overwrites the sums. The second ones are for a gate that
  // pairs halves.
  void finish(int64_t row, int64_t first, int64_t count, float* sums, float* second_half);

 private:
  void store(const Span& span, const float* results);

  struct Quantizing {
    QuantizeProblem problem;
    alignas(64) std::array<float, kSpanLength> values{};
  };

  const MatmulProblem& problem_;
  const Kernels& kernels_;
  int64_t batch_;
  Matrix c_;
  std::optional<Quantizing> quantizing_;
};

}  // namespace blockscale::cpu
