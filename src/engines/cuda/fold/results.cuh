// Where a summing warpgroup's sums go: to the cluster that finishes their tile, or into c.
#pragma once

#include <cuda_bf16.h>

#include "engines/cuda/fold/summer.cuh"

namespace blockscale::cuda::fold {

// The place of this warp's twin in a cluster, among all summing warps.
BLOCKSCALE_DEVICE int hand_over_slot(int cluster) {
  return (cluster * kClusterSize + block_in_cluster()) * kSummingWarps + summing_warp();
}

// Calls visit(four sums, their place in memory).
template <int kWidth, class Visit>
BLOCKSCALE_DEVICE void for_each_handed_over(const Product& p, int cluster, TileSums& sums,
                                            const Visit& visit) {
  constexpr int64_t kEachPart = kWidth / 8;
  constexpr int64_t kQuads = kParts * kEachPart;
  float4* mine = reinterpret_cast<float4*>(p.handed_over) + hand_over_slot(cluster) * kQuads * 32 +
                 threadIdx.x % 32;
#pragma unroll
  for (int64_t quad = 0; quad < kQuads; ++quad)
    visit(&sums[quad / kEachPart][quad % kEachPart * 4], mine + quad * 32);
}

// Neighbours are swapped in memory. That steers the assembler to give each sum and the product
// that is added to it different register banks, which measures 1% faster with FP4 weights.
template <int kWidth>
BLOCKSCALE_DEVICE void hand_over(const Product& p, TileSums& sums) {
  for_each_handed_over<kWidth>(p, cluster_index(), sums, [](const float* four, float4* place) {
    asm("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(place), "f"(four[1]), "f"(four[0]),
        "f"(four[3]), "f"(four[2])
        : "memory");
  });
  __syncwarp();
  if (threadIdx.x % 32 == 0) {
    asm volatile("st.release.gpu.u32 [%0], 1;" ::"l"(p.flags + hand_over_slot(cluster_index()))
                 : "memory");
  }
}

// Waits only for a cluster of a lower number. That one started earlier, and waits for nothing
// before it hands over.
template <int kWidth>
BLOCKSCALE_DEVICE void take_over(const Product& p, int cluster, TileSums& sums) {
  for (uint32_t is_ready = 0; __any_sync(kWholeWarp, is_ready == 0);) {
    asm volatile("ld.acquire.gpu.u32 %0, [%1];"
                 : "=r"(is_ready)
                 : "l"(p.flags + hand_over_slot(cluster))
                 : "memory");
  }
  for_each_handed_over<kWidth>(p, cluster, sums, [](float* four, const float4* place) {
    const float4 theirs = __ldcg(place);
    four[1] += theirs.x;
    four[0] += theirs.y;
    four[3] += theirs.z;
    four[2] += theirs.w;
  });
  __syncwarp();
}

// What turns a thread's sums from folded units into results.
struct FinalFactors {
  std::array<TokenFactors<kPartTokens>, kParts> tokens;
  std::array<float, 2> weights;

  BLOCKSCALE_DEVICE FinalFactors(const Notes& notes, const WeightRows& rows) {
    const uint16_t* factors = &notes.weight_factors[kFinalFactors][own_weight(rows)];
    weights = {float_of(uint32_t{factors[0]} << 16),
               float_of(uint32_t{factors[rows.second]} << 16)};
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      tokens[part] = token_factors<kPartTokens>(notes, kFinalFactors, part * kPartTokens);
  }

