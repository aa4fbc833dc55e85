// Copies scales between layouts.
#include "engines/cuda/convert/launchers.hpp"
#include "engines/cuda/kernels/chunk.cuh"
#include "format/swizzle.hpp"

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

__global__ void __launch_bounds__(kThreads)
    swizzle_scales(const __grid_constant__ ScaleSwizzle job) {
  const int64_t tiles = job.columns / kSwizzleColumns;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = quotient(index, tiles);
  const int64_t column = (index - row * tiles) * kSwizzleColumns;
  if (row >= round_up(job.rows, kSwizzleRows)) return;
  uint32_t word = 0;
  for (int at = 0; at < kSwizzleColumns && row < job.rows; ++at)
    word |= uint32_t{job.from[row * job.row_step + (column + at) * job.column_step]} << 8 * at;
  *reinterpret_cast<uint32_t*>(job.to + swizzled_offset(row, column, tiles)) = word;
}

}  // namespace

void launch(const ScaleSwizzle& job, cudaStream_t stream) {
  const int64_t words = round_up(job.rows, kSwizzleRows) * (job.columns / kSwizzleColumns);
  Launch{stream, false, static_cast<unsigned>(ceil_div(words, kThreads)), kThreads}(swizzle_scales,
                                                                                    job);
}

bool can_overlap_copies() { return cuda::can_overlap(copy_words); }

void launch(const WordCopy& copy, bool overlaps, cudaStream_t stream) {
  Launch{stream, overlaps, static_cast<unsigned>(ceil_div(copy.words.volume(), kThreads)),
         kThreads}(copy_words, copy);
}

}  // namespace blockscale::cuda::convert
