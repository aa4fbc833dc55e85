// Copies bytes that lie in aligned fours between any two layouts, as swizzled scales need.
#include "engines/cuda/convert/launchers.hpp"
#include "engines/cuda/kernels/chunk.cuh"

namespace blockscale::cuda::convert {
namespace {

__global__ void __launch_bounds__(kThreads) copy_words(const __grid_constant__ WordCopy copy) {
  uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  int64_t from = 0;
  int64_t to = 0;
#pragma unroll 1
  for (int axis = copy.words.rank - 1; axis >= 0; --axis) {
    const auto extent = static_cast<uint32_t>(copy.words.dims[axis]);
    from += index % extent * copy.from.stride[axis];
    to += index % extent * copy.to.stride[axis];
    index /= extent;
  }
  follow_previous_kernel();
  if (index == 0) {
    *reinterpret_cast<uint32_t*>(copy.to.base + to) =
        *reinterpret_cast<const uint32_t*>(copy.from.base + from);
  }
}

}  // namespace

bool can_overlap_copies() { return cuda::can_overlap(copy_words); }

void launch(const WordCopy& copy, bool overlaps, cudaStream_t stream) {
  Launch{stream, overlaps, static_cast<unsigned>(ceil_div(copy.words.volume(), kThreads)),
         kThreads}(copy_words, copy);
}

}  // namespace blockscale::cuda::convert
