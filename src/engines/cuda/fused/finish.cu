// The kernel after the product. It adds the shares of split tiles in a fixed order, recomputes
// their suspects, and zeroes the rows that no group has.
#include "engines/cuda/fused/quantize.cuh"
#include "engines/cuda/fused/recompute.cuh"
#include "engines/cuda/fused/results.cuh"

namespace blockscale::cuda::fused {
namespace {

BLOCKSCALE_DEVICE int block_threads() { return static_cast<int>(blockDim.x); }

// A thread block's part of a tile: every `token_step`-th token from `first_token`.
struct Part {
  Place place;
  int first_share;
  int shares;
  int first_token = 0;
  int token_step = 1;
};

constexpr int kStrips = std::tuple_size_v<Suspects>;
constexpr int kSuspectWords = sizeof(Suspects) / 4;
static_assert(kSuspectWords * (Tiling::kMostParts + 2) <= 128);

// A thread's share of adding a split tile: four neighbouring weights, for some of its tokens.
template <class Item>
class Adder {
  static constexpr int kAcross = kTileWeights / 4;

 public:
  BLOCKSCALE_DEVICE Adder(const Product& p, const Schedule& schedule, const Part& part)
      : to_(Destination::in_c(p, part.place)),
        shares_(part.shares),
        share_step_(p.tiling.tokens * kAcross) {
    const auto weight = static_cast<int>(threadIdx.x % kAcross * 4);
    const int token = part.first_token + static_cast<int>(threadIdx.x / kAcross) * part.token_step;
    step_ = part.token_step * (block_threads() / kAcross);
    weights_ = part.place.weights - weight;
    tokens_ = weights_ > 0 && part.shares > 1 ? part.place.tokens - token : 0;
    from_ =
        reinterpret_cast<const float4*>(partial_sums_of(p, schedule, part.first_share) + weight) +
        token * kAcross;
    result_ = static_cast<Item*>(to_.first) + token * to_.pitch + weight * to_.step;
#pragma unroll 1
    for (int at = 0; at < 4 && p.problem.bias.is_present(); ++at)
      bias_ = {bias_.y, bias_.z, bias_.w, bias_of(p, part.place, weight + at)};
    // All of that is worked out before the wait for the product.
    asm volatile("" : "+l"(from_), "+l"(result_), "+r"(tokens_), "+r"(step_));
  }

  BLOCKSCALE_DEVICE void run() {
    if (tokens_ <= 2 * step_) {
      add<2, 4>();
    } else if (shares_ == 2) {
      add<8, 2>();
    } else {
      add<4, 4>();
    }
  }

 private:
  // It loads this many tokens and shares at once.
  template <int kTokens, int kShares>
  BLOCKSCALE_DEVICE void add() {
#pragma unroll 1
    for (; tokens_ > 0; tokens_ -= kTokens * step_, from_ += kTokens * step_ * kAcross) {
      std::array<float4, kTokens> sums;
      sums.fill(bias_);
#pragma unroll 1
      for (int share = 0; share < shares_; share += kShares) {
        std::array<float4, size_t{kTokens} * kShares> loaded;
        const auto has = [&](int at) {
          return at % kTokens * step_ < tokens_ && share + at / kTokens < shares_;
        };
#pragma unroll
        for (int at = 0; at < kTokens * kShares; ++at)
          loaded[at] = has(at) ? __ldcg(from_ + ((share + at / kTokens) * share_step_ +
                                                 at % kTokens * step_ * kAcross))
                               : float4{};
#pragma unroll
        for (int at = 0; at < kTokens * kShares; ++at) add_to(sums[at % kTokens], loaded[at]);
      }
#pragma unroll
      for (int at = 0; at < kTokens; ++at, result_ += step_ * to_.pitch) {
        if (at * step_ >= tokens_) break;
        to_.store_four(result_, weights_, sums[at]);
      }
    }
  }

