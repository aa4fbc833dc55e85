// The widened kernel's stages in shared memory. Each holds one step along K: b's boxes, then a's.
#pragma once

#include "engines/cuda/tiled/boxes.cuh"
#include "engines/cuda/tiled/launchers.hpp"

namespace blockscale::cuda::tiled {

// By the thread blocks that a multiprocessor holds.
constexpr int ring_boxes(int resident_blocks) { return resident_blocks == 1 ? 27 : 12; }

// A tile's rows of one operand.
struct Strip {
  int batch;
  int first_row;
  int boxes;
};
using Strips = std::array<Strip, 2>;

// What follows a step. With any but the first, the sums are multiplied by the note's factors.
enum class Then : uint8_t { kGoOn, kScale, kEndSlice, kEnd };

struct alignas(16) Note {
  std::array<float, kWidestTiles / kWideTiles> factors;  // For each kWideTile of the columns.
  Then then;
};

struct RingControl {
  static constexpr int kMostStages = ring_boxes(1) / 2;
  static constexpr int kFeedingWarps = 2;

  std::array<Barrier, kMostStages> full;
  std::array<Barrier, kMostStages> empty;
  std::array<Note, kMostStages> notes;

  // By the thread block, which must then meet.
  BLOCKSCALE_DEVICE void init(const Strips& strips) {
    if (threadIdx.x >= kMostStages) return;
    full[threadIdx.x].init(kFeedingWarps);
    empty[threadIdx.x].init(4 * strips[0].boxes);
  }
};

// One warp's place in the ring.
class Ring {
 public:
  BLOCKSCALE_DEVICE Ring(RingControl& control, uint8_t* first, int stage_boxes, int resident_blocks)
      : control_(control),
        first_(first),
        stage_bytes_(stage_boxes * kBoxBytes),
        stages_(ring_boxes(resident_blocks) / stage_boxes) {}

  BLOCKSCALE_DEVICE uint8_t* boxes() const { return first_ + stage_ * stage_bytes_; }
  BLOCKSCALE_DEVICE Barrier& full() const { return control_.full[stage_]; }
  BLOCKSCALE_DEVICE Note& note() const { return control_.notes[stage_]; }

  BLOCKSCALE_DEVICE void move_to_empty() {
    advance();
    control_.empty[stage_].wait(parity_ ^ 1);
    __syncwarp();
  }

  BLOCKSCALE_DEVICE void move_to_full() {
    advance();
    full().wait(parity_);
    __syncwarp();
  }

  // By each warp that has rows, when its products with that stage have ended.
  BLOCKSCALE_DEVICE void release_previous() const {
    if (previous_ >= 0 && lane_index() == 0) control_.empty[previous_].arrive();
    __syncwarp();
  }

 private:
  BLOCKSCALE_DEVICE void advance() {
    previous_ = stage_;
    if (++stage_ == stages_) stage_ = 0, parity_ ^= 1;
  }

  RingControl& control_;
  uint8_t* first_;
  int stage_bytes_;
  int stages_;
  int stage_ = -1;
  int previous_ = -1;
  uint32_t parity_ = 0;
};

}  // namespace blockscale::cuda::tiled
