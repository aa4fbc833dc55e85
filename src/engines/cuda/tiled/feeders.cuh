// The two warps that fill the widened kernel's ring. Whatever they work out, the tensor cores need
// not wait for.
#pragma once

#include "engines/cuda/tiled/results.cuh"
#include "engines/cuda/tiled/ring.cuh"

namespace blockscale::cuda::tiled {

// Tensor cores truncate as they add. So within each slice of K the smallest products of terms come
// first, and slices are added with rounding.
class Cursor {
 public:
  BLOCKSCALE_DEVICE Cursor(const WidenedProduct& p, const Part& part) : p_(p), end_k_(part.end_k) {
    start_slice(part.first_k);
  }

  BLOCKSCALE_DEVICE bool is_done() const { return k_ >= end_k_; }
  BLOCKSCALE_DEVICE int k() const { return k_; }
  BLOCKSCALE_DEVICE int product() const { return product_; }

  // Returns whether it has left a slice.
  BLOCKSCALE_DEVICE bool advance() {
    k_ += kTile;
    if (k_ < min(first_k_ + p_.slice_depth, end_k_)) return false;
    if (++product_ < p_.products) {
      k_ = first_k_;
      return false;
    }
    start_slice(k_);
    return true;
  }

 private:
  BLOCKSCALE_DEVICE void start_slice(int k) { first_k_ = k_ = k, product_ = 0; }

  const WidenedProduct& p_;
  int end_k_;
  int first_k_;
  int k_;
  int product_;
};

// An operand's boxes for each step.
template <int kMostBoxes>
class StripLoader {
 public:
  BLOCKSCALE_DEVICE StripLoader(const WidenedProduct& p, int side, const Strip& strip)
      : source_(p.sources[side]),
        maps_(p.maps[side]),
        strip_(strip),
        along_k_(p.sheets[side].along_k),
        whole_boxes_(min((p.sheets[side].rows - strip.first_row) / kTile, strip.boxes)) {
    if (lane_index() == 0) {
      if (whole_boxes_ > 0) prefetch_map(maps_[0]);
      if (whole_boxes_ < strip.boxes) prefetch_map(maps_[1]);
    }
  }

  BLOCKSCALE_DEVICE int bytes() const {
    return whole_boxes_ * kBoxBytes +
           (strip_.boxes - whole_boxes_) * source_.last_box_lines * (kBoxBytes / kTile);
  }

  BLOCKSCALE_DEVICE void load(const Cursor& step, uint8_t* to, Barrier& full) const {
    const int term = static_cast<int>(source_.terms >> 4 * step.product() & 15);
    const auto load_one = [&](const CUtensorMap& map, int box) {
      const int row = strip_.first_row + box * kTile;
      load_box(to + box * kBoxBytes, map, along_k_ ? step.k() : row, along_k_ ? row : step.k(),
               term * source_.batches + strip_.batch, full, ordinary_policy());
    };
#pragma unroll
    for (int box = 0; box < kMostBoxes && box < whole_boxes_; ++box) load_one(maps_[0], box);
    if (whole_boxes_ < strip_.boxes) load_one(maps_[1], whole_boxes_);
  }

 private:
  const Source& source_;
  const std::array<CUtensorMap, 2>& maps_;
  Strip strip_;
  bool along_k_;
  int whole_boxes_;
};

template <int kAcross>
BLOCKSCALE_DEVICE void feed_boxes(const WidenedProduct& p, const Part& part, const Strips& strips,
                                  Ring& ring) {
  const StripLoader<kWideTiles> a(p, 0, strips[0]);
  const StripLoader<kAcross> b(p, 1, strips[1]);
  const int bytes = a.bytes() + b.bytes();
  follow_previous_kernel();
#pragma unroll 1
  for (Cursor step(p, part); !step.is_done(); step.advance()) {
    ring.move_to_empty();
    if (is_chosen_lane()) {
      ring.full().arrive_expecting(bytes);
      b.load(step, ring.boxes(), ring.full());
      a.load(step, ring.boxes() + strips[1].boxes * kBoxBytes, ring.full());
    }
  }
}

// A row's deferred scales, or ones.
class DeferredScales {
 public:
  BLOCKSCALE_DEVICE DeferredScales(const WidenedProduct& p, int side, int batch, int row)
      : axis_(p.sheets[side].scale.k) {
    const Sheet& sheet = p.sheets[side];
    if (!sheet.defers_scales) return;
    const View& view = side == 0 ? p.problem.a.scale : p.problem.b.scale;
    first_ = reinterpret_cast<const float*>(sheet.scale.base) +
             batch_origin(view, p.problem.shape, batch) +
             sheet.scale.rows.offset(min(row, sheet.rows - 1));
  }

  BLOCKSCALE_DEVICE float at(int k) const {
    return first_ == nullptr ? 1 : load_global(first_ + axis_.offset(k));
  }

 private:
  SheetAxis axis_;
  const float* first_ = nullptr;
};

// The sums count in units of the scales' deferred fractions. A lane has one of the note's factors.
template <int kAcross>
BLOCKSCALE_DEVICE void feed_notes(const WidenedProduct& p, const Part& part, const Strips& strips,
                                  int batch, Ring& ring) {
  const int span = lane_index() % (kAcross / kWideTiles);
  const DeferredScales a(p, 0, batch, strips[0].first_row);
  const DeferredScales b(p, 1, batch, strips[1].first_row + span * kWideTile);
  const auto unit_of = [](float2 scales) {
    return split_global(scales.x).late * split_global(scales.y).late;
  };
  Cursor step(p, part);
  follow_previous_kernel();
  float2 scales{a.at(step.k()), b.at(step.k())};
  float unit = unit_of(scales);
#pragma unroll 1
  while (!step.is_done()) {
    const bool ends_slice = step.advance();
    Then then = step.is_done() ? Then::kEnd : (ends_slice ? Then::kEndSlice : Then::kGoOn);
    const float2 next = step.is_done() ? scales : float2{a.at(step.k()), b.at(step.k())};
    float factor = unit;
    if (__any_sync(kWholeWarp, next.x != scales.x || next.y != scales.y) != 0) {
      scales = next;
      unit = unit_of(scales);
      if (!ends_slice) factor /= unit, then = Then::kScale;
    }
    ring.move_to_empty();
    if (lane_index() == span) ring.note().factors[span] = factor;
    __syncwarp();
    if (lane_index() == 0) {
      ring.note().then = then;
      ring.full().arrive();
    }
  }
}

}  // namespace blockscale::cuda::tiled
