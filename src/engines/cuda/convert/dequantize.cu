#include "engines/cuda/convert/patch.cuh"
#include "format/scale_rules.hpp"

namespace blockscale::cuda::convert {
namespace {

// A piece lies within one block.
template <DataType kElement, Direction kDirection>
__global__ void __maxnreg__(kDirection == Direction::kAlong ? 64 : 96)
    dequantize(const __grid_constant__ Job job) {
  using enum DataType;
  constexpr bool kIsAlong = kDirection == Direction::kAlong;
  using OwnPatch = Patch<kIsAlong, kIsAlong ? kDequantizeAlongPatch : kAcrossPatch>;
  const OwnPatch patch(job);
  const View& scales = job.scale;
  follow_previous_kernel();
  std::array<uint32_t, OwnPatch::kPieces> scale_codes{};
#pragma unroll
  for (int piece = 0; piece < OwnPatch::kPieces; ++piece) {
    if (!patch.has(piece)) break;
    const int64_t offset = patch.scale_offset(piece);
    scale_codes[piece] = scales.type == FLOAT
                             ? reinterpret_cast<const uint32_t*>(scales.base)[offset]
                             : scales.base[offset];
  }
  typename OwnPatch::Values values;
  patch.template load<kElement, kDirection != Direction::kBothAcross>(job.codes, values);
#pragma unroll
  for (int piece = 0; piece < OwnPatch::kPieces; ++piece) {
    float scale = float_of(scale_codes[piece]);
    visit_type<FP8_E8M0, FP8_E4M3>(
        scales.type, [&]<DataType kScale>() { scale = value_of<kScale>(scale_codes[piece]); });
    const float global = patch.global(piece);
#pragma unroll
    for (float& value : values[piece]) value = dequantized(value, scale, global);
  }
  patch.store_values(values);
}

}  // namespace

Kernel dequantize_kernel(DataType element, Direction direction) {
  return kernel_for(direction, [&]<Direction kDirection>() {
    Kernel kernel = nullptr;
    visit_element_type(element,
                       [&]<DataType kElement>() { kernel = dequantize<kElement, kDirection>; });
    return kernel;
  });
}

}  // namespace blockscale::cuda::convert
