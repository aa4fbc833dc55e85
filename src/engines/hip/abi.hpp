// What we use of ROCm's binary interface, so that the library builds without ROCm. Enumerations are
// C ints. tests/cpp/vendor_abi_test.cpp compares it with the headers that it finds.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace blockscale::hip {

// hip/hip_runtime_api.h and hip/driver_types.h, of HIP 7.1.
constexpr int kMemcpyDefault = 4;
constexpr unsigned kStreamNonBlocking = 1;
constexpr int kCaptureModeRelaxed = 2;

// hip/library_types.h, of the same.
constexpr int kFloat = 0;
constexpr int kHalf = 2;
constexpr int kInt8 = 3;
constexpr int kBfloat16 = 14;
constexpr int kE4m3 = 28;
constexpr int kE5m2 = 29;
constexpr int kE2m3 = 31;
constexpr int kE3m2 = 32;
constexpr int kE2m1 = 33;

// hipblas-common/hipblas-common.h, of the same.
inline constexpr std::array kStatusNames{"SUCCESS",           "NOT_INITIALIZED", "ALLOC_FAILED",
                                         "INVALID_VALUE",     "MAPPING_ERROR",   "EXECUTION_FAILED",
                                         "INTERNAL_ERROR",    "NOT_SUPPORTED",   "ARCH_MISMATCH",
                                         "HANDLE_IS_NULLPTR", "INVALID_ENUM",    "UNKNOWN"};
constexpr int kNotSupported = 7;
constexpr int kOpN = 111;
constexpr int kOpT = 112;
constexpr int kCompute32F = 2;

// hipblaslt/hipblaslt.h, in ROCm/rocm-libraries at 007504ce74c2. The last number, the struct and
// the functions are as in ROCm/hipBLASLt at 7d9fb683db25.
constexpr int kLayoutBatchCount = 0;
constexpr int kLayoutBatchStride = 1;
constexpr int kDescTransA = 0;
constexpr int kDescTransB = 1;
constexpr int kDescAScalePointer = 5;
constexpr int kDescBScalePointer = 6;
constexpr int kDescAScaleMode = 31;
constexpr int kDescBScaleMode = 32;
constexpr int kScaleVec32Ue8m0 = 2;
constexpr int kPrefMaxWorkspaceBytes = 1;
constexpr int kTransformTransA = 2;

struct HeuristicResult {
  std::array<uint8_t, 16> algorithm;
  size_t algorithm_workspace_bytes;
  size_t workspace_bytes;
  int state;
  float waves;
  std::array<int, 4> reserved;
};

}  // namespace blockscale::hip
