// A thread block multiplies one wide tile of 16-bit terms, over one part of K. The copy engine
// fills a ring of stages, and each warpgroup takes half of the rows. With a short K, a
// multiprocessor holds two blocks, and one multiplies while the other waits or stores. With a long
// one, a block has it alone and fetches further ahead.
#include "engines/cuda/kernels/wgmma.cuh"
#include "engines/cuda/tiled/results.cuh"

namespace blockscale::cuda::tiled {
namespace {

constexpr int kBoxBytes = kTile * kTile * 2;
constexpr int kSums = std::tuple_size_v<Sums>;

// By the thread blocks that a multiprocessor holds.
constexpr int ring_boxes(int resident_blocks) { return resident_blocks == 1 ? 27 : 12; }

struct Memory {
  std::array<Barrier, ring_boxes(1) / 2> full;
  std::array<std::array<float, kWideTile>, 2> late_factors;
  // The ring starts here too, aligned as its swizzle needs, and runs on past the end.
  struct alignas(1024) {
    std::array<SumTile, kWideTiles * kWideTiles> sums;
    ExactTiles exact;
  } results;

  BLOCKSCALE_DEVICE uint8_t* ring() { return reinterpret_cast<uint8_t*>(&results); }
};

size_t shared_bytes(int resident_blocks) {
  return std::max(sizeof(Memory),
                  offsetof(Memory, results) + size_t{kBoxBytes} * ring_boxes(resident_blocks));
}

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

// A warp that fetches one box of each stage, some steps ahead of the products.
class Fetcher {
 public:
  BLOCKSCALE_DEVICE Fetcher(const WidenedProduct& p, const Part& part, int side, int row, int batch,
                            uint8_t* place, bool has_box)
      : p_(p),
        ahead_(p, part),
        side_(side),
        row_(row),
        batch_(batch),
        place_(place),
        has_box_(has_box) {
    if (has_box && lane_index() == 0) prefetch_map(map());
  }

  BLOCKSCALE_DEVICE void fetch(int stage_offset, Barrier& full) {
    if (!has_box_ || ahead_.is_done()) return;
    const Source& source = p_.sources[side_];
    const int term = static_cast<int>(source.terms >> 4 * ahead_.product() & 15);
    const bool along_k = p_.sheets[side_].along_k;
    if (is_chosen_lane()) {
      full.arrive_expecting(is_last() ? source.last_box_lines * (kBoxBytes / kTile) : kBoxBytes);
      load_box(place_ + stage_offset, map(), along_k ? ahead_.k() : row_,
               along_k ? row_ : ahead_.k(), term * source.batches + batch_, full,
               ordinary_policy());
    }
    ahead_.advance();
  }

 private:
  BLOCKSCALE_DEVICE bool is_last() const { return row_ + kTile > p_.sheets[side_].rows; }
  BLOCKSCALE_DEVICE const CUtensorMap& map() const { return p_.maps[side_][is_last() ? 1 : 0]; }

  const WidenedProduct& p_;
  Cursor ahead_;
  int side_;
  int row_;
  int batch_;
  uint8_t* place_;
  bool has_box_;
};

class Block {
 public:
  BLOCKSCALE_DEVICE Block(const WidenedProduct& p, Memory& memory)
      : p_(p),
        memory_(memory),
        part_(p.output, p.sheets[0].depth),
        place_(p.schedule.place_of(static_cast<int>(part_.tile))),
        stage_bytes_((boxes(0) + boxes(1)) * kBoxBytes),
        stages_(ring_boxes(p.resident_blocks) / (boxes(0) + boxes(1))),
        warp_(static_cast<int>(uniform(threadIdx.x / 32))),
        a_offset_((boxes(1) + warp_ / 4) * kBoxBytes) {}

