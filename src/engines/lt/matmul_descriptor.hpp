#pragma once

#include <memory>

#include "engines/lt/library.hpp"

namespace blockscale::lt {

// Owns the vendor's matmul descriptor. Scale pointers live in the descriptor, so a plan keeps one
// that has none, and each call sets its own on a clone.
class MatmulDescriptor {
 public:
  struct Config {
    cublasOperation_t transpose_a = CUBLAS_OP_N;
    cublasOperation_t transpose_b = CUBLAS_OP_N;
    cublasComputeType_t compute_type = CUBLAS_COMPUTE_32F;
    cudaDataType_t scale_type = CUDA_R_32F;
    cublasLtMatmulMatrixScale_t a_scale_mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
    cublasLtMatmulMatrixScale_t b_scale_mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;

    bool operator==(const Config&) const = default;
  };

  // Empty, as one that was moved from is.
  MatmulDescriptor() = default;
  explicit MatmulDescriptor(const Config& config);

  // An independent descriptor with this configuration and no scale pointers; empty if this is.
  MatmulDescriptor clone() const;

  // These throw Failure on an empty descriptor.
  void set_scale_modes(cublasLtMatmulMatrixScale_t a, cublasLtMatmulMatrixScale_t b);
  void set_scale_pointers(const void* a, const void* b);

  bool empty() const { return descriptor_ == nullptr; }
  const Config& config() const { return config_; }
  cublasLtMatmulDesc_t get() const { return descriptor_.get(); }

 private:
  struct Destroy {
    void operator()(cublasLtMatmulDesc_t descriptor) const {
      library().MatmulDescDestroy(descriptor);
    }
  };

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value);

  Config config_;
  std::unique_ptr<cublasLtMatmulDescOpaque_t, Destroy> descriptor_;
};

}  // namespace blockscale::lt