  BLOCKSCALE_DEVICE float result(const TileSums& sums, int part, int at) const {
    const uint32_t pair = tokens[part][at / 4];
    const float token = float_of(at % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
    return sums[part][at] * (token * weights[weight_of_sum(at)]);
  }

  // Two neighbours as BF16. Rounding commutes with a power of two, so the products come last.
  BLOCKSCALE_DEVICE uint32_t result_pair(const TileSums& sums, int part, int at) const {
    const uint32_t weight = __byte_perm(bits_of(weights[weight_of_sum(at)]), 0, 0x3232);
    return multiply_bf16(round_to_bf16(sums[part][at], sums[part][at + 1]),
                         multiply_bf16(tokens[part][at / 4], weight));
  }
};

// The sums lie transposed in the registers, and are turned on their way into a box. This is where
// the thread's lane points for the first 16 tokens.
BLOCKSCALE_DEVICE uint32_t own_box_row() {
  const uint32_t lane = threadIdx.x % 32;
  return (lane / 16 * 8 + lane % 8) * 128 +
         (((summing_warp() % 4 * 2 + lane / 8 % 2) ^ lane % 8) << 4);
}

// The warpgroup's box of this index in its tile goes to `corner` of c, after fill(its address).
template <int kWeightBits, class Fill>
BLOCKSCALE_DEVICE void send_box(const Product& p, Shared<kWeightBits>& shared, int box,
                                const Tile& corner, const Fill& fill) {
  constexpr int kBoxes = Shared<kWeightBits>::kBoxes;
  const int warpgroup = summing_warp() / 4;
  const bool is_leader = threadIdx.x % 128 == 0;
  const void* buffer = &shared.results[warpgroup][box % kBoxes];
  if (box == 0 || box >= kBoxes) {
    if (is_leader) box == 0 ? wait_for_stores<0>() : wait_for_stores<kBoxes - 1>();
    sync_warpgroup(warpgroup);
  }
  fill(shared_address(buffer));
  publish_to_copy_engine();
  sync_warpgroup(warpgroup);
  if (!is_leader) return;
  store_box(p.c_map, buffer, corner.weight, corner.token, corner.batch, evict_first_policy());
  commit_stores();
}

template <int kWidth, int kWeightBits>
BLOCKSCALE_DEVICE void store_by_map(const Product& p, Shared<kWeightBits>& shared, const Tile& tile,
                                    const TileSums& sums, const FinalFactors& factors) {
  constexpr int kStoreTokens = store_tokens(kWidth);
  const uint32_t own_row = own_box_row();
#pragma unroll
  for (int box = 0; box < kParts * kWidth / kStoreTokens; ++box) {
    const Tile corner{tile.batch, tile.token + box * kStoreTokens,
                      tile.weight + summing_warp() / 4 * kStoreWeights};
    send_box(p, shared, box, corner, [&](uint32_t buffer) {
#pragma unroll
      for (int row = 0; row < kStoreTokens; row += 16) {
        const int token = box * kStoreTokens + row;
        const auto pair = [&](int at) {
          return factors.result_pair(sums, token / kWidth, token % kWidth / 2 + at);
        };
        store_matrices_transposed(buffer + own_row + row * 128,
                                  {pair(0), pair(2), pair(4), pair(6)});
      }
    });
  }
}

// Calls use.operator()<what c stores>(the conversion to it).
template <class Use>
BLOCKSCALE_DEVICE void with_result_type(DataType type, const Use& use) {
  if (type == DataType::FLOAT) {
    use.template operator()<float>([](float sum) { return sum; });
  } else if (type == DataType::BFLOAT16) {
    use.template operator()<__nv_bfloat16>([](float sum) { return __float2bfloat16_rn(sum); });
  } else {
    const auto kind = type == DataType::FP8_E5M2 ? __NV_E5M2 : __NV_E4M3;
    use.template operator()<uint8_t>(
        [&](float sum) { return __nv_cvt_float_to_fp8(sum, __NV_SATFINITE, kind); });
  }
}

// For any strides. Eight lanes write eight neighbours.
template <int kWidth, class Stored, class Convert>
BLOCKSCALE_DEVICE void store_each(const Product& p, const Tile& tile, const TileSums& sums,
                                  const FinalFactors& factors, const Convert& convert) {
  const Matrix c = matrix_at(p.c, p.shape, tile.batch);
  const int token = tile.token + static_cast<int>(threadIdx.x % 4) * 2;
  const int weight = tile.weight + own_weight({});
  const int tokens = static_cast<int>(p.shape.rows()) - token;
  const int weights = static_cast<int>(p.shape.columns()) - weight;
  Stored* row = reinterpret_cast<Stored*>(c.base) + c.origin + token * c.down.stride +
                weight * c.across.stride;
#pragma unroll
  for (int at = 0; at < kParts * kWidth; at += at % 2 == 0 ? 1 : 7) {
    const auto result = [&](int which) {
      return convert(factors.result(sums, at / kWidth, at % kWidth / 8 * 4 + which * 2 + at % 2));
    };
    if (at < tokens && weights > 0) row[0] = result(0);
    if (at < tokens && weights > 8) row[8 * c.across.stride] = result(1);
    row += (at % 2 == 0 ? 1 : 7) * c.down.stride;
  }
}

template <int kWidth, int kWeightBits>
BLOCKSCALE_DEVICE void store_results(const Product& p, Shared<kWeightBits>& shared,
                                     const Tile& tile, const TileSums& sums,
                                     const FinalFactors& factors) {
  if (p.has_c_map) {
    store_by_map<kWidth>(p, shared, tile, sums, factors);
  } else {
    with_result_type(p.c.type, [&]<class Stored>(const auto& convert) {
      store_each<kWidth, Stored>(p, tile, sums, factors, convert);
    });
  }
}

}  // namespace blockscale::cuda::fold