  BLOCKSCALE_DEVICE void run() const {
    if (threadIdx.x < memory_.full.size()) memory_.full[threadIdx.x].init(boxes(0) + boxes(1));
    Fetcher fetcher = own_fetcher();
    __syncthreads();
    follow_previous_kernel();
#pragma unroll 1
    for (int stage = 0; stage < stages_ - 1; ++stage)
      fetcher.fetch(stage * stage_bytes_, memory_.full[stage]);

    const int side = static_cast<int>(threadIdx.x) / kWideTile;
    const int row = static_cast<int>(threadIdx.x) % kWideTile;
    const MatmulProblem& problem = p_.problem;
    const Source& source = p_.sources[side];
    const int own_row = min(first_row(side) + row, p_.sheets[side].rows - 1);
    const float late = source.late == nullptr
                           ? 1
                           : load_global(source.late + batch_of(side) * source.late_batch_step +
                                         own_row * source.late_row_step);
    const UnfitBits unfit = own_unfit_bits(p_.unfit);
    memory_.late_factors[side][row] = late;
    Sums sums = add_products(fetcher);

    const ResultTile tile{place_.batch, first_row(0), p_.sheets[0].rows, first_row(1)};
    auto& [tiles, exact] = memory_.results;
    const UnfitBits first = bits_of_tile(p_.unfit, tile);
    const auto with_next = [](uint32_t bit) { return bit | __funnelshift_l(bit, bit, 1); };
    if (!any_in_common(unfit, {with_next(first.a), with_next(first.b)})) {
      write(sums);
    } else {
#pragma unroll 1
      for (int at = 0; at < kWideTiles * kWideTiles; ++at) {
        if (at / kWideTiles >= boxes(0) || at % kWideTiles >= boxes(1)) continue;
        sum_exactly(problem,
                    {tile.batch, tile.row + at / kWideTiles * kTile, tile.end_row,
                     tile.column + at % kWideTiles * kTile},
                    part_.first_k, part_.end_k, exact, tiles[at]);
      }
    }
    ResultWriter<kWideTiles>(problem, p_.output, tile, part_.index, tiles.data()).run();
  }

 private:
  BLOCKSCALE_DEVICE int first_row(int side) const {
    return (side == 0 ? place_.token_tile : place_.weight_tile) * kWideTile;
  }
  BLOCKSCALE_DEVICE int boxes(int side) const {
    return p_.sheets[side].rows - first_row(side) > kTile ? 2 : 1;
  }
  BLOCKSCALE_DEVICE int batch_of(int side) const {
    return p_.sources[side].batches > 1 ? place_.batch : 0;
  }

  // A stage has b's boxes first: a product always reads two of them.
  BLOCKSCALE_DEVICE Fetcher own_fetcher() const {
    const int side = warp_ / 4;
    const int box = warp_ % 4 - 2 * side;
    return {p_,
            part_,
            side,
            first_row(side) + box * kTile,
            batch_of(side),
            memory_.ring() + ((side == 0 ? boxes(1) : 0) + box) * kBoxBytes,
            box >= 0 && box < boxes(side)};
  }

  // Where an operand's deferred scales for this tile start, or null.
  BLOCKSCALE_DEVICE const float* deferred_scales(int side) const {
    const Sheet& sheet = p_.sheets[side];
    if (!sheet.defers_scales) return nullptr;
    const View& view = side == 0 ? p_.problem.a.scale : p_.problem.b.scale;
    return reinterpret_cast<const float*>(sheet.scale.base) +
           batch_origin(view, p_.problem.shape, place_.batch) +
           sheet.scale.rows.offset(first_row(side));
  }

  template <bool kIsHalf, bool kIsAAlong, bool kIsBAlong>
  BLOCKSCALE_DEVICE void start_products(int stage, Sums& sums) const {
    const uint32_t b = shared_address(memory_.ring() + stage * stage_bytes_);
    const uint32_t a = b + a_offset_;
    begin_products();
#pragma unroll
    for (int k = 0; k < kTile; k += 16) {
      multiply_boxes<kIsHalf, kIsAAlong, kIsBAlong>(sums, box_descriptor(a, kIsAAlong, k),
                                                    box_descriptor(b, kIsBAlong, k));
    }
    commit_products();
    finish_products<1>(sums);
  }

