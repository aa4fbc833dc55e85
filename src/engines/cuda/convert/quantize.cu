// Quantize, and the search for a global scale. Each value is read once.
#include "engines/cuda/convert/patch.cuh"

namespace blockscale::cuda::convert {
namespace {

template <Direction kDirection>
using QuantizePatch = Patch<kDirection == Direction::kAlong,
                            kDirection == Direction::kAlong ? kQuantizeAlongPatch : kAcrossPatch>;

// An NVFP4 block is one piece. An MX block is the same piece of two neighbouring threads.
template <DataType kElement, DataType kScale, Direction kDirection>
__global__ void __maxnreg__(kDirection == Direction::kAlong ? 64 : 96)
    quantize(const __grid_constant__ Job job) {
  using OwnPatch = QuantizePatch<kDirection>;
  constexpr TypeInfo kInfo = type_info(kElement);
  constexpr bool kIsMx = kScale == DataType::FP8_E8M0;
  const OwnPatch patch(job);
  follow_previous_kernel();
  auto values = patch.load_values();
#pragma unroll
  for (int piece = 0; piece < OwnPatch::kPieces; ++piece) {
    uint32_t amax = largest_magnitude(values[piece]);
    if constexpr (kIsMx) amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, 1));
    const BlockScale scale =
        block_scale(kInfo, type_info(kScale), job.rule, amax, kIsMx ? 1 : patch.global(piece));
    if (patch.has(piece) && (!kIsMx || threadIdx.x % 2 == 0))
      job.scale.base[patch.scale_offset(piece)] = static_cast<uint8_t>(scale.code);
    apply_scale(scale, amax, values[piece]);
  }
  patch.template store<kInfo.bits, kDirection != Direction::kBothAcross>(
      job.codes, values, [](const auto& line) { return pack_codes<kElement>(line); });
}

template <Direction kDirection>
__global__ void __launch_bounds__(kPatchThreads) search(const __grid_constant__ Job job) {
  using OwnPatch = QuantizePatch<kDirection>;
  const OwnPatch patch(job);
  follow_previous_kernel();
  const auto values = patch.load_values();
  uint32_t largest = 0;
#pragma unroll
  for (int piece = 0; piece < OwnPatch::kPieces; ++piece) {
#pragma unroll
    for (const float value : values[piece]) largest = max(largest, finite_magnitude_bits(value));
    if (kDirection == Direction::kAlong && piece + 1 < OwnPatch::kPieces) continue;
    if (patch.has(kDirection == Direction::kAlong ? 0 : piece))
      raise_maximum(reinterpret_cast<uint32_t*>(patch.global_at(piece)), largest);
    largest = 0;
  }
}

}  // namespace

Kernel quantize_kernel(DataType element, DataType scale, Direction direction) {
  using enum DataType;
  return kernel_for(direction, [&]<Direction kDirection>() {
    Kernel kernel = quantize<FP4_E2M1, FP8_E4M3, kDirection>;
    if (scale == FP8_E8M0)
      visit_element_type(
          element, [&]<DataType kElement>() { kernel = quantize<kElement, FP8_E8M0, kDirection>; });
    return kernel;
  });
}

Kernel search_kernel(Direction direction) {
  return direction == Direction::kAlong ? search<Direction::kAlong>
                                        : search<Direction::kValuesAcross>;
}

bool can_overlap(Kernel kernel) { return cuda::can_overlap(kernel); }

void launch(Kernel kernel, const Job& job, bool overlaps, cudaStream_t stream) {
  Launch{stream, overlaps, job.blocks, job.threads}(kernel, job);
}

}  // namespace blockscale::cuda::convert
