// What is cuBLASLt's own. Its native MX route has run against a test double only.
#include <cublasLt.h>

#include <cstdlib>

#include "base/failure.hpp"
#include "engines/cuda/convert/launchers.hpp"
#include "engines/lt/library.hpp"
#include "format/swizzle.hpp"

namespace blockscale::lt {
namespace {

static_assert(sizeof(cublasLtMatmulHeuristicResult_t) <= kMostResultBytes &&
              offsetof(cublasLtMatmulHeuristicResult_t, algo) == 0);

std::vector<std::string> candidates() {
  if (const char* path = std::getenv("BLOCKSCALE_CUBLASLT"); path != nullptr && *path != '\0')
    return {path};
  const std::string name = concat("libcublasLt.so.", CUBLAS_VER_MAJOR);
  // The bare name also finds a copy that the process has loaded, as PyTorch does. After it come the
  // folders of NVIDIA's wheels beside our Python package, and the toolkit that built us.
  const std::string wheels = own_directory() + "/../nvidia/";
  return {name, concat(wheels, "cu", CUBLAS_VER_MAJOR, "/lib/", name),
          concat(wheels, "cublas/lib/", name), concat(BLOCKSCALE_CUDA_LIBRARY_DIR, "/", name)};
}

Constants cuda_constants() {
  using enum DataType;
  return {
      .not_supported = CUBLAS_STATUS_NOT_SUPPORTED,
      .op_n = CUBLAS_OP_N,
      .op_t = CUBLAS_OP_T,
      .compute_32f = CUBLAS_COMPUTE_32F,
      .transpose_a = CUBLASLT_MATMUL_DESC_TRANSA,
      .transpose_b = CUBLASLT_MATMUL_DESC_TRANSB,
      .a_scale_pointer = CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
      .b_scale_pointer = CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
      .a_scale_mode = CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
      .b_scale_mode = CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
      .blocks_of_32 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0,
      .pointer_mode = CUBLASLT_MATMUL_DESC_POINTER_MODE,
      .pointers_to_device = CUBLASLT_POINTER_MODE_DEVICE,
      .batch_count = CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
      .batch_stride = CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
      .most_workspace = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
      .result_workspace_offset = offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize),
      .types = {{FLOAT, CUDA_R_32F},
                {HALF, CUDA_R_16F},
                {BFLOAT16, CUDA_R_16BF},
                {FP8_E4M3, CUDA_R_8F_E4M3},
                {FP8_E5M2, CUDA_R_8F_E5M2},
                {FP4_E2M1, CUDA_R_4F_E2M1}},
      // The other ways to split K round partial sums to the output's type, or add them in any
      // order.
      .preferences = {{CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                       CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
                      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 16},
                      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 16},
                      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 16},
                      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 16}},
  };
}

class Cublaslt final : public Library {
 public:
  Cublaslt()
      : Library("cuBLASLt", "cublasLt", candidates(), DeviceKind::CUDA, true, cuda_constants()) {
    file().bind(get_status_name_, "cublasLtGetStatusName");
  }

  ScaleCopy plan_scales(const OperandScales& scales, int /*device*/) const override {
    return {round_up(scales.rows, kSwizzleRows) * scales.blocks,
            [scales](const uint8_t* from, uint8_t* to, void* stream) {
              cuda::convert::launch(
                  cuda::convert::ScaleSwizzle{from, to, scales.rows, scales.blocks, scales.row_step,
                                              scales.block_step},
                  static_cast<cudaStream_t>(stream));
            }};
  }

 private:
  std::string status_name(int status) const override { return get_status_name_(status); }

  const char* (*get_status_name_)(int status) = nullptr;
};

}  // namespace

const Library& cublaslt() {
  static const Library* const library = new Cublaslt();
  return *library;
}

}  // namespace blockscale::lt
