// Descriptors are host objects, so these need cuBLASLt but no GPU.
#include "engines/lt/matmul_descriptor.hpp"

#include <cublasLt.h>
#include <gtest/gtest.h>

namespace blockscale::lt {
namespace {

static_assert(!std::is_copy_constructible_v<MatmulDescriptor> &&
              std::is_nothrow_move_constructible_v<MatmulDescriptor>);

// What the vendor's object holds, as against what ours remembers.
template <class Value = int32_t>
Value held(const MatmulDescriptor& descriptor, cublasLtMatmulDescAttributes_t attribute) {
  Value value{};
  size_t written = 0;
  cublaslt().check(cublaslt().api().MatmulDescGetAttribute(descriptor.get(), attribute, &value,
                                                           sizeof value, &written),
                   "read");
  return value;
}

TEST(Descriptor, ACloneHasTheConfigurationAndPointersOfItsOwn) {
  if (!cublaslt().failure().empty()) GTEST_SKIP() << cublaslt().failure();
  alignas(16) std::array<char, 32> scales{};
  const MatmulDescriptor source(cublaslt(), {.transposes_a = true, .has_block_scales = true});
  const MatmulDescriptor clone = source.clone_with_scales(scales.data(), &scales[16]);
  EXPECT_EQ(held(clone, CUBLASLT_MATMUL_DESC_TRANSA), CUBLAS_OP_T);
  EXPECT_EQ(held(clone, CUBLASLT_MATMUL_DESC_TRANSB), CUBLAS_OP_N);
  EXPECT_EQ(held(clone, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE), CUBLAS_COMPUTE_32F);
  EXPECT_EQ(held(clone, CUBLASLT_MATMUL_DESC_SCALE_TYPE), CUDA_R_32F);
  for (const auto mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE})
    EXPECT_EQ(held(clone, mode), CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
  EXPECT_EQ(held<uintptr_t>(clone, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER),
            reinterpret_cast<uintptr_t>(&scales[16]));
  EXPECT_EQ(held<uintptr_t>(source, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER), 0U);
  EXPECT_EQ(held<uintptr_t>(source, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER), 0U);
}

}  // namespace
}  // namespace blockscale::lt
