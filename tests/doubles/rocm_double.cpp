// The HIP runtime and hipBLASLt of a machine with two gfx950 GPUs, whose memory is the host's. It
// holds callers to hipBLASLt's documented limits, but takes all four layouts, as that chip does.
#include <algorithm>
#include <array>

#include "lt_double.hpp"

// NOLINTBEGIN(misc-use-internal-linkage)
namespace doubles {
namespace {

constexpr int kInvalidValue = 3;
constexpr int kNotSupported = 7;
constexpr int kTransposed = 112;
constexpr size_t kWorkspaceBytes = 4000;
constexpr uint8_t kAlgorithm = 0x5a;

thread_local int current_device = 0;
thread_local int capture_mode = 0;

struct Stream {
  int device;
};

struct HeuristicResult {
  std::array<uint8_t, 24> algorithm;
  size_t workspace_bytes;
  std::array<int, 6> rest;
};

Operand operand_of(const Object& layout, bool is_k_inner, const uint8_t* elements,
                   const uint8_t* scales) {
  Operand operand{layout, is_k_inner, elements};
  const int64_t outers = operand.outers();
  const int64_t blocks = operand.depth() / 32;
  const bool is_tiled = has_flaw("tiled_scales");  // As gfx1250 reads them.
  const bool is_block_inner = is_k_inner != has_flaw("transposed_scales");
  operand.scale = [=](int64_t outer, int64_t block) {
    if (is_tiled) return scales[block / 4 * outers * 4 + outer * 4 + block % 4];
    return scales[is_block_inner ? outer * blocks + block : block * outers + outer];
  };
  return operand;
}

std::array<Operand, 2> operands_of(const Object& descriptor, const Object& a, const Object& b,
                                   const uint8_t* a_elements = nullptr,
                                   const uint8_t* b_elements = nullptr) {
  return {operand_of(a, descriptor.get(0) == kTransposed, a_elements, descriptor.pointer(5)),
          operand_of(b, descriptor.get(1) != kTransposed, b_elements, descriptor.pointer(6))};
}  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): it loses track of std::function.

int check_product(const Object& descriptor, const Object& a, const Object& b, const Object& c,
                  const Object& d) {
  for (const int operation : {0, 1}) {
    if (descriptor.get(operation) != 111 && descriptor.get(operation) != kTransposed)
      return kInvalidValue;
  }
  // FP32 throughout, no epilogue, and blocks of 32 on both sides.
  const bool is_mx = descriptor.type == 2 && descriptor.rows == kF32 && descriptor.get(2, 1) == 1 &&
                     descriptor.get(31) == 2 && descriptor.get(32) == 2;
  const auto [first, second] = operands_of(descriptor, a, b);
  return is_mx && fits(first, second, c, d) && !has_flaw("no_mx_units") ? 0 : kNotSupported;
}

// A handle serves one stream, on the current device.
bool can_launch(std::atomic<void*>* handle, Stream* stream) {
  void* first = nullptr;
  void* own = stream != nullptr ? static_cast<void*>(stream) : handle;
  return (handle->compare_exchange_strong(first, own) || first == own) &&
         (stream == nullptr || stream->device == current_device);
}

}  // namespace

EXPORTED int double_live_objects() { return live_objects; }

EXPORTED const char* hipGetErrorString(int) { return "an error of the double"; }
EXPORTED int hipGetLastError() { return 0; }
EXPORTED int hipGetDeviceCount(int* count) { return *count = 2, 0; }
EXPORTED int hipGetDevice(int* device) { return *device = current_device, 0; }
EXPORTED int hipSetDevice(int device) { return current_device = device, 0; }
EXPORTED int hipMalloc(void** pointer, size_t bytes) { return posix_memalign(pointer, 256, bytes); }
EXPORTED int hipFree(void* pointer) { return std::free(pointer), 0; }
EXPORTED int hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, Stream*) {
  return std::memcpy(to, from, bytes), kind == 4 ? 0 : 1;
}
EXPORTED int hipStreamCreateWithFlags(Stream** stream, unsigned) {
  return *stream = new Stream{current_device}, 0;
}
EXPORTED int hipStreamGetDevice(Stream* stream, int* device) { return *device = stream->device, 0; }
EXPORTED int hipStreamSynchronize(Stream*) { return 0; }
EXPORTED int hipThreadExchangeStreamCaptureMode(int* mode) {
  return std::swap(*mode, capture_mode), 0;
}

EXPORT_COMMON_FUNCTIONS(hipblasLt)
EXPORT_METHODS(hipblasLtMatrixTransformDesc)

EXPORTED int hipblasLtMatrixTransformDescCreate(Object** place, int scale_type) {
  return create(place, {scale_type});
}

EXPORTED int hipblasLtMatrixTransform(std::atomic<void*>* handle, Object* descriptor,
                                      const float* alpha, const uint8_t* a, Object* from,
                                      const float* beta, const void*, Object*, uint8_t* c,
                                      Object* to, Stream* stream) {
  if (!can_launch(handle, stream) || descriptor->get(2) != kTransposed || *alpha != 1 ||
      *beta != 0 || from->type != kI8 || to->type != kI8 || from->rows != to->columns ||
      from->columns != to->rows)
    return kInvalidValue;
  for (int64_t at = 0; at < to->rows * to->columns; ++at)
    c[at % to->rows + at / to->rows * to->pitch] = a[at / to->rows + at % to->rows * from->pitch];
  return 0;
}

EXPORTED int hipblasLtMatmulAlgoGetHeuristic(void*, Object* descriptor, Object* a, Object* b,
                                             Object* c, Object* d, Object* preference, int,
                                             HeuristicResult* result, int* found) {
  const int status = check_product(*descriptor, *a, *b, *c, *d);
  *found =
      status == 0 && preference->get(1) >= kWorkspaceBytes && preference->attributes.size() == 1
          ? 1
          : 0;
  *result = {{}, kWorkspaceBytes};
  result->algorithm.fill(kAlgorithm);
  return status;
}

EXPORTED int hipblasLtMatmul(std::atomic<void*>* handle, Object* descriptor, const float* alpha,
                             const uint8_t* a, Object* a_layout, const uint8_t* b, Object* b_layout,
                             const float* beta, const void*, Object* c_layout, uint8_t* d,
                             Object* d_layout, const uint8_t* algorithm, uint8_t* workspace,
                             size_t workspace_bytes, Stream* stream) {
  if (const int status = check_product(*descriptor, *a_layout, *b_layout, *c_layout, *d_layout))
    return status;
  if (!can_launch(handle, stream) || *alpha != 1 || *beta != 0 ||
      std::count(algorithm, algorithm + 24, kAlgorithm) != 24 ||
      workspace_bytes < kWorkspaceBytes || reinterpret_cast<uintptr_t>(workspace) % 16 != 0)
    return kInvalidValue;
  std::memset(workspace, 0xff, workspace_bytes);
  const auto [first, second] = operands_of(*descriptor, *a_layout, *b_layout, a, b);
  multiply(first, second, *d_layout, d);
  return 0;
}

}  // namespace doubles
// NOLINTEND(misc-use-internal-linkage)
