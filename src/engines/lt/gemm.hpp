// One dense product through the vendor's library, in our terms: c[m, n] = sum of a[m, k] * b[n, k],
// with c row-major. Only this class knows that the vendor is column-major.
#pragma once

#include <cstdint>
#include <memory>

#include "blockscale/types.hpp"
#include "engines/lt/matmul_descriptor.hpp"

namespace blockscale::lt {

// In elements. Every address, pitch and batch stride is a multiple of 16 bytes.
struct GemmMatrix {
  DataType type = DataType::NOT_SET;
  bool runs_along_k = true;  // Of a and b.
  int64_t pitch = 0;
  int64_t batch_stride = 0;
};

struct GemmShape {
  int64_t batches;
  int64_t m;
  int64_t n;
  int64_t k;
  GemmMatrix a;
  GemmMatrix b;
  GemmMatrix c;
};

struct GemmCall {
  const void* a;
  const void* b;
  void* c;
  bool accumulates;
  void* workspace;
  void* stream;
  // On the device; for FP8 operands, and null otherwise.
  const float* a_scale = nullptr;
  const float* b_scale = nullptr;
};

class Gemm {
 public:
  // Throws Failure if the vendor's library is missing or has no algorithm.
  Gemm(const GemmShape& shape, int device);

  int64_t workspace_bytes() const { return static_cast<int64_t>(choice_.workspaceSize); }
  void run(const GemmCall& call) const;

 private:
  struct Destroy {
    void operator()(cublasLtMatrixLayout_t layout) const { library().MatrixLayoutDestroy(layout); }
    void operator()(cublasLtMatmulPreference_t preference) const {
      library().MatmulPreferenceDestroy(preference);
    }
  };
  using Layout = std::unique_ptr<cublasLtMatrixLayoutOpaque_t, Destroy>;

  static Layout make_layout(const GemmMatrix& matrix, int64_t rows, int64_t depth, int64_t batches);
  void choose_algorithm();

  MatmulDescriptor descriptor_;
  cublasLtHandle_t handle_;
  Layout a_;
  Layout b_;
  Layout c_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

}  // namespace blockscale::lt
