// The product of one matrix and a few tokens, where a second kernel would show. Thread blocks
// divide the weights evenly, in strips of 16, and take up to four strips at a time. Their summing
// warps divide K. Each has a ring of its own, and waits for no other until the block adds up their
// sums.
#pragma once

#include "engines/cuda/fused/copier.cuh"
#include "engines/cuda/fused/quantize.cuh"
#include "engines/cuda/fused/recompute.cuh"
#include "engines/cuda/fused/results.cuh"
#include "engines/cuda/fused/weights.cuh"

namespace blockscale::cuda::fused {

constexpr int kStrips = block_weights(Flavour::kThin) / kStripWeights;

// Calls visit(source) for each of the thread block's tiles.
template <int kBits, class Visit>
BLOCKSCALE_DEVICE void for_each_thin_tile(const Product& p, const Visit& visit) {
  const auto block = static_cast<int>(blockIdx.x);
  int strip = block * p.block_strips + min(block, p.longer_blocks) * p.run_strips;
#pragma unroll 1
  for (int left = p.block_strips + (block < p.longer_blocks ? p.run_strips : 0); left > 0;) {
    const int strips = left == kStrips + 1 ? kStrips - 1 : min(left, kStrips);
    const int weight = strip * kStripWeights;
    visit(locate<kBits>(p, {0, 0, static_cast<int>(p.problem.shape.dims[0]), weight,
                            min(strips * kStripWeights, p.tiling.weights - weight)}));
    strip += strips;
    left -= strips;
  }
}

struct ThinControl {
  using Barriers = std::array<std::array<Barrier, kMostRingSize>, kThinWarps>;
  Barriers full;
  Barriers empty;
  std::array<std::array<uint16_t, kStrips>, kThinWarps> suspects;
};
static_assert(sizeof(ThinControl) <= kControlBytes);

// The same place in each summing warp's ring.
class ThinCursor {
 public:
  BLOCKSCALE_DEVICE ThinCursor(uint8_t* memory, const Tiling& tiling)
      : memory_(memory), size_(tiling.ring_size), stage_bytes_(tiling.stage_bytes) {}

  BLOCKSCALE_DEVICE ThinControl& control() const {
    return *reinterpret_cast<ThinControl*>(memory_);
  }
  BLOCKSCALE_DEVICE uint8_t* stage(int warp) const {
    return memory_ + kControlBytes + (slot_ * kThinWarps + warp) * stage_bytes_;
  }
  BLOCKSCALE_DEVICE Barrier& full(int warp) const { return control().full[warp][slot_]; }
  BLOCKSCALE_DEVICE Barrier& empty(int warp) const { return control().empty[warp][slot_]; }
  BLOCKSCALE_DEVICE void wait_until_full(int warp) const { full(warp).wait(parity_); }
  BLOCKSCALE_DEVICE void wait_until_empty(int warp) const { empty(warp).wait(parity_ ^ 1); }
  BLOCKSCALE_DEVICE void advance() {
    const bool wraps = ++slot_ == size_;
    slot_ = wraps ? 0 : slot_;
    parity_ ^= wraps;
  }
  BLOCKSCALE_DEVICE void release(int warp) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) empty(warp).arrive();
    advance();
  }

 private:
  uint8_t* memory_;
  int size_;
  int stage_bytes_;
  int slot_ = 0;
  uint32_t parity_ = 0;
};

// A round of K has one stage for each warp.
BLOCKSCALE_DEVICE int rounds_of(const Product& p) {
  return (p.tiling.stages + kThinWarps - 1) / kThinWarps;
}

// Each loading warp serves two summing warps, whose stages are neighbours in memory.
template <int kBits, class OwnCopier>
BLOCKSCALE_DEVICE void load_thin_tiles(const Product& p, uint8_t* memory, int first_warp) {
  ThinCursor cursor(memory, p.tiling);
  OwnCopier copier(p);
  for_each_thin_tile<kBits>(p, [&](const Source& source) {
    copier.start(source);
    follow_previous_kernel();
#pragma unroll 1
    for (int round = 0; round < rounds_of(p); ++round, cursor.advance()) {
#pragma unroll 1
      for (int warp = first_warp; warp < first_warp + 2; ++warp) {
        cursor.wait_until_empty(warp);
        copier.copy(source, round * kThinWarps + warp, round == 0 || round == rounds_of(p) - 1,
                    cursor.stage(warp), cursor.full(warp));
        __syncwarp();
      }
    }
  });
  wait_for_copies();
}