  Destination to_;
  int shares_;
  int share_step_;
  int step_;     // From one of the thread's tokens to the next.
  int tokens_;   // From its next one to the tile's end.
  int weights_;  // The same from its first weight.
  const float4* from_;
  Item* result_;
  float4 bias_{};
};

// The same with an epilogue, where a thread has two weights.
BLOCKSCALE_DEVICE void finish_part(const Product& p, const Schedule& schedule, const Part& part) {
  constexpr int kAcross = kTileWeights / 2;
  const auto weight = static_cast<int>(threadIdx.x % kAcross * 2);
  const int token = part.first_token + static_cast<int>(threadIdx.x / kAcross) * part.token_step;
  const SumPair bias = biases_of(p, part.place, weight);
  const ColumnTerms terms = terms_of(p, part.place, weight);
  const auto* first =
      reinterpret_cast<const float2*>(partial_sums_of(p, schedule, part.first_share) + weight) +
      token * kAcross;
  wait_for_previous_kernel();
  if (part.shares <= 1) return;
  uint32_t suspects = 0;
#pragma unroll 4
  for (int share = 0; share < part.shares; ++share)
    suspects |= p.suspects[part.first_share + share][weight / kStripWeights];
  finish_shares(
      p, spot_of(p, part.place, weight, token), weight,
      part.token_step * (block_threads() / kAcross), part.shares, bias, terms,
      [&](int share, int row) { return __ldcg(first + (share * p.tiling.tokens + row) * kAcross); },
      [&] { return suspects; });
}

// The thread blocks take the tiles of the last round in turn.
BLOCKSCALE_DEVICE Part own_part(const TileMap& map, const Schedule& schedule) {
  if (schedule.sharers == 0) return {};
  const int left = schedule.shared_stages / schedule.stages;
  const auto block = static_cast<int>(blockIdx.x);
  if (block >= static_cast<int>(gridDim.x) / left * left) return {};
  const int index = block % left;
  const int first = schedule.sharer_of(index * schedule.stages);
  const int tile = schedule.whole_tiles + index;
  return {map.place_of(tile), share_index(schedule, tile, first),
          schedule.sharer_of((index + 1) * schedule.stages - 1) - first + 1, block / left,
          static_cast<int>(gridDim.x) / left};
}

// Not inlined, so that it costs the usual path no registers.
__device__ __noinline__ void recompute_own_part(const Product& p, void* table) {
  const TileMap map(p, table);
  const Part part = own_part(map, map.schedule());
#pragma unroll 1
  for (auto strip = static_cast<int>(threadIdx.x / 32); strip < kStrips;
       strip += block_threads() / 32) {
    uint32_t suspects = 0;
#pragma unroll 1
    for (int share = 0; share < part.shares; ++share)
      suspects |= p.suspects[part.first_share + share][strip];
    recompute_strip(p, part.place, strip, suspects, part.first_token, part.token_step);
  }
}

BLOCKSCALE_DEVICE Place whole_row(const Product& p, int row) {
  return {.token = row, .tokens = 1, .weights = p.tiling.weights};
}

BLOCKSCALE_DEVICE void zero_rows(const Product& p, int first_row) {
#pragma unroll 1
  for (auto row = static_cast<int>(first_row + blockIdx.x); row < p.problem.m();
       row += static_cast<int>(gridDim.x)) {
    const Place place = whole_row(p, row);
#pragma unroll 1
    for (auto weight = static_cast<int>(2 * threadIdx.x); weight < place.weights;
         weight += 2 * block_threads())
      finish_pair(p, place, weight, 0, {});
  }
}

// A thread block's own part and spare rows.
__device__ __noinline__ void quantize_own_rows(const Product& p, void* table) {
  const TileMap map(p, table);
  const Part part = own_part(map, map.schedule());
  const auto thread = static_cast<int>(threadIdx.x);
  __syncthreads();
  if (part.shares > 1)
    quantize_results<2>(p, part.place, part.first_token, part.token_step, thread, block_threads());
#pragma unroll 1
  for (auto row = static_cast<int>(map.first_spare_row() + blockIdx.x); row < p.problem.m();
       row += static_cast<int>(gridDim.x))
    quantize_results<1>(p, whole_row(p, row), 0, 1, thread, block_threads());
}

// It starts once the product has waited for all earlier kernels, so all inputs are final, and
// nothing else uses c. Item is c's type, or void with an epilogue.
template <class Item>
__global__ void __maxnreg__(112) finish(const __grid_constant__ Product p) {
  extern __shared__ __align__(8) uint8_t table[];  // NOLINT(modernize-avoid-c-arrays)
  admit_next_kernel();
  warm_parameters(p, blockDim.x);
  const TileMap map(p, table);
  if (threadIdx.x < 128) map.scan();
  __syncthreads();
  const Schedule schedule = map.schedule();
  const Part part = own_part(map, schedule);
  if (p.problem.is_grouped()) zero_rows(p, map.first_spare_row());
  // A word a thread, which is not looked at until the sums are on their way.
  uint32_t suspects = 0;
  const auto load_suspects = [&] {
    if (part.shares > 1 && static_cast<int>(threadIdx.x) < part.shares * kSuspectWords)
      suspects = reinterpret_cast<const uint32_t*>(p.suspects + part.first_share)[threadIdx.x];
  };
  if constexpr (std::is_void_v<Item>) {
    finish_part(p, schedule, part);
    load_suspects();
  } else {
    Adder<Item> adder(p, schedule, part);
    wait_for_previous_kernel();
    load_suspects();
    adder.run();
  }
  if (__syncthreads_or(static_cast<int>(suspects)) != 0) recompute_own_part(p, table);
  if (p.quantizes_output) quantize_own_rows(p, table);
}

ProductKernel finish_for(DataType result) {
  if (result == DataType::FLOAT) return finish<float>;
  return result == DataType::HALF ? finish<__half> : finish<__nv_bfloat16>;
}

}  // namespace

bool prepare_kernels(ProductKernel product, int shared_bytes) {
  check(cudaFuncSetAttribute(product, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "reserve shared memory");
  prefer_shared_memory(product);
  for (const DataType type : {DataType::FLOAT, DataType::HALF, DataType::BFLOAT16})
    prefer_shared_memory(finish_for(type));
  prefer_shared_memory(finish<void>);
  return can_overlap(product) && can_overlap(finish<float>);
}

void launch_product(ProductKernel kernel, const Product& p, const Queue& queue) {
  const Flavour flavour = p.tiling.flavour;
  Launch{queue.stream,
         queue.overlaps,
         static_cast<unsigned>(p.clusters * p.tiling.cluster_size),
         static_cast<unsigned>(summing_threads(flavour) +
                               (flavour == Flavour::kSingle ? 0 : kLoadingThreads)),
         static_cast<size_t>(p.tiling.shared_bytes),
         p.tiling.cluster_size}(kernel, p);
  if (!p.problem.is_grouped() && !p.schedule.splits_tiles()) return;
  const size_t table_bytes =
      group_table_bytes(p.problem.is_grouped() ? p.problem.shape.batches() : 0);
  Launch{queue.stream, queue.overlaps, p.finish_blocks, p.finish_threads, table_bytes}(
      p.has_epilogue ? finish<void> : finish_for(p.problem.c.type), p);
}

}  // namespace blockscale::cuda::fused