  BLOCKSCALE_DEVICE Sums add_products(Fetcher& fetcher) const {
    const std::array scales{deferred_scales(0), deferred_scales(1)};
    const auto scales_at = [&](int k) {
      std::array<float, 2> both{1, 1};
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (scales[side] != nullptr)
          both[side] = load_global(scales[side] + p_.sheets[side].scale.k.offset(k));
      }
      return both;
    };
    const auto unit_of = [](const std::array<float, 2>& both) {
      return split_global(both[0]).late * split_global(both[1]).late;
    };
    Cursor cursor(p_, part_);
    Sums sums{};
    // In memory, since two blocks' registers have no room for them.
    volatile float earlier[kSums];  // NOLINT(modernize-avoid-c-arrays)
    bool has_earlier = false;
    std::array current = scales_at(cursor.k());
    // The sums count in units of the scales' deferred fractions.
    float unit = unit_of(current);
    int stage = 0;
    int parity = 0;
#pragma unroll 1
    while (true) {
      bool ends_slice = false;
      float factor = unit;
      // Until the slice ends or the unit changes. A step starts while the one before it runs.
      const auto take_steps = [&](const auto& multiply) {
#pragma unroll 1
        for (bool goes_on = true; goes_on;) {
          ends_slice = cursor.advance();
          const std::array next = cursor.is_done() ? current : scales_at(cursor.k());
          memory_.full[stage].wait(parity);
          __syncwarp();
          multiply();
          sync_threads<kThreads>(1);
          const int spent = (stage == 0 ? stages_ : stage) - 1;
          fetcher.fetch(spent * stage_bytes_, memory_.full[spent]);
          __syncwarp();
          if (++stage == stages_) stage = 0, parity ^= 1;
          goes_on = uniform(ends_slice || next != current ? 1 : 0) == 0;
          current = next;
        }
        unit = unit_of(current);
        if (!ends_slice) factor /= unit;
      };
      if (warp_ / 4 < boxes(0)) {
        with_flags(
            [&]<bool... kFlags>() {
              pin(sums);
              take_steps([&] { start_products<kFlags...>(stage, sums); });
              finish_products(sums);
            },
            p_.sheets[0].is_half, p_.sheets[0].along_k, p_.sheets[1].along_k);
      } else {
        take_steps([] {});
      }
#pragma unroll
      for (float& sum : sums) sum *= factor;
      if (!ends_slice) continue;
      if (has_earlier) {
#pragma unroll
        for (size_t at = 0; at < sums.size(); ++at) sums[at] += earlier[at];
      }
      if (cursor.is_done()) return sums;
#pragma unroll
      for (size_t at = 0; at < sums.size(); ++at) earlier[at] = sums[at], sums[at] = 0;
      has_earlier = true;
    }
  }

  BLOCKSCALE_DEVICE void write(Sums& sums) const {
    const int first = static_cast<int>(threadIdx.x) / 32 * 16 + lane_index() / 4;
    const auto row_of = [&](int at) { return first + at / 2 % 2 * 8; };
    const auto column_of = [&](int at) { return at / 4 * 8 + lane_index() % 4 * 2 + at % 2; };
    if (p_.sources[0].late != nullptr || p_.sources[1].late != nullptr) {
#pragma unroll
      for (int at = 0; at < kSums; ++at)
        sums[at] *= memory_.late_factors[0][row_of(at)] * memory_.late_factors[1][column_of(at)];
    }
    float* own = &memory_.results.sums[first / kTile * kWideTiles][first % kTile][column_of(0)];
#pragma unroll
    for (int at = 0; at < kSums; at += 2) {
      const int column = at / 4 * 8;
      *reinterpret_cast<float2*>(own + (column / kTile * kTile + at / 2 % 2 * 8) * kSumPitch +
                                 column % kTile) = {sums[at], sums[at + 1]};
    }
  }

  const WidenedProduct& p_;
  Memory& memory_;
  Part part_;
  TilePlace place_;
  int stage_bytes_;
  int stages_;
  int warp_;
  int a_offset_;  // Of the warpgroup's box in a stage.
};

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    multiply_widened(const __grid_constant__ WidenedProduct p) {
  warm_parameters(p);
  Block(p, *reinterpret_cast<Memory*>(block_memory())).run();
}

}  // namespace

void prepare_widened_product() { prepare_tiles(multiply_widened, shared_bytes(1)); }

void launch(const WidenedProduct& product, const Queue& queue) {
  launch_tiles(multiply_widened, product, shared_bytes(product.resident_blocks), queue);
}

}  // namespace blockscale::cuda::tiled
