// What is hipBLASLt's own. It has run against a test double only.
#include "base/failure.hpp"
#include "engines/hip/abi.hpp"
#include "engines/hip/hip_runtime.hpp"
#include "engines/lt/library.hpp"

namespace blockscale::lt {
namespace {

static_assert(sizeof(hip::HeuristicResult) <= kMostResultBytes);

Constants hip_constants() {
  using enum DataType;
  return {
      .not_supported = hip::kNotSupported,
      .op_n = hip::kOpN,
      .op_t = hip::kOpT,
      .compute_32f = hip::kCompute32F,
      .transpose_a = hip::kDescTransA,
      .transpose_b = hip::kDescTransB,
      .a_scale_pointer = hip::kDescAScalePointer,
      .b_scale_pointer = hip::kDescBScalePointer,
      .a_scale_mode = hip::kDescAScaleMode,
      .b_scale_mode = hip::kDescBScaleMode,
      .blocks_of_32 = hip::kScaleVec32Ue8m0,
      .batch_count = hip::kLayoutBatchCount,
      .batch_stride = hip::kLayoutBatchStride,
      .most_workspace = hip::kPrefMaxWorkspaceBytes,
      .result_workspace_offset = offsetof(hip::HeuristicResult, workspace_bytes),
      .types = {{FLOAT, hip::kFloat},
                {HALF, hip::kHalf},
                {BFLOAT16, hip::kBfloat16},
                {FP8_E4M3, hip::kE4m3},
                {FP8_E5M2, hip::kE5m2},
                {FP6_E2M3, hip::kE2m3},
                {FP6_E3M2, hip::kE3m2},
                {FP4_E2M1, hip::kE2m1}},
  };
}

class Hipblaslt final : public Library {
 public:
  // Its header says that a handle is not safe on several streams at once.
  Hipblaslt()
      : Library("hipBLASLt", "hipblasLt",
                hip::library_candidates("BLOCKSCALE_HIPBLASLT", "libhipblaslt.so", {".1", ""}),
                DeviceKind::HIP, false, hip_constants()) {
    file().bind(create_transform_, "hipblasLtMatrixTransformDescCreate");
    file().bind(destroy_transform_, "hipblasLtMatrixTransformDescDestroy");
    file().bind(set_transform_, "hipblasLtMatrixTransformDescSetAttribute");
    file().bind(transform_, "hipblasLtMatrixTransform");
  }

  // gfx950 reads dense scales that run the way their elements do. The others are transposed.
  ScaleCopy plan_scales(const OperandScales& scales, int device) const override {
    if ((scales.runs_along_k ? scales.block_step : scales.row_step) == 1) return {};
    const int64_t inner = scales.runs_along_k ? scales.blocks : scales.rows;
    const int64_t outer = scales.runs_along_k ? scales.rows : scales.blocks;
    void* created = nullptr;
    check(create_transform_(&created, hip::kFloat), "describe a transpose");
    const std::shared_ptr<void> descriptor(created, destroy_transform_);
    check(set_transform_(created, hip::kTransformTransA, &hip::kOpT, sizeof(int32_t)),
          "describe a transpose");
    const std::shared_ptr<void> source = make_layout(hip::kInt8, outer, inner, outer);
    const std::shared_ptr<void> target = make_layout(hip::kInt8, inner, outer, inner);
    return {inner * outer, [=, this](const uint8_t* from, uint8_t* to, void* stream) {
              const float alpha = 1;
              const float beta = 0;
              with_handle(device, stream, [&](void* handle) {
                check(transform_(handle, descriptor.get(), &alpha, from, source.get(), &beta,
                                 nullptr, nullptr, to, target.get(), stream),
                      "transpose scales");
              });
            }};
  }

 private:
  std::string status_name(int status) const override {
    if (static_cast<size_t>(status) >= hip::kStatusNames.size()) return concat("status ", status);
    return concat("HIPBLAS_STATUS_", hip::kStatusNames.at(status));
  }

  int (*create_transform_)(void** descriptor, int scale_type) = nullptr;
  int (*destroy_transform_)(void* descriptor) = nullptr;
  int (*set_transform_)(void* descriptor, int attribute, const void* value, size_t bytes) = nullptr;
  int (*transform_)(void* handle, void* descriptor, const void* alpha, const void* a,
                    void* a_layout, const void* beta, const void* b, void* b_layout, void* c,
                    void* c_layout, void* stream) = nullptr;
};

}  // namespace

const Library& hipblaslt() {
  static const Library* const library = new Hipblaslt();
  return *library;
}

}  // namespace blockscale::lt
