// The fused product. A thread block stays on its multiprocessor for the whole problem. Each of its
// four summing warpgroups decodes 64 weights into registers and multiplies them by the tile's
// tokens in shared memory, while the other three keep the tensor cores or the decoding busy.
#pragma once

#include "engines/cuda/fused/loader.cuh"
#include "engines/cuda/fused/weights.cuh"

namespace blockscale::cuda::fused {

enum class Flavour { kPortable, kNarrow, kWide };

constexpr int most_tokens(Flavour flavour) {
  return flavour == Flavour::kWide ? kWideTokens : kNarrowTokens;
}

// Calls use.operator()<width>() for a width from kLeast to kMost.
template <int kLeast, int kMost, class Use>
BLOCKSCALE_DEVICE void with_tile_width(int tokens, const Use& use) {
  constexpr int kMiddle = (kLeast + kMost) / 2 / kTokenStep * kTokenStep;
  if constexpr (kLeast == kMost) {
    use.template operator()<kLeast>();
  } else if (tokens <= kMiddle) {
    with_tile_width<kLeast, kMiddle>(tokens, use);
  } else {
    with_tile_width<kMiddle + kTokenStep, kMost>(tokens, use);
  }
}

// sums += half a stage's weights times the rows at `rows`.
template <DataType kWide, Flavour kFlavour>
BLOCKSCALE_DEVICE void multiply_half(Sums& sums, Fragments& weights, uint32_t rows, int tokens) {
  if constexpr (kFlavour == Flavour::kPortable) {
    const uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < kNarrowTokens; first += kTokenStep) {
      if (first >= tokens) break;
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const Fragment b =
            load_matrices(rows + StageLayout<8>::token_offset(first + lane / 16 * 8 + lane % 8,
                                                              step * 32 + lane / 8 % 2 * 16));
        multiply_in_warp<kWide>(&sums[first / 2], weights[step], b[0], b[1]);
        multiply_in_warp<kWide>(&sums[first / 2 + 4], weights[step], b[2], b[3]);
      }
    }
  } else {
    for (Fragment& fragment : weights) pin(fragment);
    with_tile_width<kTokenStep, most_tokens(kFlavour)>(tokens, [&]<int kWidth>() {
      begin_products();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        multiply<kWide, kWide, kWidth>(sums, weights[step],
                                       matrix_descriptor((rows & 0x3ffff) / 16 + 2 * step), 1);
      }
      commit_products();
      finish_products(sums);
    });
  }
}

// Calls visit(token, the sums of the thread's two weights) for its tokens in the tile.
template <int kMostTokens, class Visit>
BLOCKSCALE_DEVICE void for_each_token(Sums& sums, int tokens, const Visit& visit) {
  const auto own = static_cast<int>(threadIdx.x % 4 * 2);
#pragma unroll
  for (int at = 0; at < kMostTokens / 4; ++at) {
    const int token = at / 2 * 8 + at % 2;
    if (token % kTokenStep == 0 && token >= tokens) break;
    if (token + own < tokens)
      visit(token, sums[at / 2 * 4 + at % 2], sums[at / 2 * 4 + 2 + at % 2]);
  }
}

// `suspects` has a bit for each of the thread's weights.
template <DataType kWide, int kMostTokens>
BLOCKSCALE_DEVICE void store_sums(const Product& p, const Job& job, Sums& sums, int tokens,
                                  const std::array<float, 2>& units, uint32_t suspects) {
  const auto weight = static_cast<int>(threadIdx.x / 4 * 2);
  const auto own = static_cast<int>(threadIdx.x % 4 * 2);
  if constexpr (kWide == DataType::BFLOAT16) {
    // Zero wraps round to the largest.
    const auto order = [](float sum) { return 2 * bits_of(sum) - 1; };
    std::array<uint32_t, 2> least{~0U, ~0U};
    for_each_token<kMostTokens>(sums, tokens, [&](int, float x, float y) {
      least = {min(least[0], order(x)), min(least[1], order(y))};
    });
    suspects |=
        (least[0] < order(kLeastSafeSum) ? 1 : 0) | (least[1] < order(kLeastSafeSum) ? 2 : 0);
    if (p.tokens.late_globals != nullptr) {
      const float* factors = p.tokens.late_globals + job.token_row + own;
      for_each_token<kMostTokens>(sums, tokens, [&](int token, float& x, float& y) {
        x *= factors[token];
        y *= factors[token];
      });
    }
  }
  suspects = uniform(suspects << weight % 16);
  if (threadIdx.x % 32 == 0) {
    uint16_t& stored = job.suspects->weights[threadIdx.x / 32];
    stored = job.adds ? stored | suspects : suspects;
  }

  std::array<float, 2> bias{};
  if (job.takes_bias) bias = {bias_of(p, job.place, weight), bias_of(p, job.place, weight + 1)};
  const Destination to = job.destination;
  const int count = job.place.weights - weight;
  const bool adds = job.adds;
  to.with_type([&]<class Item>(Item* first) {
    first += own * to.pitch + weight * to.step;
    for_each_token<kMostTokens>(sums, tokens, [&](int token, float x, float y) {
      Item* at = first + token * to.pitch;
      if constexpr (std::is_same_v<Item, float>) {
        if (adds) bias = {count > 0 ? at[0] : 0, count > 1 ? at[to.step] : 0};
      }
      to.store(at, count, fmaf(x, units[0], bias[0]), fmaf(y, units[1], bias[1]));
    });
  });
}

