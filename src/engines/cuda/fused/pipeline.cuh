// The product kernel's shared memory: a ring of stages that the loading warps fill and the summing
// warps empty. All that the summing warps know of the schedule comes to them as jobs.
#pragma once

#include "engines/cuda/fused/tiles.cuh"

namespace blockscale::cuda::fused {

// Consecutive stages of one tile.
struct Job {
  Place place;
  int first_stage;
  int stages;  // 0 ends the kernel.
  bool ends_work;
  bool is_short;  // The second half of its last stage lies past K.
  bool adds;      // To what the job before it stored.
  bool takes_bias;
  Destination destination;
  Suspects* suspects;
  // Of the batch's first weight.
  const uint8_t* scales;
  const float* global_scales;
  // Of the tile's first weight and token: from the start of the buffer, and that in whole rows.
  int64_t weight_byte;
  int64_t token_element;
  int weight_row;
  int token_row;
};

struct Control {
  // Loads run at most a ring ahead of a job's last stage, and the job is read a while longer.
  static constexpr int kJobs = kMostRingSize + 2;

  std::array<Barrier, kMostRingSize> full;
  std::array<Barrier, kMostRingSize> empty;
  std::array<Barrier, kJobs> planned;
  std::array<Job, kJobs> jobs;
};
static_assert(sizeof(Control) <= kControlBytes);

// Where things lie in a stage. Rows of weights and tokens are swizzled as the copy engine does it.
template <int kBits, int kRows>
struct StageLayout {
  static constexpr int kRowBytes = stage_row_bytes(kBits);
  static constexpr int kScales = kRows * kRowBytes;
  // Within a weight's scales, of the first and last stages of a job.
  static constexpr int kGlobalScale = kScaleRowBytes - 4;
  // Two halves of K, each as rows of 128 bytes.
  static constexpr int kTokens = kScales + kRows * kScaleRowBytes;

  BLOCKSCALE_DEVICE static uint32_t weight_offset(uint32_t row, uint32_t byte) {
    return row * kRowBytes + (byte ^ (kBits == 4 ? row / 2 % 4 : row % 8) * 16);
  }
  BLOCKSCALE_DEVICE static uint32_t token_offset(uint32_t row, uint32_t byte) {
    return row * 128 + (byte ^ row % 8 * 16);
  }
};

// A place in the ring of stages, and in that of jobs.
class Cursor {
 public:
  BLOCKSCALE_DEVICE Cursor(uint8_t* memory, const Tiling& tiling, Flavour flavour, int bits)
      : memory_(memory),
        size_(tiling.ring_size),
        stage_bytes_(stage_bytes(flavour, bits, tiling.tokens)),
        stage_(ring()) {}

  BLOCKSCALE_DEVICE uint8_t* ring() const { return memory_ + kControlBytes; }
  BLOCKSCALE_DEVICE uint8_t* group_table() const { return ring() + size_ * stage_bytes_; }

  BLOCKSCALE_DEVICE uint8_t* stage() const { return stage_; }
  BLOCKSCALE_DEVICE Barrier& full() const { return control().full[slot_]; }
  BLOCKSCALE_DEVICE Barrier& empty() const { return control().empty[slot_]; }
  BLOCKSCALE_DEVICE void wait_until_full() const { full().wait(parity_); }
  BLOCKSCALE_DEVICE void wait_until_empty() const { empty().wait(parity_ ^ 1); }
  BLOCKSCALE_DEVICE void advance() {
    const bool wraps = ++slot_ == size_;
    stage_ = wraps ? ring() : stage_ + stage_bytes_;
    slot_ = wraps ? 0 : slot_;
    parity_ ^= wraps;
  }

  BLOCKSCALE_DEVICE Job& job() const { return control().jobs[jobs_ % Control::kJobs]; }
  BLOCKSCALE_DEVICE Barrier& planned() const { return control().planned[jobs_ % Control::kJobs]; }
  BLOCKSCALE_DEVICE void wait_until_planned() const { planned().wait(jobs_ / Control::kJobs % 2); }
  BLOCKSCALE_DEVICE void next_job() { ++jobs_; }

 private:
  BLOCKSCALE_DEVICE Control& control() const { return *reinterpret_cast<Control*>(memory_); }

  uint8_t* memory_;
  uint32_t size_;
  uint32_t stage_bytes_;
  uint8_t* stage_;
  uint32_t slot_ = 0;
  uint32_t parity_ = 0;
  uint32_t jobs_ = 0;
};

// A thread's sums. For each 8 tokens: two with its first weight, and two with its second.
template <Flavour kFlavour>
using TileSums = std::array<float, std::max(most_tokens(kFlavour), 128) / 2>;

// Of the weights that this block has, within a tile.
template <Flavour kFlavour>
BLOCKSCALE_DEVICE int first_weight() {
  return static_cast<int>(blockIdx.x % cluster_size(kFlavour)) * block_weights(kFlavour);
}

// Weights past the tile repeat its last one's scales, which keeps them off the slow paths.
BLOCKSCALE_DEVICE int clamped_weight(const Place& place, int weight) {
  return place.weight + min(weight, place.weights - 1);
}

BLOCKSCALE_DEVICE const uint8_t* scales_of(const Product& p, const Job& job, int weight) {
  return job.scales + (clamped_weight(job.place, weight) >> p.scale_row_shift) * p.scale_pitch;
}

}  // namespace blockscale::cuda::fused
