// The product where one tile for each cluster fills the device, and a second kernel would show. A
// tile has one, two or four columns of 64 weights. Each summing warpgroup takes one column for a
// share of K, and the cluster adds up the shares through shared memory.
#include "engines/cuda/fused/quantize.cuh"
#include "engines/cuda/fused/recompute.cuh"
#include "engines/cuda/fused/results.cuh"
#include "engines/cuda/fused/warpgroup.cuh"

namespace blockscale::cuda::fused {
namespace {

constexpr Flavour kSingle = Flavour::kSingle;
constexpr int kThreads = summing_threads(kSingle);
constexpr int kWarps = kThreads / 32;
constexpr int kFirstLoads = 2;  // More would only delay the first.

// A block has a ring for each of its shares.
struct Share {
  Source source;
  int index;  // In the cluster.
  int begin;
  int end;
};

template <int kBits>
BLOCKSCALE_DEVICE Share share_of(const Product& p, int ring) {
  const Tiling& tiling = p.tiling;
  const auto rows = static_cast<int>(p.problem.shape.dims[0]);
  const int tile = cluster_index();
  const int weight_tile = static_cast<int>(uniform(p.token_tiles.divide(tile)));
  const int token = (tile - weight_tile * p.token_tiles.divisor) * tiling.tokens;
  const int weight = weight_tile * tiling.box_weights;
  const int index = static_cast<int>(rank_in_cluster()) * tiling.rings + ring;
  const auto stage_at = [&](int share) {
    return static_cast<int>(uniform(p.shares.divide(share * tiling.stages)));
  };
  return {locate<kBits>(p, {0, token, min(tiling.tokens, rows - token), weight,
                            min(tiling.box_weights, tiling.weights - weight)}),
          index, stage_at(index), stage_at(index + 1)};
}

struct SingleControl {
  std::array<std::array<Barrier, kMostRingSize>, kWarps / 4> full;
  std::array<std::array<uint32_t, kMostRingSize>, kWarps / 4> releases;
  std::array<uint32_t, kWarps> suspects;        // Each warp's.
  std::array<uint32_t, kWarps> strip_suspects;  // From all shares.
};
static_assert(sizeof(SingleControl) <= kControlBytes);

// A share's stages. There are no registers to spare for loading warps, so the last warp to finish
// with a stage loads another in its place.
template <int kBits>
class Ring {
 public:
  BLOCKSCALE_DEVICE Ring(const Product& p, uint8_t* memory, int index, const Share& share)
      : p_(p),
        control_(*reinterpret_cast<SingleControl*>(memory)),
        first_(memory + kControlBytes + index * p.tiling.ring_size * p.tiling.stage_bytes),
        index_(index),
        share_(share),
        stage_(share.begin) {}

  // By one warp, before the others use the ring.
  BLOCKSCALE_DEVICE void init() const {
    if (const unsigned lane = threadIdx.x % 32; lane < kMostRingSize) {
      control_.full[index_][lane].init(1);
      control_.releases[index_][lane] = 0;
    }
    __syncwarp();
  }
  BLOCKSCALE_DEVICE void fill(int begin, int end) const {
#pragma unroll 1
    for (int slot = begin; slot < end; ++slot) load(slot, stage_ + slot);
  }

  BLOCKSCALE_DEVICE const uint8_t* stage() const { return first_ + slot_ * p_.tiling.stage_bytes; }
  BLOCKSCALE_DEVICE void wait_until_full() const { control_.full[index_][slot_].wait(parity_); }

  // False at the share's end.
  BLOCKSCALE_DEVICE bool advance() {
    if (const int next = stage_ + p_.tiling.ring_size; next < share_.end) {
      const uint32_t last = static_cast<uint32_t>(p_.tiling.box_weights) / kStripWeights - 1;
      __syncwarp();
      const bool is_last =
          is_chosen_lane() && atomicInc(&control_.releases[index_][slot_], last) == last;
      if (__any_sync(kWholeWarp, is_last) != 0) load(slot_, next);
    }
    const bool wraps = ++slot_ == p_.tiling.ring_size;
    slot_ = wraps ? 0 : slot_;
    parity_ ^= wraps;
    return ++stage_ < share_.end;
  }

  BLOCKSCALE_DEVICE int weight_bytes() const {
    return p_.tiling.box_weights * stage_row_bytes(kBits);
  }

 private:
  BLOCKSCALE_DEVICE void load(int slot, int stage) const {
    if (stage < share_.end && is_chosen_lane()) {
      Barrier& full = control_.full[index_][slot];
      uint8_t* to = first_ + slot * p_.tiling.stage_bytes;
      full.arrive_expecting(weight_bytes() + 2 * 128 * p_.box_tokens);
      load_weight_box(p_, to, stage * (kStageDepth * kBits / 8), share_.source.weight_row, 0, full,
                      p_.reads_weights_once ? evict_first_policy() : ordinary_policy());
      load_token_boxes(p_, to + weight_bytes(), stage, share_.source.token_row, full);
    }
    __syncwarp();
  }