template <DataType kCodes, DataType kScale, DataType kWide>
class ThinSummer {
  static constexpr int kBits = type_info(kCodes).bits;
  static constexpr int kGroups = most_tokens(Flavour::kThin) / 8;
  static constexpr int kThreads = 32 * kThinWarps;
  using Layout = StageLayout<kBits, block_weights(Flavour::kThin)>;
  using OwnWeights = Weights<kCodes, kScale, kWide, Flavour::kThin>;
  using OwnScales = StagedScales<kBits, kScale, Flavour::kThin>;
  using Sums = TileSums<Flavour::kThin>;
  static_assert(kStrips * kGroups == kThinWarps, "each warp adds up 8 tokens of a strip");

 public:
  BLOCKSCALE_DEVICE ThinSummer(const Product& p, uint8_t* memory, int warp)
      : p_(p),
        cursor_(memory, p.tiling),
        warp_(warp),
        token_offset_(own_token_offset(p.tiling.tokens)) {}

  BLOCKSCALE_DEVICE void run() {
    for_each_thin_tile<kBits>(p_, [&](const Source& source) { sum_tile(source); });
  }

 private:
  BLOCKSCALE_DEVICE static int lane() { return static_cast<int>(threadIdx.x % 32); }

  BLOCKSCALE_DEVICE void add_stage(const uint8_t* stage, int tokens, int strips,
                                   const std::array<OwnScales, kStrips>& staged,
                                   std::array<OwnWeights, kStrips>& weights,
                                   std::array<Sums, kStrips>& sums) const {
    std::array<Scales, kStrips> scales;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) scales[strip] = staged[strip].load(stage);
    std::array<std::array<TokenWords, kGroups>, 2> words;
#pragma unroll
    for (int at = 0; at < 2 * kGroups; ++at) {
      if (at / 2 == 0 || tokens > 8)
        words[at % 2][at / 2] = load_tokens(stage + Layout::kTokens, token_offset_, at % 2, at / 2);
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      weights[strip].set_factors(stage, scales[strip], sums[strip]);
    const auto add = [&](int groups) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        if (strip > 0 && strip == strips) break;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Fragments fragments = weights[strip].decode(stage, half);
#pragma unroll
          for (int group = 0; group < groups; ++group)
            multiply_by_warp<kWide>(&sums[strip][4 * group], fragments, words[half][group]);
        }
      }
    };
    tokens > 8 ? add(2) : add(1);
  }

  BLOCKSCALE_DEVICE void sum_tile(const Source& source) {
    const Place& place = source.place;
    const int tokens = place.tokens;
    const int strips = (place.weights + kStripWeights - 1) / kStripWeights;
    const auto row_of = [&](int strip) { return strip * kStripWeights + lane() / 4 * 2; };
    const auto weights_of = [&](int strip) { return OwnWeights(p_, row_of(strip)); };
    const auto scales_of = [&](int strip) { return OwnScales(p_, source, row_of(strip)); };
    const std::array scales{scales_of(0), scales_of(1), scales_of(2), scales_of(3)};
    std::array weights{weights_of(0), weights_of(1), weights_of(2), weights_of(3)};
    std::array<Sums, kStrips> sums{};
    wait_for_previous_kernel();
    // What the end needs is asked for now, to hide the wait.
    const int own_weight = row_of(warp_ / kGroups);
    const BothRows bias = biases_of(p_, place, own_weight);
    const bool is_unfit = has_unfit_tokens(p_, source);
    prefetch_operands(p_, place, warp_ / kGroups);
    const ColumnTerms terms = p_.has_epilogue ? terms_of(p_, place, own_weight) : ColumnTerms{};

    cursor_.wait_until_full(warp_);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      weights[strip].set_globals(scales[strip].globals(cursor_.stage(warp_)));
#pragma unroll 1
    for (int first = 0;;) {
      if (first + warp_ < p_.tiling.stages)
        add_stage(cursor_.stage(warp_), tokens, strips, scales, weights, sums);
      first += kThinWarps;
      if (first >= p_.tiling.stages) break;
      cursor_.release(warp_);
      cursor_.wait_until_full(warp_);
    }
    __syncwarp();
    const bool has_suspects =
        hand_in(cursor_.stage(warp_), tokens, place.weights, scales, weights, sums, is_unfit);
    const bool is_sound = uniform(all_threads<kThreads>(1, !has_suspects)) != 0;
    uint32_t suspects = 0;
    if (!is_sound) {
      for (const auto& of_warp : cursor_.control().suspects) suspects |= of_warp[warp_ / kGroups];
    }
    store(source, own_weight, suspects, bias, terms);
    publish_to_copy_engine();
    sync_threads<kThreads>(1);
    cursor_.release(warp_);
    if (!is_sound) {
      recompute_strip(p_, place, warp_ / kGroups, suspects, warp_ % kGroups, kGroups);
      sync_threads<kThreads>(1);
    }
    if (p_.quantizes_output)
      quantize_results<1>(p_, place, 0, 1, static_cast<int>(threadIdx.x), kThreads);
  }

  // Leaves the warp's real sums in the stage that it has just used, and says if it has suspects.
  BLOCKSCALE_DEVICE bool hand_in(uint8_t* stage, int tokens, int count,
                                 const std::array<OwnScales, kStrips>& scales,
                                 const std::array<OwnWeights, kStrips>& weights,
                                 std::array<Sums, kStrips>& sums, bool is_unfit) const {
    static_assert(kStrips * kGroups * 32 * sizeof(float4) <= Layout::kScales);
    uint32_t any = 0;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const uint32_t rows =
          weights[strip].suspects() |
          Results<Flavour::kThin>(sums[strip], tokens).template tiny_rows<kWide>();
      const uint32_t suspects = strip_suspects(rows, is_unfit, count - strip * kStripWeights);
      cursor_.control().suspects[warp_][strip] = suspects;
      any |= suspects;
      const BothRows units = weights[strip].units(scales[strip].globals(stage));
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const float* four = &sums[strip][4 * group];
        reinterpret_cast<float4*>(stage)[(strip * kGroups + group) * 32 + lane()] = {
            four[0] * units[0], four[1] * units[0], four[2] * units[1], four[3] * units[1]};
      }
    }
    return any != 0;
  }

  BLOCKSCALE_DEVICE void store(const Source& source, int weight, uint32_t suspects,
                               const BothRows& bias, const ColumnTerms& terms) const {
    const int first_token = warp_ % kGroups * 8;
    Sums sums{};
#pragma unroll
    for (int warp = 0; warp < kThinWarps; ++warp) {
      const float4 four = reinterpret_cast<const float4*>(cursor_.stage(warp))[threadIdx.x];
      sums[0] += four.x;
      sums[1] += four.y;
      sums[2] += four.z;
      sums[3] += four.w;
    }
    Place place = source.place;
    place.token += first_token;
    const Results<Flavour::kThin> results(sums, min(place.tokens - first_token, 8));
    if (const float* factors = late_globals_of<kWide>(p_, source))
      results.apply_late_globals(factors + first_token);
    results.finish_and_store(p_, place, Destination::in_c(p_, place), weight, suspects, {1, 1},
                             bias, false, p_.has_epilogue, terms);
  }

  const Product& p_;
  ThinCursor cursor_;
  int warp_;
  uint32_t token_offset_;
};

