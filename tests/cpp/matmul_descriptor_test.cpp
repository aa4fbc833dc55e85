// Descriptors are host objects, so these need cuBLASLt but no GPU.
#include "engines/lt/matmul_descriptor.hpp"

#include <gtest/gtest.h>

#include "base/failure.hpp"

namespace blockscale::lt {
namespace {

static_assert(!std::is_copy_constructible_v<MatmulDescriptor> &&
              !std::is_copy_assignable_v<MatmulDescriptor>);
static_assert(std::is_nothrow_move_constructible_v<MatmulDescriptor>);

constexpr auto kBlocksOf32 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;
constexpr auto kBlocksOf16 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3;
constexpr MatmulDescriptor::Config kConfig{CUBLAS_OP_T, CUBLAS_OP_N, CUBLAS_COMPUTE_16F,
                                           CUDA_R_16F,  kBlocksOf32, kBlocksOf16};

// What the vendor's object holds, as against what ours remembers.
template <class Value = int32_t>
Value held(const MatmulDescriptor& descriptor, cublasLtMatmulDescAttributes_t attribute) {
  Value value{};
  size_t written = 0;
  check(
      library().MatmulDescGetAttribute(descriptor.get(), attribute, &value, sizeof value, &written),
      "read");
  return value;
}

struct Descriptor : testing::Test {
  void SetUp() override {
    if (!library().failure.empty()) GTEST_SKIP() << library().failure;
  }
  alignas(16) std::array<char, 32> scales{};
};

TEST_F(Descriptor, ACloneHasTheConfigurationButNotThePointers) {
  MatmulDescriptor source(kConfig);
  source.set_scale_pointers(scales.data(), scales.data() + 16);
  const MatmulDescriptor clone = source.clone();
  EXPECT_EQ(clone.config(), kConfig);
  EXPECT_EQ(held(clone, CUBLASLT_MATMUL_DESC_TRANSA), CUBLAS_OP_T);
  EXPECT_EQ(held(clone, CUBLASLT_MATMUL_DESC_TRANSB), CUBLAS_OP_N);
  EXPECT_EQ(held(clone, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE), CUBLAS_COMPUTE_16F);
  EXPECT_EQ(held(clone, CUBLASLT_MATMUL_DESC_SCALE_TYPE), CUDA_R_16F);
  EXPECT_EQ(held(clone, CUBLASLT_MATMUL_DESC_A_SCALE_MODE), kBlocksOf32);
  EXPECT_EQ(held(clone, CUBLASLT_MATMUL_DESC_B_SCALE_MODE), kBlocksOf16);
  EXPECT_EQ(held<uintptr_t>(clone, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER), 0U);
  EXPECT_EQ(held<uintptr_t>(clone, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER), 0U);
  EXPECT_EQ(held<uintptr_t>(source, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER),
            reinterpret_cast<uintptr_t>(&scales[16]));
}

TEST_F(Descriptor, ACloneIsIndependent) {
  MatmulDescriptor source(kConfig);
  MatmulDescriptor clone = source.clone();
  clone.set_scale_modes(kBlocksOf16, kBlocksOf32);
  clone.set_scale_pointers(scales.data(), scales.data());
  EXPECT_EQ(held(source, CUBLASLT_MATMUL_DESC_A_SCALE_MODE), kBlocksOf32);
  EXPECT_EQ(held<uintptr_t>(source, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER), 0U);
  source = {};
  EXPECT_EQ(held(clone.clone(), CUBLASLT_MATMUL_DESC_A_SCALE_MODE), kBlocksOf16);
}

TEST_F(Descriptor, EmptyOnesCloneToEmptyOnes) {
  EXPECT_TRUE(MatmulDescriptor().clone().empty());
  EXPECT_THROW(MatmulDescriptor().set_scale_pointers(nullptr, nullptr), Failure);
  MatmulDescriptor source(kConfig);
  const MatmulDescriptor taker = std::move(source);
  EXPECT_FALSE(taker.empty());
  EXPECT_TRUE(
      source.clone().empty());  // NOLINT(bugprone-use-after-move,clang-analyzer-cplusplus.Move)
}

}  // namespace
}  // namespace blockscale::lt