  const Product& p_;
  SingleControl& control_;
  uint8_t* first_;
  int index_;
  const Share& share_;
  int stage_;
  int slot_ = 0;
  uint32_t parity_ = 0;
};

constexpr int kSumRowBytes = 4 * kSumRowFloats;

// The address in the cluster of what share `index` has where the block's first has `first`. Each
// ring's is `ring_step` bytes further.
BLOCKSCALE_DEVICE uint32_t in_share(const Product& p, int index, uint32_t first, int ring_step) {
  const int rings = p.tiling.rings;
  return in_block(index >> rings / 2, first + (index & (rings - 1)) * ring_step);
}

BLOCKSCALE_DEVICE int columns_of(const Product& p) { return 4 >> p.tiling.rings / 2; }

// With an epilogue. The warps of a column take its tokens in turn, and a thread has two weights.
BLOCKSCALE_DEVICE void finish_shares(const Product& p, const SingleControl& control,
                                     const Share& share, uint32_t column_sums, int weight,
                                     const ColumnTerms& terms) {
  const int token = 4 * share.index + static_cast<int>(threadIdx.x / 32 % 4);
  // The lanes of a strip each ask one share in eight. A cluster has at most 32.
  std::array<uint32_t, 4> asked{};
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    if (const int index = 8 * at + lane_index() % 8; index < p.shares.divisor) {
      asked[at] = load_word_in_cluster(in_share(
          p, index, shared_address(&control.suspects[weight / kStripWeights]), 16 * columns_of(p)));
    }
  }
  const auto suspects = [&] {
    uint32_t all = asked[0] | asked[1] | asked[2] | asked[3];
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2)
      all |= __shfl_xor_sync(kWholeWarp, all, distance);
    return all;
  };
  const uint32_t first = column_sums + token * kSumRowBytes + 8 * lane_index();
  const int ring_step = kSumRowBytes * p.tiling.tokens * columns_of(p);
  finish_shares(
      p, spot_of(p, share.source.place, weight, token), weight, 4 * p.shares.divisor,
      p.shares.divisor, {}, terms,
      [&](int index, int row) {
        return load_two_in_cluster(in_share(p, index, first, ring_step) + row * kSumRowBytes);
      },
      suspects);
}

// Without one. The warpgroups of a column take its tokens in turn, by eights. A thread has four
// weights.
BLOCKSCALE_DEVICE void add_shares(const Product& p, const Share& share, uint32_t column_sums,
                                  int column) {
  const Place& place = share.source.place;
  const int shares = p.shares.divisor;
  const auto own = static_cast<int>(threadIdx.x % 16 * 4);
  const int weight = column * kColumnWeights + own;
  const int ring_step = kSumRowBytes * p.tiling.tokens * columns_of(p);
  const Destination to = Destination::in_c(p, place);
#pragma unroll 1
  for (int token = 8 * share.index + static_cast<int>(threadIdx.x % 128 / 16); token < place.tokens;
       token += 2 * 8 * shares) {
    const int second = token + 8 * shares < place.tokens ? 8 * shares : 0;
    std::array<float4, 2> sums{};
#pragma unroll 1
    for (int first = 0; first < shares; first += 4) {
      std::array<float4, 8> loaded{};
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const int index = first + at / 2;
        if (index < shares && (at % 2 == 0 || second > 0)) {
          loaded[at] = load_four_in_cluster(in_share(p, index, column_sums, ring_step) +
                                            (token + at % 2 * second) * kSumRowBytes + 4 * own);
        }
      }
#pragma unroll
      for (int at = 0; at < 8; ++at) add_to(sums[at % 2], loaded[at]);
    }
    to.with_type([&](auto* results) {
      results += token * to.pitch + weight * to.step;
      to.store_four(results, place.weights - weight, sums[0]);
      if (second > 0) to.store_four(results + second * to.pitch, place.weights - weight, sums[1]);
    });
  }
}

