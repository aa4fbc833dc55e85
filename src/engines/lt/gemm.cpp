#include "engines/lt/gemm.hpp"

#include <utility>

#include "base/failure.hpp"

namespace blockscale::lt {
namespace {

cudaDataType_t vendor_type(DataType type) {
  switch (type) {
    case DataType::FLOAT:
      return CUDA_R_32F;
    case DataType::HALF:
      return CUDA_R_16F;
    case DataType::BFLOAT16:
      return CUDA_R_16BF;
    default:
      fail(ErrorCode::GRAPH_NOT_SUPPORTED, "cuBLASLt has no type ", type);
  }
}

// The vendor computes the transpose of c, so our b is its first operand.
MatmulDescriptor describe(const GemmShape& shape) {
  return MatmulDescriptor({.transpose_a = shape.b.runs_along_k ? CUBLAS_OP_T : CUBLAS_OP_N,
                           .transpose_b = shape.a.runs_along_k ? CUBLAS_OP_N : CUBLAS_OP_T});
}

}  // namespace

Gemm::Layout Gemm::make_layout(const GemmMatrix& matrix, int64_t rows, int64_t depth,
                               int64_t batches) {
  for (const int64_t extent : {rows, depth, batches, matrix.pitch}) {
    if (!std::in_range<int32_t>(extent))
      fail(ErrorCode::GRAPH_NOT_SUPPORTED, "an extent of ", extent, " is past cuBLASLt's limit");
  }
  cublasLtMatrixLayout_t created = nullptr;
  check(library().MatrixLayoutCreate(&created, vendor_type(matrix.type),
                                     matrix.runs_along_k ? depth : rows,
                                     matrix.runs_along_k ? rows : depth, matrix.pitch),
        "describe a matrix");
  Layout layout(created);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check(library().MatrixLayoutSetAttribute(created, attribute, &value, sizeof value),
          "describe a batch");
  };
  if (batches > 1) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batches));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return layout;
}

Gemm::Gemm(const GemmShape& shape, int device)
    : descriptor_(describe(shape)),
      handle_(handle_for(device)),
      a_(make_layout(shape.a, shape.m, shape.k, shape.batches)),
      b_(make_layout(shape.b, shape.n, shape.k, shape.batches)),
      c_(make_layout(shape.c, shape.m, shape.n, shape.batches)) {
  choose_algorithm();
}

void Gemm::choose_algorithm() {
  cublasLtMatmulPreference_t created = nullptr;
  check(library().MatmulPreferenceCreate(&created), "make a preference");
  const std::unique_ptr<cublasLtMatmulPreferenceOpaque_t, Destroy> preference(created);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(library().MatmulPreferenceSetAttribute(created, attribute, &value, sizeof value),
          "set a preference");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{32} << 20);
  // The other ways to split K round partial sums to the output's type, or add them in any order.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto attribute :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set(attribute, uint32_t{16});
  }
  int found = 0;
  check(library().MatmulAlgoGetHeuristic(handle_, descriptor_.get(), b_.get(), a_.get(), c_.get(),
                                         c_.get(), created, 1, &choice_, &found),
        "choose an algorithm");
  if (found == 0)
    fail(ErrorCode::GRAPH_NOT_SUPPORTED, "cuBLASLt has no algorithm for this product");
}

void Gemm::run(const GemmCall& call) const {
  MatmulDescriptor descriptor = descriptor_.clone();
  descriptor.set_scale_pointers(call.b_scale, call.a_scale);
  const float alpha = 1;
  const float beta = call.accumulates ? 1 : 0;
  check(library().Matmul(handle_, descriptor.get(), &alpha, call.b, b_.get(), call.a, a_.get(),
                         &beta, call.c, c_.get(), call.c, c_.get(), &choice_.algo, call.workspace,
                         choice_.workspaceSize, static_cast<cudaStream_t>(call.stream)),
        "run a matmul");
}

}  // namespace blockscale::lt
