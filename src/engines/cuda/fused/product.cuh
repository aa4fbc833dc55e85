// The fused product. A thread block stays on its multiprocessor for the whole problem. Each of its
// four summing warpgroups decodes 64 weights into registers and multiplies them by the tile's
// tokens in shared memory, while the other three keep the tensor cores or the decoding busy.
#pragma once

#include "engines/cuda/fused/loader.cuh"
#include "engines/cuda/fused/quantize.cuh"
#include "engines/cuda/fused/recompute.cuh"
#include "engines/cuda/fused/results.cuh"
#include "engines/cuda/fused/warpgroup.cuh"

namespace blockscale::cuda::fused {

// A warp's own suspects, in the tiles that its cluster shares with no other. It comes last, because
// values that outlive a call would be kept in memory all along.
inline __device__ __noinline__ void recompute_whole_tiles(const Product& p, void* table,
                                                          int strip) {
  const TileMap map(p, table);
  const Schedule schedule = map.schedule();
  const auto cluster = static_cast<int>(blockIdx.x) / p.tiling.cluster_size;
  __syncwarp();
  Work work{};
  for (int index = 0; schedule.work_at(cluster, index, work); ++index) {
    const uint32_t suspects = p.suspects[share_index(schedule, work.tile, cluster)][strip];
    if (work.end - work.begin < schedule.stages) continue;
    if (suspects != 0) recompute_strip(p, map.place_of(work.tile), strip, suspects, 0, 1);
    if (p.quantizes_output) quantize_column<1>(p, map.place_of(work.tile), strip, 0, 1);
  }
}

template <DataType kCodes, DataType kScale, DataType kWide, Flavour kFlavour>
class Summer {
  static constexpr int kBits = type_info(kCodes).bits;
  static constexpr int kMostTokens = most_tokens(kFlavour);
  static constexpr bool kIsPaired = kFlavour == Flavour::kPaired;
  static constexpr bool kUsesWgmma = uses_wgmma(kFlavour);
  static constexpr int kLoads = kIsPaired ? 8 : (kMostTokens + 31) / 32;
  using Layout = StageLayout<kBits, block_weights(kFlavour)>;
  using Sums = TileSums<kFlavour>;
  using OwnScales = StagedScales<kBits, kScale, kFlavour>;
  using OwnWeights = Weights<kCodes, kScale, kWide, kFlavour>;

 public:
  BLOCKSCALE_DEVICE Summer(const Product& p, uint8_t* memory)
      : p_(p),
        cursor_(memory, p.tiling),
        token_offset_(own_token_offset(p.tiling.tokens)),
        is_leader_(opaque(threadIdx.x % 32) == 0) {}

  BLOCKSCALE_DEVICE void run() {
    wait_for_previous_kernel();
    uint32_t any = 0;
#pragma unroll 1
    for (;; cursor_.next_job()) {
      cursor_.wait_until_planned();
      const Job& job = cursor_.job();
      const auto stages = static_cast<int>(uniform(job.stages));
      if (stages == 0) break;
      const uint32_t suspects = sum_job(job, stages);
      uint16_t* stored = &p_.suspects[job.share][strip()];
      if (is_leader_) store_global(stored, job.adds ? *stored | suspects : suspects);
      any |= suspects;
      if (p_.quantizes_output && uniform(job.is_whole) != 0)
        quantize_column<kLoads>(p_, job.place, strip(), 0, 1);
    }
    if (p_.quantizes_output) any = uniform(!all_threads<128>(warpgroup_barrier(), any == 0));
    if (any != 0) recompute_whole_tiles(p_, cursor_.group_table(), strip());
  }

 private:
  BLOCKSCALE_DEVICE static int first_row() { return static_cast<int>(threadIdx.x / 4 * 2); }

  BLOCKSCALE_DEVICE static int strip() {
    return first_weight<kFlavour>() / kStripWeights + static_cast<int>(threadIdx.x / 32);
  }

  // Returns the warp's suspects.
  BLOCKSCALE_DEVICE uint32_t sum_job(const Job& job, int stages) {
    const auto tokens = static_cast<int>(uniform(job.place.tokens));
    const bool is_unfit = p_.tokens.pieces > 0 && has_unfit_tokens(p_, job);
    prefetch_operands(p_, job.place, strip());
    const OwnScales scales(p_, job, first_row());
    OwnWeights weights(p_, first_row());
    Sums sums{};
    pin(sums);
    add_stages(job, stages, tokens, scales, weights, sums);
    const BothRows units = weights.units(scales.globals(cursor_.stage()));
    release();

    const Results<kFlavour> results(sums, tokens);
    const uint32_t suspects =
        uniform(strip_suspects(weights.suspects() | results.template tiny_rows<kWide>(), is_unfit,
                               job.place.weights - strip() * kStripWeights));
    results.apply_late_globals(late_globals_of<kWide>(p_, job));
    const int weight = first_weight<kFlavour>() + first_row();
    const BothRows bias = job.takes_bias ? biases_of(p_, job.place, weight) : BothRows{};
    const bool finishes = p_.has_epilogue && uniform(job.is_whole) != 0;
    results.finish_and_store(p_, job.place, job.destination, weight, suspects, units, bias,
                             job.adds, finishes,
                             finishes ? terms_of(p_, job.place, weight) : ColumnTerms{});
    return suspects;
  }

  BLOCKSCALE_DEVICE void release() {
    __syncwarp();
    if (is_leader_) cursor_.empty().arrive();
    if constexpr (kIsPaired) cursor_.empty().arrive_at_twin(blockIdx.x % 2 ^ 1);
    cursor_.advance();
  }

