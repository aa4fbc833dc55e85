// The fused product. A thread block stays on its multiprocessor for the whole problem. Each of its
// four summing warpgroups decodes 64 weights into registers and multiplies them by the tile's
// tokens in shared memory, while the other three keep the tensor cores or the decoding busy.
#pragma once

#include "engines/cuda/fused/loader.cuh"
#include "engines/cuda/fused/results.cuh"
#include "engines/cuda/fused/weights.cuh"

namespace blockscale::cuda::fused {

// Calls use.operator()<width>() for a width from kLeast to kMost.
template <int kLeast, int kMost, int kWidest = kMost, class Use>
BLOCKSCALE_DEVICE void with_tile_width(int tokens, const Use& use) {
  // The widest is the most usual, so it is told apart first.
  constexpr int kMiddle =
      kMost == kWidest ? kMost - kTokenStep : (kLeast + kMost) / 2 / kTokenStep * kTokenStep;
  if constexpr (kLeast == kMost) {
    use.template operator()<kLeast>();
  } else if (tokens <= kMiddle) {
    with_tile_width<kLeast, kMiddle, kWidest>(tokens, use);
  } else {
    with_tile_width<kMiddle + kTokenStep, kMost, kWidest>(tokens, use);
  }
}

// It only starts the product. `rows` counts 16 bytes.
template <DataType kWide, int kWidth, size_t kCount>
BLOCKSCALE_DEVICE void multiply_by_warpgroup(std::array<float, kCount>& sums,
                                             const Fragment& weights, uint32_t rows) {
  constexpr int kFirst = kWidth <= 128 ? kWidth : 128;
  multiply<kWide, kWide, kFirst>(sums, weights, matrix_descriptor(rows), 1);
  if constexpr (kWidth > kFirst)
    multiply<kWide, kWide, kWidth - kFirst, kFirst / 2>(sums, weights,
                                                        matrix_descriptor(rows + 8 * kFirst), 1);
}

template <DataType kCodes, DataType kScale, DataType kWide, Flavour kFlavour>
class Summer {
  static constexpr int kBits = type_info(kCodes).bits;
  static constexpr int kMostTokens = most_tokens(kFlavour);
  static constexpr bool kIsPaired = kFlavour == Flavour::kPaired;
  static constexpr bool kUsesWgmma = uses_wgmma(kFlavour);
  using Layout = StageLayout<kBits, block_weights(kFlavour)>;
  using Sums = TileSums<kFlavour>;
  using OwnWeights = Weights<kCodes, kScale, kWide, kFlavour>;

 public:
  BLOCKSCALE_DEVICE Summer(const Product& p, uint8_t* memory)
      : p_(p),
        cursor_(memory, p.tiling, kFlavour, kBits),
        token_offset_(own_token_offset(p.tiling.tokens)),
        is_leader_(opaque(threadIdx.x % 32) == 0) {}

  BLOCKSCALE_DEVICE void run() {
#pragma unroll 1
    for (;; cursor_.next_job()) {
      cursor_.wait_until_planned();
      const Job& job = cursor_.job();
      const auto stages = static_cast<int>(uniform(job.stages));
      if (stages == 0) return;
      const auto tokens = static_cast<int>(uniform(job.place.tokens));
      OwnWeights weights(p_, job, first_row());
      Sums sums{};
      pin(sums);
      add_stages(job, stages, tokens, weights, sums);
      const BothRows units{weights.unit(cursor_.stage(), 0), weights.unit(cursor_.stage(), 1)};
      release();

      const Results<kFlavour> results(sums, tokens);
      report(job, weights.suspects() | results.template tiny_rows<kWide>());
      if (kWide == DataType::BFLOAT16 && p_.tokens.late_globals != nullptr)
        results.scale_tokens(p_.tokens.late_globals + job.token_row);
      const int weight = first_weight<kFlavour>() + first_row();
      results.store(job.destination, weight, job.place.weights - weight, units,
                    job.takes_bias ? biases_of(p_, job.place, weight) : BothRows{}, job.adds);
    }
  }

 private:
  BLOCKSCALE_DEVICE static int first_row() { return static_cast<int>(threadIdx.x / 4 * 2); }

  BLOCKSCALE_DEVICE void release() {
    __syncwarp();
    if (is_leader_) cursor_.empty().arrive();
    if constexpr (kIsPaired) cursor_.empty().arrive_at_twin(blockIdx.x % 2 ^ 1);
    cursor_.advance();
  }

  // The last stage stays held, for its global scales.
  BLOCKSCALE_DEVICE void add_stages(const Job& job, int stages, int tokens, OwnWeights& weights,
                                    Sums& sums) {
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
    if constexpr (kScale == DataType::FP8_E4M3) weights.read_global_scales(cursor_.stage());
#pragma unroll 1
    while (true) {
      weights.set_factors(cursor_.stage(), weights.load_scales(cursor_.stage()), sums);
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

  BLOCKSCALE_DEVICE uint32_t token_rows(int half) const {
    return (shared_address(cursor_.stage() + Layout::kTokens) & 0x3ffff) / 16 +
           half * p_.tiling.tokens * 8;
  }

  // The other three warpgroups fill the waits.
  BLOCKSCALE_DEVICE void add_half(int half, int tokens, OwnWeights& weights, Sums& sums) const {
    Fragments fragments = weights.decode(cursor_.stage(), half);
    if constexpr (kUsesWgmma) {
      for (Fragment& fragment : fragments) pin(fragment);
      with_tile_width<kTokenStep, kMostTokens>(tokens, [&]<int kWidth>() {
        begin_products();
#pragma unroll
        for (int step = 0; step < 4; ++step)
          multiply_by_warpgroup<kWide, kWidth>(sums, fragments[step], token_rows(half) + 2 * step);
        commit_products();
        finish_products(sums);
      });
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
          multiply_by_warpgroup<kWide, kWidth>(sums, fragments[step], token_rows(half) + 2 * step);
        }
      }
      commit_products();
      finish_products(sums);
    };
    // Only a small group's tile is narrower than 128.
    if (tokens > 64) {
      with_tile_width<128, kMostTokens>(tokens, add);
    } else {
      add.template operator()<64>();
    }
  }

  // `suspects` has a bit for each of the thread's weights.
  BLOCKSCALE_DEVICE void report(const Job& job, uint32_t suspects) const {
    suspects = uniform(suspects << first_row() % 16);
    if (!is_leader_) return;
    uint16_t* stored =
        &p_.suspects[job.share].weights[first_weight<kFlavour>() / 16 + threadIdx.x / 32];
    __stwb(stored, job.adds ? *stored | suspects : suspects);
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
  extern __shared__ __align__(1024) uint8_t memory[];  // NOLINT(modernize-avoid-c-arrays)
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
    // They write to global memory only after a stage has come, and so after the previous kernel.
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
