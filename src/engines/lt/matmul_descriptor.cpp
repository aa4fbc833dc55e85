#include "engines/lt/matmul_descriptor.hpp"

#include "base/failure.hpp"

namespace blockscale::lt {

template <class Value>
void MatmulDescriptor::set(cublasLtMatmulDescAttributes_t attribute, Value value) {
  if (empty()) fail_invalid("the matmul descriptor is empty");
  check(library().MatmulDescSetAttribute(get(), attribute, static_cast<const void*>(&value),
                                         sizeof(Value)),
        "set an attribute of a matmul");
}

MatmulDescriptor::MatmulDescriptor(const Config& config) : config_(config) {
  if (!library().failure.empty()) fail(ErrorCode::CUDA_API_FAILED, library().failure);
  cublasLtMatmulDesc_t created = nullptr;
  check(library().MatmulDescCreate(&created, config.compute_type, config.scale_type),
        "describe a matmul");
  descriptor_.reset(created);
  set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, config.transpose_a);
  set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, config.transpose_b);
  set_scale_modes(config.a_scale_mode, config.b_scale_mode);
}

MatmulDescriptor MatmulDescriptor::clone() const {
  return empty() ? MatmulDescriptor() : MatmulDescriptor(config_);
}

void MatmulDescriptor::set_scale_modes(cublasLtMatmulMatrixScale_t a,
                                       cublasLtMatmulMatrixScale_t b) {
  set<int32_t>(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, a);
  config_.a_scale_mode = a;
  set<int32_t>(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, b);
  config_.b_scale_mode = b;
}

void MatmulDescriptor::set_scale_pointers(const void* a, const void* b) {
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, a);
  set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, b);
}

}  // namespace blockscale::lt
