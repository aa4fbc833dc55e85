// The kernel after the product. It adds the shares of split tiles in a fixed order, computes again
// in FP64 what the product could not do exactly, and zeroes the rows that no group has.
#include "engines/cuda/fused/tiles.cuh"
#include "engines/cuda/kernels/chunk.cuh"

namespace blockscale::cuda::fused {
namespace {

constexpr int kFinishThreads = 128;

// A thread block's part of a tile: every `token_step`-th token from `first_token`.
struct Part {
  Place place;
  int first_share;
  int shares;
  int first_token = 0;
  int token_step = 1;
};

BLOCKSCALE_DEVICE uint32_t unfit_tokens(const Suspects& suspects) {
  return *reinterpret_cast<const uint32_t*>(&suspects.tokens);
}

BLOCKSCALE_DEVICE bool has_suspects(const Suspects& suspects) {
  const auto* fours = reinterpret_cast<const uint4*>(&suspects.weights);
  const auto any = [](const uint4& four) { return four.x | four.y | four.z | four.w; };
  return (any(fours[0]) | any(fours[1]) | unfit_tokens(suspects)) != 0;
}

// By a whole warp.
BLOCKSCALE_DEVICE double exact_sum(const MatmulProblem& p, int batch, int token, int weight) {
  double sum = 0;
  for (int64_t k = int64_t{kChunk} * (threadIdx.x % 32); k < p.k; k += int64_t{32} * kChunk) {
    std::array<double, kChunk> products;
    products.fill(1);
#pragma unroll 1
    for (int factor = 0; factor < 6; ++factor) {
      const View& view = view_of(factor < 3 ? p.a : p.b, factor % 3);
      if (!view.is_present()) continue;
      const Chunk values =
          load_chunk(matrix_at(view, p.shape, batch).row(factor < 3 ? token : weight), k, kChunk);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) products[i] *= values[i];
    }
#pragma unroll
    for (const double product : products) sum += product;
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  return sum;
}

__device__ __noinline__ void recompute(const Product& p, Part part) {
  const Place& place = part.place;
  const Destination to = Destination::in_c(p, place);
  auto turn = static_cast<int>(threadIdx.x / 32);
  for (int weight = 0; weight < place.weights; ++weight) {
    uint32_t is_suspect = 0;
    for (int share = 0; share < part.shares; ++share) {
      const Suspects& suspects = p.suspects[part.first_share + share];
      is_suspect |= unfit_tokens(suspects) | (suspects.weights[weight / 16] >> weight % 16 & 1);
    }
    for (int token = part.first_token; is_suspect != 0 && token < place.tokens;
         token += part.token_step) {
      if (++turn % (kFinishThreads / 32) != 0) continue;
      const double sum =
          exact_sum(p.problem, place.batch, place.token + token, place.weight + weight) +
          bias_of(p, place, weight);
      to.with_type([&](auto* first) {
        to.store(first + token * to.pitch + weight * to.step, threadIdx.x % 32 == 0 ? 1 : 0,
                 static_cast<float>(sum), 0);
      });
    }
  }
}

// A thread adds four neighbouring weights, for two tokens at a time.
BLOCKSCALE_DEVICE void add_shares(const Product& p, const Part& part, const Destination& to,
                                  const float* partial_sums) {
  constexpr int kAcross = kTileWeights / 4;
  constexpr int kTokensAtOnce = 2;
  constexpr int kSharesAtOnce = 4;
  const auto weight = static_cast<int>(threadIdx.x % kAcross * 4);
  const int count = part.place.weights - weight;
  if (count <= 0) return;
  std::array<float, 4> bias;
#pragma unroll
  for (int at = 0; at < 4; ++at) bias[at] = bias_of(p, part.place, weight + at);
  const auto* fours = reinterpret_cast<const float4*>(partial_sums + weight);
  const int step = part.token_step * (kFinishThreads / kAcross);
#pragma unroll 1
  for (int token = part.first_token + static_cast<int>(threadIdx.x / kAcross) * part.token_step;
       token < part.place.tokens; token += kTokensAtOnce * step) {
    const auto has = [&](int which) { return token + which * step < part.place.tokens; };
    std::array<float4, kTokensAtOnce> sums{};
#pragma unroll 1
    for (int share = 0; share < part.shares; share += kSharesAtOnce) {
      std::array<float4, size_t{kTokensAtOnce} * kSharesAtOnce> loaded{};
#pragma unroll
      for (int at = 0; at < kTokensAtOnce * kSharesAtOnce; ++at) {
        const int which = at % kTokensAtOnce;
        if (has(which) && share + at / kTokensAtOnce < part.shares)
          loaded[at] = __ldcg(
              fours +
              ((share + at / kTokensAtOnce) * p.tiling.tokens + token + which * step) * kAcross);
      }
#pragma unroll
      for (int at = 0; at < kTokensAtOnce * kSharesAtOnce; ++at) {
        float4& sum = sums[at % kTokensAtOnce];
        sum = {sum.x + loaded[at].x, sum.y + loaded[at].y, sum.z + loaded[at].z,
               sum.w + loaded[at].w};
      }
    }
    to.with_type([&](auto* first) {
#pragma unroll
      for (int which = 0; which < kTokensAtOnce; ++which) {
        if (!has(which)) break;
        auto* at = first + (token + which * step) * to.pitch + weight * to.step;
        to.store(at, count, sums[which].x + bias[0], sums[which].y + bias[1]);
        to.store(at + 2 * to.step, count - 2, sums[which].z + bias[2], sums[which].w + bias[3]);
      }
    });
  }
}

// The thread blocks take the tiles of the last round in turn.
BLOCKSCALE_DEVICE Part own_part(const TileMap& map, const Schedule& schedule) {
  const int left = schedule.shared_stages / schedule.stages;
  const auto block = static_cast<int>(blockIdx.x);
  if (left == 0 || block >= static_cast<int>(gridDim.x) / left * left) return {};
  const int index = block % left;
  const int first = schedule.sharer_of(index * schedule.stages);
  const int tile = schedule.whole_tiles + index;
  return {map.place_of(tile), share_index(schedule, tile, first),
          schedule.sharer_of((index + 1) * schedule.stages - 1) - first + 1, block / left,
          static_cast<int>(gridDim.x) / left};
}

BLOCKSCALE_DEVICE void check_whole_tiles(const Product& p, const TileMap& map, int whole_tiles) {
  bool is_suspect = false;
  for (int64_t tile = blockIdx.x + int64_t{gridDim.x} * threadIdx.x; tile < whole_tiles;
       tile += int64_t{gridDim.x} * kFinishThreads)
    is_suspect |= has_suspects(p.suspects[tile]);
  if (__syncthreads_or(is_suspect) == 0) return;
  for (auto tile = static_cast<int>(blockIdx.x); tile < whole_tiles;
       tile += static_cast<int>(gridDim.x)) {
    if (has_suspects(p.suspects[tile])) recompute(p, {map.place_of(tile), tile, 1});
  }
}

BLOCKSCALE_DEVICE void zero_rows(const Product& p, int first_row) {
  for (auto row = static_cast<int>(first_row + blockIdx.x); row < p.problem.m();
       row += static_cast<int>(gridDim.x)) {
    const Destination to = Destination::in_c(p, {.token = row});
    to.with_type([&](auto* first) {
      for (auto weight = static_cast<int>(2 * threadIdx.x); weight < p.tiling.weights;
           weight += 2 * kFinishThreads)
        to.store(first + weight * to.step, p.tiling.weights - weight, 0, 0);
    });
  }
}

// It starts once the product has waited for all earlier kernels, so the offsets are final.
__global__ void __maxnreg__(64) finish(const __grid_constant__ Product p) {
  extern __shared__ __align__(8) uint8_t table[];  // NOLINT(modernize-avoid-c-arrays)
  admit_next_kernel();
  const TileMap map(p, table);
  map.scan();
  const Schedule schedule = p.tiling.schedule(map.tiles());
  const Part part = own_part(map, schedule);
  const Destination to = Destination::in_c(p, part.place);
  const float* partial_sums = partial_sums_of(p, schedule, part.first_share);
  wait_for_previous_kernel();
  const auto thread = static_cast<int>(threadIdx.x);
  const bool is_suspect =
      thread < part.shares && has_suspects(p.suspects[part.first_share + thread]);
  if (part.shares > 1) add_shares(p, part, to, partial_sums);
  if (__syncthreads_or(is_suspect) != 0) recompute(p, part);
  if (schedule.whole_tiles > 0) check_whole_tiles(p, map, schedule.whole_tiles);
  zero_rows(p, map.first_spare_row());
}

}  // namespace

bool prepare_kernels(ProductKernel product, int shared_bytes) {
  check(cudaFuncSetAttribute(product, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserve shared memory");
  prefer_shared_memory(product);
  prefer_shared_memory(finish);
  prepare_token_copy();
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, finish), "describe a kernel");
  return attributes.ptxVersion >= 90;
}

void launch_product(ProductKernel kernel, const Product& product, int blocks,
                    const Launch& launch) {
  const MatmulProblem& problem = product.problem;
  launch_kernel(kernel, launch.overlaps, blocks, kSummingThreads + kLoadingThreads,
                product.tiling.shared_bytes, launch.stream, product);
  launch_kernel(finish, launch.overlaps, product.tiling.blocks * product.finish_waves,
                kFinishThreads,
                group_table_bytes(problem.is_grouped() ? problem.shape.batches() : 0),
                launch.stream, product);
}

}  // namespace blockscale::cuda::fused
