// A thread block multiplies one wide tile of BF16 terms, over one part of K. The copy engine fills
// a ring of stages, and each warpgroup takes half of the rows. While a block waits or stores, the
// multiprocessor's other block has the tensor cores.
#include "engines/cuda/kernels/wgmma.cuh"
#include "engines/cuda/tiled/results.cuh"

namespace blockscale::cuda::tiled {
namespace {

constexpr int kBoxBytes = kTile * kTile * 2;
constexpr int kRingBoxes = 12;
constexpr int kSums = std::tuple_size_v<Sums>;

struct Memory {
  // The boxes start the block's memory, which is aligned as their swizzle needs.
  union {
    std::array<uint8_t, kRingBoxes * kBoxBytes> ring;
    struct {
      std::array<SumTile, kWideTiles * kWideTiles> sums;
      ExactTiles exact;
    } results;
  };
  std::array<Barrier, kRingBoxes / 2> full;
  std::array<std::array<float, kWideTile>, 2> late_globals;
};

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
        has_box_(has_box) {}

  BLOCKSCALE_DEVICE void fetch(int stage_offset, Barrier& full) {
    if (!has_box_ || ahead_.is_done()) return;
    const Source& source = p_.sources[side_];
    const int term = static_cast<int>(source.terms >> 4 * ahead_.product() & 15);
    const bool along_k = p_.sheets[side_].along_k;
    if (is_chosen_lane()) {
      full.arrive_expecting(kBoxBytes);
      load_box(place_ + stage_offset, p_.maps[side_], along_k ? ahead_.k() : row_,
               along_k ? row_ : ahead_.k(), term * source.batches + batch_, full,
               ordinary_policy());
    }
    ahead_.advance();
  }

 private:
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
        stages_(kRingBoxes / (boxes(0) + boxes(1))),
        warp_(static_cast<int>(uniform(threadIdx.x / 32))),
        a_offset_((boxes(1) + warp_ / 4) * kBoxBytes) {}

  BLOCKSCALE_DEVICE void run() const {
    if (threadIdx.x < memory_.full.size()) memory_.full[threadIdx.x].init(boxes(0) + boxes(1));
    if (threadIdx.x / 2 == 16) prefetch_map(p_.maps[threadIdx.x % 2]);
    Fetcher fetcher = own_fetcher();
    __syncthreads();
    follow_previous_kernel();
#pragma unroll 1
    for (int stage = 0; stage < stages_ - 1; ++stage)
      fetcher.fetch(stage * stage_bytes_, memory_.full[stage]);

    const int side = static_cast<int>(threadIdx.x) / kWideTile;
    const int row = static_cast<int>(threadIdx.x) % kWideTile;
    const MatmulProblem& problem = p_.problem;
    memory_.late_globals[side][row] =
        late_global_of(p_.sheets[side], side == 0 ? problem.a : problem.b, problem.shape,
                       place_.batch, first_row(side) + row, p_.sheets[side].rows);
    const bool is_unfit = has_unfit_rows(side, row);
    Sums sums = add_products(fetcher);

    const ResultTile tile{place_.batch, first_row(0), p_.sheets[0].rows, first_row(1)};
    auto& [tiles, exact] = memory_.results;
    if (__syncthreads_or(static_cast<int>(is_unfit)) == 0) {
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
            memory_.ring.data() + ((side == 0 ? boxes(1) : 0) + box) * kBoxBytes,
            box >= 0 && box < boxes(side)};
  }

