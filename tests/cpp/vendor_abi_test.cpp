// Our declarations of ROCm's interface, against those of its headers that are installed. Triton's
// wheel carries HIP's; hipBLASLt's and hipDNN's come with ROCm.
#include <gtest/gtest.h>

#include "../../plugin/hipdnn_abi.hpp"
#include "engines/hip/abi.hpp"

#define __HIP_PLATFORM_AMD__  // NOLINT(bugprone-reserved-identifier)
#if __has_include(<hip/hip_runtime_api.h>) && __has_include(<hipblas-common/hipblas-common.h>)
#include <hip/hip_runtime_api.h>
#include <hip/library_types.h>
#include <hipblas-common/hipblas-common.h>
#define BLOCKSCALE_HAS_HIP_HEADERS
#endif
#if __has_include(<hipblaslt/hipblaslt.h>)
#include <hipblaslt/hipblaslt.h>
#define BLOCKSCALE_HAS_HIPBLASLT_HEADER
#endif
#if __has_include(<hipdnn_plugin_sdk/PluginApi.h>)
#include <hipdnn_plugin_sdk/PluginApi.h>
#define BLOCKSCALE_HAS_HIPDNN_HEADERS
#endif

namespace blockscale {
namespace {

TEST(VendorAbi, Hip) {
#ifdef BLOCKSCALE_HAS_HIP_HEADERS
  using namespace hip;
  const std::vector<int> ours{kMemcpyDefault,
                              kStreamNonBlocking,
                              kCaptureModeRelaxed,
                              kFloat,
                              kHalf,
                              kInt8,
                              kBfloat16,
                              kE4m3,
                              kE5m2,
                              kE2m3,
                              kE3m2,
                              kE2m1,
                              kNotSupported,
                              kOpN,
                              kOpT,
                              kCompute32F,
                              0,
                              kStatusNames.size() - 1};
  const std::vector<int> theirs{hipMemcpyDefault,
                                hipStreamNonBlocking,
                                hipStreamCaptureModeRelaxed,
                                HIP_R_32F,
                                HIP_R_16F,
                                HIP_R_8I,
                                HIP_R_16BF,
                                HIP_R_8F_E4M3,
                                HIP_R_8F_E5M2,
                                HIP_R_6F_E2M3,
                                HIP_R_6F_E3M2,
                                HIP_R_4F_E2M1,
                                HIPBLAS_STATUS_NOT_SUPPORTED,
                                HIPBLAS_OP_N,
                                HIPBLAS_OP_T,
                                HIPBLAS_COMPUTE_32F,
                                hipSuccess,
                                HIPBLAS_STATUS_UNKNOWN};
  EXPECT_EQ(ours, theirs);
  EXPECT_STREQ(kStatusNames[HIPBLAS_STATUS_INVALID_VALUE], "INVALID_VALUE");
  EXPECT_STREQ(kStatusNames[HIPBLAS_STATUS_ARCH_MISMATCH], "ARCH_MISMATCH");
#else
  GTEST_SKIP() << "needs HIP's headers";
#endif
}

TEST(VendorAbi, Hipblaslt) {
#ifdef BLOCKSCALE_HAS_HIPBLASLT_HEADER
  using namespace hip;
  const std::vector<int> ours{
      kLayoutBatchCount,  kLayoutBatchStride,     kDescTransA,     kDescTransB,
      kDescAScalePointer, kDescBScalePointer,     kDescAScaleMode, kDescBScaleMode,
      kScaleVec32Ue8m0,   kPrefMaxWorkspaceBytes, kTransformTransA};
  const std::vector<int> theirs{HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                                HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                HIPBLASLT_MATMUL_DESC_TRANSA,
                                HIPBLASLT_MATMUL_DESC_TRANSB,
                                HIPBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                                HIPBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                                HIPBLASLT_MATMUL_DESC_A_SCALE_MODE,
                                HIPBLASLT_MATMUL_DESC_B_SCALE_MODE,
                                HIPBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0,
                                HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                HIPBLASLT_MATRIX_TRANSFORM_DESC_TRANSA};
  EXPECT_EQ(ours, theirs);
  EXPECT_EQ(sizeof(HeuristicResult), sizeof(hipblasLtMatmulHeuristicResult_t));
  EXPECT_EQ(offsetof(HeuristicResult, workspace_bytes),
            offsetof(hipblasLtMatmulHeuristicResult_t, workspaceSize));
#else
  GTEST_SKIP() << "needs hipBLASLt's header";
#endif
}

TEST(VendorAbi, Hipdnn) {
#ifdef BLOCKSCALE_HAS_HIPDNN_HEADERS
  using namespace plugin;
  using enum Status;
  const std::vector<int> ours{int(kSuccess),
                              int(kBadParam),
                              int(kInvalidValue),
                              int(kInternalError),
                              int(kAllocFailed),
                              int(kNotApplicable),
                              kEnginePluginType,
                              kMostErrorBytes,
                              int(Severity::kInfo),
                              int(Severity::kError),
                              int(Severity::kOff),
                              sizeof(ConstData),
                              offsetof(ConstData, size),
                              sizeof(DeviceBuffer),
                              offsetof(DeviceBuffer, pointer)};
  const std::vector<int> theirs{HIPDNN_PLUGIN_STATUS_SUCCESS,
                                HIPDNN_PLUGIN_STATUS_BAD_PARAM,
                                HIPDNN_PLUGIN_STATUS_INVALID_VALUE,
                                HIPDNN_PLUGIN_STATUS_INTERNAL_ERROR,
                                HIPDNN_PLUGIN_STATUS_ALLOC_FAILED,
                                HIPDNN_PLUGIN_STATUS_NOT_APPLICABLE,
                                HIPDNN_PLUGIN_TYPE_ENGINE,
                                HIPDNN_PLUGIN_ERROR_STRING_MAX_LENGTH,
                                HIPDNN_SEV_INFO,
                                HIPDNN_SEV_ERROR,
                                HIPDNN_SEV_OFF,
                                sizeof(hipdnnPluginConstData_t),
                                offsetof(hipdnnPluginConstData_t, size),
                                sizeof(hipdnnPluginDeviceBuffer_t),
                                offsetof(hipdnnPluginDeviceBuffer_t, ptr)};
  EXPECT_EQ(ours, theirs);
#else
  GTEST_SKIP() << "needs hipDNN's headers";
#endif
}

}  // namespace
}  // namespace blockscale