  // The last stage stays held, for its global scales.
  BLOCKSCALE_DEVICE void add_stages(const Job& job, int stages, int tokens, const OwnScales& scales,
                                    OwnWeights& weights, Sums& sums) {
    int halves =
        2 * stages - (kUsesWgmma && !kIsPaired ? static_cast<int>(uniform(job.is_short)) : 0);
    const bool has_weights =
        uniform(first_weight<kFlavour>() + static_cast<int>(threadIdx.x / 128 * 64) <
                job.place.weights) != 0;
    cursor_.wait_until_full();
    if (!has_weights) {
#pragma unroll 1
      for (; halves > 2; halves -= 2) {
        release();
        cursor_.wait_until_full();
      }
      return;
    }
    weights.set_globals(scales.globals(cursor_.stage()));
#pragma unroll 1
    while (true) {
      weights.set_factors(cursor_.stage(), scales.load(cursor_.stage()), sums);
      if constexpr (kIsPaired) {
        add_both_halves(tokens, weights, sums);
      } else {
        add_half(0, tokens, weights, sums);
        if (kUsesWgmma && halves == 1) return;
        add_half(1, tokens, weights, sums);
      }
      halves -= 2;
      if (halves == 0) return;
      release();
      cursor_.wait_until_full();
    }
  }

  BLOCKSCALE_DEVICE uint32_t rows_of(int half) const {
    return token_rows(p_, cursor_.stage() + Layout::kTokens, half);
  }

  BLOCKSCALE_DEVICE void add_half(int half, int tokens, OwnWeights& weights, Sums& sums) const {
    const Fragments fragments = weights.decode(cursor_.stage(), half);
    if constexpr (kUsesWgmma) {
      add_half_by_warpgroup<kWide, kMostTokens>(sums, fragments, tokens, rows_of(half));
    } else {
#pragma unroll
      for (int group = 0; group < kMostTokens / 8; ++group) {
        if (group > 0 && 8 * group >= tokens) break;
        multiply_by_warp<kWide>(
            &sums[4 * group], fragments,
            load_tokens(cursor_.stage() + Layout::kTokens, token_offset_, half, group));
      }
    }
  }

  // With only one other warpgroup, each product's weights are decoded while those before it run.
  BLOCKSCALE_DEVICE void add_both_halves(int tokens, OwnWeights& weights, Sums& sums) const {
    const auto add = [&]<int kWidth>() {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Fragments fragments = weights.decode(cursor_.stage(), half);
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          pin(fragments[step]);
          begin_products();
          multiply_by_warpgroup<kWide, kWidth>(sums, fragments[step], rows_of(half) + 2 * step);
        }
      }
      commit_products();
      finish_products(sums);
    };
    // Only a small group's tile is narrower than 128.
    if (tokens > kUsualPairedTokens) {
      with_tile_width<kUsualPairedTokens + kTokenStep, kMostTokens>(tokens, add);
    } else if (tokens > 64) {
      with_tile_width<128, kUsualPairedTokens>(tokens, add);
    } else {
      add.template operator()<64>();
    }
  }

  const Product& p_;
  Cursor cursor_;
  uint32_t token_offset_;
  bool is_leader_;
};

constexpr int registers_of(Flavour flavour) {
  if (flavour == Flavour::kPaired) return 168;
  return flavour == Flavour::kFew ? 64 : (flavour == Flavour::kNarrow ? 80 : 96);
}

template <DataType kCodes, DataType kScale, DataType kWide, Flavour kFlavour>
__global__ void __maxnreg__(registers_of(kFlavour)) product(const __grid_constant__ Product p) {
  uint8_t* memory = block_memory();
  using OwnLoader = Loader<type_info(kCodes).bits, stage_scales(kScale), kFlavour>;
  auto& control = *reinterpret_cast<Control*>(memory);
  if (threadIdx.x < kMostRingSize) {
    control.full[threadIdx.x].init(OwnLoader::OwnCopier::kArrivals);
    control.empty[threadIdx.x].init(kTileWeights / 16);
  }
  if (threadIdx.x - 32 < Control::kJobs) control.planned[threadIdx.x - 32].init(1);
  if constexpr (kFlavour != Flavour::kPortable) prefetch_maps(p);
  warm_parameters(p, blockDim.x);
  constexpr bool kIsPaired = kFlavour == Flavour::kPaired;
  __syncwarp();
  if constexpr (kIsPaired) {
    sync_cluster();
  } else {
    __syncthreads();
  }
  if (uniform(threadIdx.x < summing_threads(kFlavour)) != 0) {
    if constexpr (kFlavour == Flavour::kWide) asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    if constexpr (kIsPaired) asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    Summer<kCodes, kScale, kWide, kFlavour>(p, memory).run();
  } else {
    if constexpr (kFlavour == Flavour::kWide) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if constexpr (kIsPaired) asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    OwnLoader(p, memory).run();
  }
  if constexpr (kIsPaired) {
    // Neither block may leave while the other can still signal its barriers.
    __syncwarp();
    sync_cluster();
  }
}

template <Flavour kFlavour>
ProductKernel product_for(const KernelTypes& types) {
  return kernel_for(types, []<DataType kCodes, DataType kScale, DataType kWide>(
                               TypeTag<kCodes>, TypeTag<kScale>, TypeTag<kWide>) {
    return product<kCodes, kScale, kWide, kFlavour>;
  });
}

}  // namespace blockscale::cuda::fused
