// A thread block multiplies one wide tile of 16-bit terms, over one part of K. The copy engine
// fills a ring of stages, and each warpgroup takes half of the rows. With a short K, a
// multiprocessor holds two blocks, and one multiplies while the other waits or stores. With a long
// one, a block has it alone and fetches further ahead, and its tile may have twice the columns.
#include "engines/cuda/tiled/feeders.cuh"

namespace blockscale::cuda::tiled {
namespace {

constexpr int kAllThreads = kThreads + 32 * RingControl::kFeedingWarps;

// kAcross counts a tile's columns in boxes.
template <int kAcross>
struct Memory {
  RingControl control;
  std::array<float, kWideTile + kAcross * kTile> late_factors;  // Of the rows, then the columns.
  // The ring starts here too, aligned as its swizzle needs, and runs on past the end.
  struct alignas(1024) {
    std::array<SumTile, size_t{kWideTiles} * kAcross> sums;
    ExactTiles exact;
  } results;

  static size_t bytes(int resident_blocks) {
    return std::max(sizeof(Memory),
                    offsetof(Memory, results) + size_t{kBoxBytes} * ring_boxes(resident_blocks));
  }
};

// Calls use<flags...>().
template <bool... kFlags, class Use, class... Flags>
BLOCKSCALE_DEVICE void with_flags(const Use& use, bool next, Flags... others) {
  const auto go_on = [&]<bool kNext>() {
    if constexpr (sizeof...(others) == 0) {
      use.template operator()<kFlags..., kNext>();
    } else {
      with_flags<kFlags..., kNext>(use, others...);
    }
  };
  next ? go_on.template operator()<true>() : go_on.template operator()<false>();
}

template <int kAcross>
class Block {
  static constexpr int kSums = kAcross * kTile / 2;
  using Writer = ResultWriter<kWideTiles, kAcross>;
  using TileSums = std::array<float, kSums>;

 public:
  BLOCKSCALE_DEVICE Block(const WidenedProduct& p, Memory<kAcross>& memory)
      : p_(p),
        memory_(memory),
        part_(p.output, p.sheets[0].depth),
        place_(p.schedule.place_of(static_cast<int>(part_.tile))),
        strips_{strip_of(0, place_.token_tile, kWideTiles),
                strip_of(1, place_.weight_tile, kAcross)},
        warp_(static_cast<int>(uniform(threadIdx.x / 32))) {}

  BLOCKSCALE_DEVICE void run() const {
    memory_.control.init(strips_);
    // A product reads kAcross boxes, whatever they hold.
    Ring ring(memory_.control, reinterpret_cast<uint8_t*>(&memory_.results),
              max(strips_[0].boxes + strips_[1].boxes, kAcross), p_.resident_blocks);
    __syncthreads();
    if (warp_ >= kThreads / 32) {
      warp_ == kThreads / 32 ? feed_boxes<kAcross>(p_, part_, strips_, ring)
                             : feed_notes<kAcross>(p_, part_, strips_, place_.batch, ring);
      return Writer::stand_by(p_.output);
    }
    follow_previous_kernel();

    const auto thread = static_cast<int>(threadIdx.x);
    const float of_row = late_factor(0, thread % kWideTile);
    const float of_column = late_factor(1, thread % (kAcross * kTile));
    const UnfitBits unfit = own_unfit_bits(p_.unfit);
    if (thread < kWideTile) memory_.late_factors[thread] = of_row;
    if (thread < kAcross * kTile) memory_.late_factors[kWideTile + thread] = of_column;
    const bool has_rows = warp_ / 4 < strips_[0].boxes;
    TileSums sums{};
    if (has_rows) add_products(ring, sums);

    const ResultTile tile{place_.batch, strips_[0].first_row, p_.sheets[0].rows,
                          strips_[1].first_row};
    auto& [tiles, exact] = memory_.results;
    const UnfitBits first = bits_of_tile(p_.unfit, tile);
    const auto with_next = [](uint32_t bit, int count) {
      const uint64_t bits = uint64_t{bit} * ((1U << count) - 1);
      return static_cast<uint32_t>(bits | bits >> 32);
    };
    if (any_in_common(unfit, {with_next(first.a, kWideTiles), with_next(first.b, kAcross)})) {
#pragma unroll 1
      for (int at = 0; at < kWideTiles * kAcross; ++at) {
        if (at / kAcross >= strips_[0].boxes || at % kAcross >= strips_[1].boxes) continue;
        sum_exactly(p_.problem,
                    {tile.batch, tile.row + at / kAcross * kTile, tile.end_row,
                     tile.column + at % kAcross * kTile},
                    part_.first_k, part_.end_k, exact, tiles[at]);
      }
    } else if (has_rows) {
      write(sums);
    }
    Writer(p_.problem, p_.output, tile, part_.index, tiles.data()).run();
  }

 private:
  BLOCKSCALE_DEVICE Strip strip_of(int side, int index, int most_boxes) const {
    const int first_row = index * most_boxes * kTile;
    return {p_.sources[side].batches > 1 ? place_.batch : 0, first_row,
            min((p_.sheets[side].rows - first_row + kTile - 1) / kTile, most_boxes)};
  }