// Each warp's sums lie in shared memory, and `suspects` are its own.
BLOCKSCALE_DEVICE void finish_tile(const Product& p, SingleControl& control, const Share& share,
                                   int warp, uint32_t suspects, const float* column_sums) {
  const int last_strip = p.tiling.box_weights / kStripWeights - 1;
  const auto thread = static_cast<int>(threadIdx.x);
  const int column = (warp & last_strip) / 4;
  const int weight = column * kColumnWeights + 2 * lane_index();
  const ColumnTerms terms =
      p.has_epilogue ? terms_of(p, share.source.place, weight) : ColumnTerms{};
  if (thread % 32 == 0) {
    control.suspects[warp] = suspects;
    control.strip_suspects[warp] = 0;
  }
  __syncwarp();
  sync_cluster();
  const uint32_t theirs =
      thread < kWarps * p.tiling.cluster_size
          ? load_word_in_cluster(
                in_block(thread / kWarps, shared_address(&control.suspects[thread % kWarps])))
          : 0;
  if (p.has_epilogue) {
    finish_shares(p, control, share, shared_address(column_sums), weight, terms);
  } else {
    add_shares(p, share, shared_address(column_sums), column);
  }
  if (theirs != 0) atomicOr(&control.strip_suspects[thread & last_strip], theirs);
  // No block may leave while another reads its memory.
  __syncwarp();
  sync_cluster();
  suspects = uniform(control.strip_suspects[warp & last_strip]);
  if (suspects != 0)
    recompute_strip(p, share.source.place, warp & last_strip, suspects, share.index,
                    p.shares.divisor);
  if (p.quantizes_output)
    quantize_column<2>(p, share.source.place, warp & last_strip, share.index, p.shares.divisor);
}

// It leaves registers enough for the kernel that copies tokens.
template <DataType kCodes, DataType kScale, DataType kWide>
__global__ void __maxnreg__(120) single(const __grid_constant__ Product p) {
  uint8_t* memory = block_memory();
  constexpr int kBits = type_info(kCodes).bits;
  prefetch_maps(p);
  warm_parameters(p, kThreads);
  const auto warp = static_cast<int>(uniform(threadIdx.x / 32));
  const int ring_index = warp * p.tiling.rings / kWarps;
  const int strip = warp & (p.tiling.box_weights / kStripWeights - 1);
  const Share share = share_of<kBits>(p, ring_index);
  Ring<kBits> ring(p, memory, ring_index, share);
  const int first_row = strip * kStripWeights + static_cast<int>(threadIdx.x % 32 / 4 * 2);
  const Place& place = share.source.place;
  DirectScales<kScale> scales(p, share.source, first_row, share.begin);
  if (strip == 0) ring.init();
  follow_previous_kernel();
  scales.read_ahead();
  if (strip == 0) ring.fill(0, kFirstLoads);
  __syncthreads();

  Weights<kCodes, kScale, kWide, kSingle> weights(p, first_row);
  weights.set_globals(scales.globals(share.source, first_row));
  const bool is_unfit = has_unfit_tokens(p, share.source);
  if (share.index == 0) prefetch_operands(p, place, strip);
  const auto tokens = static_cast<int>(uniform(place.tokens));
  TileSums<kSingle> sums{};
  pin(sums);
  ring.wait_until_full();
  if (strip == 0) ring.fill(kFirstLoads, p.tiling.ring_size);
  scales.prefetch(share.end - share.begin);
#pragma unroll 1
  while (true) {
    const uint8_t* stage = ring.stage();
    weights.set_factors(stage, scales.current(), sums);
    scales.read_ahead();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      add_half_by_warpgroup<kWide, most_tokens(kSingle)>(
          sums, weights.decode(stage, half), tokens,
          token_rows(p, stage + ring.weight_bytes(), half));
    }
    if (!ring.advance()) break;
    ring.wait_until_full();
  }

  const BothRows units = weights.units(scales.globals(share.source, first_row));
  const Results<kSingle> results(sums, tokens);
  const uint32_t suspects = strip_suspects(weights.suspects() | results.template tiny_rows<kWide>(),
                                           is_unfit, place.weights - strip * kStripWeights);
  results.apply_late_globals(late_globals_of<kWide>(p, share.source));
  // The sums take the rings' place.
  __syncthreads();
  const auto sums_of = [&](int warpgroup) {
    return reinterpret_cast<float*>(memory + kControlBytes) +
           warpgroup * p.tiling.tokens * kSumRowFloats;
  };
  results.lay_out(sums_of(warp / 4) + first_row % kColumnWeights, units);
  finish_tile(p, *reinterpret_cast<SingleControl*>(memory), share, warp, suspects,
              sums_of(strip / 4));
}

}  // namespace

ProductKernel single_product(const KernelTypes& types) {
  return kernel_for(types, []<DataType kCodes, DataType kScale, DataType kWide>(
                               TypeTag<kCodes>, TypeTag<kScale>, TypeTag<kWide>) {
    return single<kCodes, kScale, kWide>;
  });
}

void count_clusters(DeviceInfo& device) {
  const ProductKernel kernel = single<DataType::FP4_E2M1, DataType::FP8_E8M0, DataType::BFLOAT16>;
  for (int size = 1; size <= kMostClusterSize; ++size) {
    int& count = device.clusters.at(size - 1);
    count = device.multiprocessors;
    if (size == 1) continue;
    Launch{nullptr, false, static_cast<unsigned>(size), kThreads, 0, size}.with_config(
        [&](const cudaLaunchConfig_t& config) {
          check(cudaOccupancyMaxActiveClusters(&count, kernel, &config), "count clusters");
        });
  }
}

}  // namespace blockscale::cuda::fused
