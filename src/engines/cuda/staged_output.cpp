#include "engines/cuda/staged_output.hpp"

#include "engines/cuda/driver.hpp"

namespace blockscale::cuda {

StagedOutput::StagedOutput(const Shape& shape, const View& output, int64_t run,
                           RegionPlanner& scratch)
    : bits_(type_info(output.type).bits) {
  bool owns_bytes =
      run % kChunk == 0 && shape.columns() % kChunk == 0 && output.stride[shape.rank - 1] == 1;
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (axis < shape.rank - 1) owns_bytes &= output.stride[axis] * bits_ % 8 == 0;
    (output.stride[axis] < 0 ? first_ : last_) += output.stride[axis] * (shape.dims[axis] - 1);
  }
  is_staged_ = bits_ < 8 && !owns_bytes;
  if (is_staged_) scratch_offset_ = scratch.reserve(last_ - first_ + 1);
}

uint8_t* StagedOutput::start(uint8_t* scratch, cudaStream_t stream) const {
  uint8_t* region = scratch + scratch_offset_;
  check(cudaMemsetAsync(region, kUnwritten, last_ - first_ + 1, stream), "clear scratch memory");
  return region - first_;
}

}  // namespace blockscale::cuda
