#include "engines/cuda/tensor_map.hpp"

#include <array>

#include "base/failure.hpp"
#include "engines/cuda/driver.hpp"

namespace blockscale::cuda {
namespace {

// Through the runtime, so that nothing links to the driver's library.
auto* encoder() {
  static auto* const function = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                           cudaEnableDefault),
          "find the driver's tensor maps");
    if (found == nullptr) fail(ErrorCode::CUDA_API_FAILED, "the driver has no tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  return function;
}

}  // namespace

CUtensorMap make_tensor_map(void* base, int element_bytes, std::initializer_list<MapAxis> axes,
                            CUtensorMapL2promotion promotion) {
  std::array<cuuint64_t, 3> extents{};
  std::array<cuuint64_t, 3> strides{};
  std::array<cuuint32_t, 3> box{};
  constexpr std::array<cuuint32_t, 3> kEveryElement{1, 1, 1};
  cuuint32_t rank = 0;
  for (const MapAxis& axis : axes) {
    extents.at(rank) = axis.extent;
    strides.at(rank) = axis.stride * element_bytes;
    box.at(rank++) = axis.box;
  }
  CUtensorMap map{};
  const CUresult status = encoder()(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      rank, base, extents.data(), &strides[1], box.data(), kEveryElement.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      box[0] * element_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
      promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    fail(ErrorCode::CUDA_API_FAILED, "the driver refused a tensor map, with status ", status);
  return map;
}

}  // namespace blockscale::cuda