  // The threads of a box's rows share its flags between them.
  BLOCKSCALE_DEVICE bool has_unfit_rows(int side, int row) const {
    const Source& source = p_.sources[side];
    const int boxes_down = (p_.sheets[side].rows + kTile - 1) / kTile;
    const int box = (first_row(side) + row) / kTile;
    if (source.unfit == nullptr || box >= boxes_down) return false;
    const uint8_t* flags = source.unfit + (batch_of(side) * boxes_down + box) * source.pieces;
    uint32_t any = 0;
    for (int piece = part_.first_k / source.piece_depth + row % kTile;
         piece * source.piece_depth < part_.end_k; piece += kTile)
      any |= load_global(flags + piece);
    return any != 0;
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

  // Calls meanwhile() while the tensor cores work.
  template <class Meanwhile>
  BLOCKSCALE_DEVICE void multiply_stage(int stage, Sums& sums, const Meanwhile& meanwhile) const {
    const uint32_t b = shared_address(&memory_.ring[stage * stage_bytes_]);
    const uint32_t a = b + a_offset_;
    const auto with = [&]<bool kIsAAlong, bool kIsBAlong>() {
      pin(sums);
      begin_products();
#pragma unroll
      for (int k = 0; k < kTile; k += 16) {
        multiply_boxes<kIsAAlong, kIsBAlong>(sums, box_descriptor(a, kIsAAlong, k),
                                             box_descriptor(b, kIsBAlong, k));
      }
      commit_products();
      meanwhile();
      finish_products(sums);
    };
    if (p_.sheets[0].along_k) {
      p_.sheets[1].along_k ? with.template operator()<true, true>()
                           : with.template operator()<true, false>();
    } else {
      p_.sheets[1].along_k ? with.template operator()<false, true>()
                           : with.template operator()<false, false>();
    }
  }

  BLOCKSCALE_DEVICE Sums add_products(Fetcher& fetcher) const {
    const std::array scales{deferred_scales(0), deferred_scales(1)};
    const auto scale_at = [&](int side, int k) {
      return scales[side] == nullptr
                 ? 1
                 : load_global(scales[side] + p_.sheets[side].scale.k.offset(k));
    };
    const bool has_rows = warp_ / 4 < boxes(0);
    Cursor cursor(p_, part_);
    Sums sums{};
    // In memory, since two blocks' registers have no room for them.
    volatile float earlier[kSums];  // NOLINT(modernize-avoid-c-arrays)
    bool has_earlier = false;
    // The sums count in units of the scales' deferred fractions.
    float unit = 1;
    std::array next{scale_at(0, cursor.k()), scale_at(1, cursor.k())};
#pragma unroll 1
    for (int stage = 0, parity = 0;;) {
      if (scales[0] != nullptr || scales[1] != nullptr) {
        const float wanted = split_scale(next[0]).late * split_scale(next[1]).late;
        if (wanted != unit) {
          const float ratio = unit / wanted;
#pragma unroll
          for (float& sum : sums) sum *= ratio;
          unit = wanted;
        }
      }
      const bool ends_slice = cursor.advance();
      if (!cursor.is_done()) next = {scale_at(0, cursor.k()), scale_at(1, cursor.k())};
      memory_.full[stage].wait(parity);
      __syncwarp();
      const auto refill = [&, spent = (stage == 0 ? stages_ : stage) - 1] {
        fetcher.fetch(spent * stage_bytes_, memory_.full[spent]);
        __syncwarp();
      };
      has_rows ? multiply_stage(stage, sums, refill) : refill();
      __syncthreads();
      if (++stage == stages_) stage = 0, parity ^= 1;
      if (!ends_slice) continue;
#pragma unroll
      for (float& sum : sums) sum *= unit;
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
    if (p_.sheets[0].defers_global || p_.sheets[1].defers_global) {
#pragma unroll
      for (int at = 0; at < kSums; ++at)
        sums[at] *= memory_.late_globals[0][row_of(at)] * memory_.late_globals[1][column_of(at)];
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
  Block(p, *reinterpret_cast<Memory*>(block_memory())).run();
}

}  // namespace

void prepare_widened_product() { prepare_tiles(multiply_widened, sizeof(Memory)); }

void launch(const WidenedProduct& product, const Queue& queue) {
  launch_tiles(multiply_widened, product, sizeof(Memory), queue);
}

}  // namespace blockscale::cuda::tiled