template <DataType kCodes, DataType kWide, Flavour kFlavour>
BLOCKSCALE_DEVICE void sum_jobs(const Product& p, uint8_t* memory) {
  constexpr int kBits = type_info(kCodes).bits;
  Cursor cursor(memory, p.tiling, kBits);
  const auto release = [&] {
    __syncwarp();
    if (threadIdx.x % 32 == 0) cursor.empty().arrive();
    cursor.advance();
  };
#pragma unroll 1
  for (int index = 0;; index = index + 1 == Control::kJobs ? 0 : index + 1) {
    cursor.wait_until_full();
    const Job& job = cursor.control().jobs[index];
    auto halves = static_cast<int>(uniform(2 * job.stages));
    if (halves == 0) return;
    halves -= static_cast<int>(uniform(job.is_short));
    const auto tokens = static_cast<int>(uniform(job.place.tokens));
    const bool has_weights =
        uniform(static_cast<int>(threadIdx.x / 128 * 64) < job.place.weights) != 0;
    Weights<kCodes, kWide> weights(p, job, cursor.stage());
    Sums sums{};
    pin(sums);
#pragma unroll 1
    while (true) {
      const uint8_t* stage = cursor.stage();
      if (has_weights) {
        weights.read_scales(stage, sums);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (half == halves) break;
          Fragments fragments = weights.decode(stage, half);
          multiply_half<kWide, kFlavour>(
              sums, fragments,
              shared_address(stage) + StageLayout<kBits>::kTokens + half * p.tiling.tokens * 128,
              tokens);
        }
      }
      halves -= 2;
      if (halves <= 0) break;
      release();
      cursor.wait_until_full();
    }
    const std::array units{weights.unit(cursor.stage(), 0), weights.unit(cursor.stage(), 1)};
    release();
    store_sums<kWide, most_tokens(kFlavour)>(p, job, sums, tokens, units, weights.suspects());
  }
}

template <DataType kCodes, DataType kWide, Flavour kFlavour>
BLOCKSCALE_DEVICE void run_product(const Product& p) {
  extern __shared__ __align__(1024) uint8_t memory[];  // NOLINT(modernize-avoid-c-arrays)
  auto& control = *reinterpret_cast<Control*>(memory);
  if (threadIdx.x < kMostRingSize) {
    control.full[threadIdx.x].init(kLoadingThreads + 1);
    control.empty[threadIdx.x].init(kSummingThreads / 32);
  }
  __syncthreads();
  if (uniform(threadIdx.x < kSummingThreads) != 0) {
    // They touch global memory only after a stage has come, and so after the previous kernel.
    if constexpr (kFlavour == Flavour::kWide) asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    sum_jobs<kCodes, kWide, kFlavour>(p, memory);
  } else {
    if constexpr (kFlavour == Flavour::kWide) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    Loader<type_info(kCodes).bits, kFlavour != Flavour::kPortable>(p, memory).run();
  }
}

template <DataType kCodes, DataType kWide, Flavour kFlavour>
__global__ void __maxnreg__(kFlavour == Flavour::kNarrow ? 80 : 96)
    product(const __grid_constant__ Product p) {
  run_product<kCodes, kWide, kFlavour>(p);
}

template <Flavour kFlavour>
ProductKernel product_for(DataType weights, DataType tokens) {
  using enum DataType;
  const DataType codes =
      weights == FP8_E5M2 ? FP8_E4M3 : (weights == FP6_E3M2 ? FP6_E2M3 : weights);
  ProductKernel kernel = nullptr;
  visit_type<FP4_E2M1, FP6_E2M3, FP8_E4M3, MXINT8>(codes, [&]<DataType kCodes>() {
    kernel = tokens == HALF ? product<kCodes, HALF, kFlavour> : product<kCodes, BFLOAT16, kFlavour>;
  });
  return kernel;
}

}  // namespace blockscale::cuda::fused
