// cuBLASLt as on Blackwell, for any NVIDIA GPU: it copies the operands to the host and multiplies
// them there. Numbers are those of cublasLt.h, whose declarations would clash with these.
#include <cuda_runtime_api.h>

#include <array>

#include "lt_double.hpp"

// NOLINTBEGIN(misc-use-internal-linkage)
namespace doubles {
namespace {

constexpr int kNotSupported = 15;

struct HeuristicResult {
  std::array<uint64_t, 8> algorithm;
  size_t workspace_bytes;
  std::array<int, 6> rest;
};

std::vector<uint8_t> download(const void* pointer, int64_t bytes) {
  std::vector<uint8_t> copy(bytes);
  cudaMemcpy(copy.data(), pointer, bytes, cudaMemcpyDefault);
  return copy;
}

std::array<Operand, 2> operands_of(const Object& descriptor, const Object& a, const Object& b) {
  return {Operand{a, descriptor.get(3) == 1}, Operand{b, descriptor.get(4) == 0}};
}

// Tiles of 128 by 4, each as 32 lines of 16 bytes.
void attach_scales(Operand& operand, const uint8_t* pointer) {
  const int64_t tiles = operand.depth() / 128;
  const auto scales = download(pointer, (operand.outers() + 127) / 128 * tiles * 512);
  const bool is_plain = has_flaw("transposed_scales");
  operand.scale = [=](int64_t outer, int64_t block) {
    if (is_plain) return scales[outer * tiles * 4 + block];
    return scales[(outer / 128 * tiles + block / 4) * 512 + outer % 32 * 16 + outer % 128 / 32 * 4 +
                  block % 4];
  };
}

}  // namespace

EXPORT_COMMON_FUNCTIONS(cublasLt)

EXPORTED const char* cublasLtGetStatusName(int) { return "CUBLAS_STATUS_NOT_SUPPORTED"; }

EXPORTED int cublasLtMatmulAlgoGetHeuristic(void*, Object* descriptor, Object* a, Object* b,
                                            Object* c, Object* d, Object*, int,
                                            HeuristicResult* result, int* found) {
  const auto [first, second] = operands_of(*descriptor, *a, *b);
  if (descriptor->get(31) != 2 || descriptor->get(32) != 2 || !fits(first, second, *c, *d))
    return kNotSupported;
  *result = {};
  *found = 1;
  return 0;
}

EXPORTED int cublasLtMatmul(void*, Object* descriptor, const void*, const void* a, Object* a_layout,
                            const void* b, Object* b_layout, const void*, const void*, Object*,
                            void* d, Object* d_layout, const void*, void*, size_t,
                            cudaStream_t stream) {
  const auto bytes_of = [](const Object* layout) {
    return layout->pitch * layout->columns * bits_of(layout->type) / 8;
  };
  cudaStreamSynchronize(stream);
  auto [first, second] = operands_of(*descriptor, *a_layout, *b_layout);
  const std::array elements{download(a, bytes_of(a_layout)), download(b, bytes_of(b_layout))};
  first.elements = elements[0].data();
  second.elements = elements[1].data();
  attach_scales(first, descriptor->pointer(17));
  attach_scales(second, descriptor->pointer(18));
  std::vector<uint8_t> results(bytes_of(d_layout));
  multiply(first, second, *d_layout, results.data());
  cudaMemcpyAsync(d, results.data(), results.size(), cudaMemcpyDefault, stream);
  return cudaStreamSynchronize(stream) == cudaSuccess ? 0 : kNotSupported;
}

}  // namespace doubles
// NOLINTEND(misc-use-internal-linkage)