template <DataType kCodes, DataType kScale, DataType kWide, bool kHasCopyEngine>
__global__ void __maxnreg__(152) thin_product(const __grid_constant__ Product p) {
  uint8_t* memory = block_memory();
  constexpr int kBits = type_info(kCodes).bits;
  using OwnCopier = Copier<kBits, stage_scales(kScale), Flavour::kThin, 32, kHasCopyEngine>;
  auto& control = *reinterpret_cast<ThinControl*>(memory);
  const auto warp = static_cast<int>(uniform(threadIdx.x / 32));
  constexpr int kAllThreads = 32 * kThinWarps + kLoadingThreads;
  if (warp < kThinWarps) {
    if constexpr (kHasCopyEngine) prefetch_maps(p);
    warm_parameters(p, 32 * kThinWarps);
    sync_threads<kAllThreads>(2);
    ThinSummer<kCodes, kScale, kWide>(p, memory, warp).run();
    return;
  }
  // The loads start without a wait for the other warps.
  const int first_warp = 2 * (warp - kThinWarps);
  if (const auto lane = static_cast<int>(threadIdx.x % 32); lane < 2 * kMostRingSize) {
    control.full[first_warp + lane % 2][lane / 2].init(OwnCopier::kArrivals);
    control.empty[first_warp + lane % 2][lane / 2].init(1);
  }
  __syncwarp();
  arrive_among_threads<kAllThreads>(2);
  load_thin_tiles<kBits, OwnCopier>(p, memory, first_warp);
}

template <bool kHasCopyEngine>
ProductKernel thin_product_for(const KernelTypes& types) {
  return kernel_for(types, []<DataType kCodes, DataType kScale, DataType kWide>(
                               TypeTag<kCodes>, TypeTag<kScale>, TypeTag<kWide>) {
    return thin_product<kCodes, kScale, kWide, kHasCopyEngine>;
  });
}

}  // namespace blockscale::cuda::fused
