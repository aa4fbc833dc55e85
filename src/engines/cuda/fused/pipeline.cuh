// The product kernel's shared memory: a ring of stages that the loading warps fill and the summing
// warps empty. All that the summing warps know of the schedule comes to them as jobs.
#pragma once

#include "engines/cuda/fused/stage.cuh"

namespace blockscale::cuda::fused {

// Consecutive stages of one tile.
struct Job : Source {
  int first_stage;
  int stages;         // 0 ends the kernel.
  bool is_whole : 1;  // No other cluster shares its tile.
  bool ends_work : 1;
  bool is_short;  // The second half of its last stage lies past K.
  bool adds;      // To what the job before it stored.
  bool takes_bias;
  int share;  // Its place among the suspects.
  Destination destination;
};

struct Control {
  // Jobs are planned this many at a time. Loads run at most a ring ahead of a job's last stage, and
  // the job is read a while longer.
  static constexpr int kPlannedAtOnce = 8;
  static constexpr int kJobs = 16;
  static_assert(kJobs >= kPlannedAtOnce + kMostRingSize + 1);

  std::array<Barrier, kMostRingSize> full;
  std::array<Barrier, kMostRingSize> empty;
  std::array<Barrier, kJobs> planned;
  std::array<Job, kJobs> jobs;
};
static_assert(sizeof(Control) <= kControlBytes);

// A place in the ring of stages, and in that of jobs.
class Cursor {
 public:
  BLOCKSCALE_DEVICE Cursor(uint8_t* memory, const Tiling& tiling)
      : memory_(memory),
        size_(tiling.ring_size),
        stage_bytes_(tiling.stage_bytes),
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

  BLOCKSCALE_DEVICE Job& job(uint32_t ahead = 0) const {
    return control().jobs[(jobs_ + ahead) % Control::kJobs];
  }
  BLOCKSCALE_DEVICE Barrier& planned(uint32_t ahead = 0) const {
    return control().planned[(jobs_ + ahead) % Control::kJobs];
  }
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

}  // namespace blockscale::cuda::fused
