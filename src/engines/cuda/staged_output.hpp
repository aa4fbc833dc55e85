// A GPU has no stores narrower than a byte. Where threads would share the bytes of a 4-bit or 6-bit
// output, they write one code a byte into scratch memory, and a second kernel packs those.
#pragma once

#include "base/sizes.hpp"
#include "engines/cuda/kernels/launchers.hpp"

namespace blockscale::cuda {

class StagedOutput {
 public:
  StagedOutput() = default;
  // Threads write runs of `run` columns that start at multiples of it. Reserves what it needs.
  StagedOutput(const Shape& shape, const View& output, int64_t run, RegionPlanner& scratch);

  // Calls launch(bits), with `output` redirected meanwhile if it is staged.
  template <class Launch>
  void write(View& output, uint8_t* scratch, cudaStream_t stream, const Launch& launch) const {
    if (!is_staged_) {
      launch(bits_);
      return;
    }
    uint8_t* destination = output.base;
    output.base = start(scratch, stream);
    launch(8);
    launch_pack(output.base, first_, last_, destination, bits_, stream);
  }

 private:
  uint8_t* start(uint8_t* scratch, cudaStream_t stream) const;

  int bits_ = 8;
  bool is_staged_ = false;
  // The lowest and highest element offsets.
  int64_t first_ = 0;
  int64_t last_ = 0;
  int64_t scratch_offset_ = 0;
};

}  // namespace blockscale::cuda