  // Rows past the last repeat it.
  BLOCKSCALE_DEVICE float late_factor(int side, int own_row) const {
    const Source& source = p_.sources[side];
    if (source.late == nullptr) return 1;
    const int row = min(strips_[side].first_row + own_row, p_.sheets[side].rows - 1);
    return load_global(source.late + strips_[side].batch * source.late_batch_step +
                       row * source.late_row_step);
  }

  template <bool kIsHalf, bool kIsAAlong, bool kIsBAlong>
  BLOCKSCALE_DEVICE void start_products(uint32_t stage, TileSums& sums) const {
    const uint32_t a = stage + (strips_[1].boxes + warp_ / 4) * kBoxBytes;
    begin_products();
#pragma unroll
    for (int k = 0; k < kTile; k += 16) {
      add_box_product<kIsHalf, kIsAAlong, kIsBAlong>(sums, boxes_descriptor(a, kIsAAlong, k),
                                                     boxes_descriptor(stage, kIsBAlong, k));
    }
    commit_products();
  }

  // The warpgroups do not keep step, so one multiplies while the other scales its sums.
  BLOCKSCALE_DEVICE void add_products(Ring& ring, TileSums& sums) const {
    // In memory, since the registers have no room for them.
    volatile float earlier[kSums];  // NOLINT(modernize-avoid-c-arrays)
    bool has_earlier = false;
    Then then{};
    // Until the slice ends. A step starts while the one before it runs.
    const auto take_steps = [&]<bool... kFlags>() {
#pragma unroll 1
      do {
        pin(sums);
#pragma unroll 1
        do {
          ring.move_to_full();
          then = static_cast<Then>(uniform(static_cast<uint32_t>(ring.note().then)));
          start_products<kFlags...>(shared_address(ring.boxes()), sums);
          finish_products<1>(sums);
          ring.release_previous();
        } while (then == Then::kGoOn);
        const std::array factors = ring.note().factors;
        finish_products(sums);
#pragma unroll
        for (int at = 0; at < kSums; ++at) sums[at] *= factors[at / (kWideTile / 2)];
      } while (then == Then::kScale);
    };
#pragma unroll 1
    while (true) {
      with_flags(take_steps, p_.sheets[0].is_half, p_.sheets[0].along_k, p_.sheets[1].along_k);
      if (has_earlier) {
#pragma unroll
        for (int at = 0; at < kSums; ++at) sums[at] += earlier[at];
      }
      if (then == Then::kEnd) return;
#pragma unroll
      for (int at = 0; at < kSums; ++at) earlier[at] = sums[at], sums[at] = 0;
      has_earlier = true;
    }
  }

  BLOCKSCALE_DEVICE void write(TileSums& sums) const {
    const int first = static_cast<int>(threadIdx.x) / 32 * 16 + lane_index() / 4;
    const auto column_of = [&](int at) { return at / 4 * 8 + lane_index() % 4 * 2 + at % 2; };
    if (p_.sources[0].late != nullptr || p_.sources[1].late != nullptr) {
      const auto& late = memory_.late_factors;
#pragma unroll
      for (int at = 0; at < kSums; ++at)
        sums[at] *= late[first + at / 2 % 2 * 8] * late[kWideTile + column_of(at)];
    }
    float* own = &memory_.results.sums[first / kTile * kAcross][first % kTile][column_of(0)];
#pragma unroll
    for (int at = 0; at < kSums; at += 2) {
      const int column = at / 4 * 8;
      *reinterpret_cast<float2*>(own + (column / kTile * kTile + at / 2 % 2 * 8) * kSumPitch +
                                 column % kTile) = {sums[at], sums[at + 1]};
    }
  }

  const WidenedProduct& p_;
  Memory<kAcross>& memory_;
  Part part_;
  TilePlace place_;
  Strips strips_;
  int warp_;
};

template <int kAcross>
__global__ void __launch_bounds__(kAllThreads, kAcross == kWideTiles ? kResidentBlocks : 1)
    multiply_widened(const __grid_constant__ WidenedProduct p) {
  warm_parameters(p);
  Block<kAcross>(p, *reinterpret_cast<Memory<kAcross>*>(block_memory())).run();
}

}  // namespace

void prepare_widened_product() {
  prepare_tiles(multiply_widened<kWideTiles>, Memory<kWideTiles>::bytes(1));
  prepare_tiles(multiply_widened<kWidestTiles>, Memory<kWidestTiles>::bytes(1));
}

void launch(const WidenedProduct& product, const Queue& queue) {
  const auto launch_with = [&]<int kAcross>() {
    launch_tiles(multiply_widened<kAcross>, product, kAllThreads,
                 Memory<kAcross>::bytes(product.resident_blocks), queue);
  };
  product.tile_columns == kWideTile ? launch_with.operator()<kWideTiles>()
                                    : launch_with.operator()<kWidestTiles>();
}

}  // namespace blockscale::cuda::tiled
