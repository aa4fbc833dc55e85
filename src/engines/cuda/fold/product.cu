// The product of folded tokens and weights on FP8 tensor cores. A thread block stays on its
// multiprocessor for the whole problem, as two summing warpgroups and one that feeds them.
#include <algorithm>
#include <utility>

#include "engines/cuda/fold/epilogue.cuh"
#include "engines/cuda/fold/feeders.cuh"

namespace blockscale::cuda::fold {
namespace {

constexpr int kSummingThreads = 32 * kSummingWarps;
constexpr int kProductThreads = kSummingThreads + 32 * (1 + kScoutWarps);

template <int kWeightBits>
BLOCKSCALE_DEVICE void set_up(const Product& p, Shared<kWeightBits>& shared) {
  if (threadIdx.x < kRingSize) {
    shared.full[threadIdx.x].init(1 + 32 * kScoutWarps);
    shared.empty[threadIdx.x].init(kSummingThreads + kSummingWarps);
  }
  if (threadIdx.x == kSummingThreads) {
    prefetch_map(p.token_map);
    prefetch_map(p.weight_map);
    if (p.has_c_map) prefetch_map(p.c_map);
  }
  __syncwarp();
  sync_cluster();
}

template <DataType kWeights, DataType kTokens, int kWidth, int kWeightBits>
BLOCKSCALE_DEVICE void sum_tiles(const Product& p, Shared<kWeightBits>& shared) {
  Summer<kWeights, kTokens, kWidth> summer(shared, p.weight_rows);
  for (bool is_final = false; !is_final;) {
    TileSums sums;
    summer.add_work(sums);
    const Ending ending = summer.notes().ending;
    is_final = uniform(ending.is_final) != 0;
    if (uniform(ending.hands_over) != 0) {
      summer.release();
      hand_over<kWidth>(p, sums);
      continue;
    }
    for (auto cluster = static_cast<int>(uniform(ending.first_sharer)); cluster < cluster_index();
         ++cluster)
      take_over<kWidth>(p, cluster, sums);
    const FinalFactors factors(summer.notes(), p.weight_rows);
    summer.release();
    if (p.has_epilogue) {
      finish_tile<kWidth>(p, shared, ending.tile, sums, factors);
    } else {
      store_results<kWidth>(p, shared, ending.tile, sums, factors);
    }
  }
  wait_for_stores<0>();
}

template <DataType kWeights, DataType kTokens, int kWidth>
__global__ void __cluster_dims__(kClusterSize, 1, 1) __launch_bounds__(kProductThreads, 1)
    product(const __grid_constant__ Product p) {
  extern __shared__ __align__(1024) uint8_t memory[];  // NOLINT(modernize-avoid-c-arrays)
  auto& shared = *reinterpret_cast<Shared<type_info(kWeights).bits>*>(memory);
  set_up(p, shared);

  const int warp = __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x / 32), 0);
  if (warp < kSummingWarps) {
    // They touch global memory only after a stage has come, and so after the previous kernel.
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    sum_tiles<kWeights, kTokens, kWidth>(p, shared);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp > kSummingWarps) {
      scout_stages(p, shared, static_cast<int>(threadIdx.x) - kSummingThreads - 32);
    } else {
      copy_stages<kWidth>(p, shared);
    }
  }
  // Neither block may leave while the other can still signal its barriers.
  __syncwarp();
  sync_cluster();
}

struct Kernel {
  void (*entry)(Product) = nullptr;
  int shared_bytes = 0;
};

Kernel kernel_for(DataType tokens, DataType weights, int part_width) {
  using enum DataType;
  Kernel kernel;
  visit_type<FP8_E4M3, FP8_E5M2, FP4_E2M1>(
      weights == FP4_E2M1 ? weights : folded_type(weights), [&]<DataType kWeights>() {
        kernel = {product<kWeights, FP8_E5M2, kPartTokens>,
                  sizeof(Shared<type_info(kWeights).bits>)};
        if (!has_narrow_parts(tokens)) return;
        [&]<size_t... kAt>(std::index_sequence<kAt...>) {
          const std::array entries{product<kWeights, FP8_E4M3, kPartWidths[kAt]>...};
          kernel.entry =
              entries.at(std::ranges::find(kPartWidths, part_width) - kPartWidths.begin());
        }(std::make_index_sequence<kPartWidths.size()>());
      });
  return kernel;
}

}  // namespace

int product_clusters(DataType tokens, DataType weights, int part_width) {
  const Kernel kernel = kernel_for(tokens, weights, part_width);
  check(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kernel.shared_bytes),
        "reserve shared memory");
  const cudaLaunchConfig_t config{kClusterSize, kProductThreads,
                                  static_cast<size_t>(kernel.shared_bytes)};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, kernel.entry, &config), "count clusters");
  return clusters;
}

void launch_product(const Product& product, cudaStream_t stream) {
  const Kernel kernel =
      kernel_for(product.tokens.element, product.weights.element, product.part_width);
  launch_overlapped(kernel.entry, int64_t{kClusterSize} * product.schedule.clusters,
                    kProductThreads, kernel.shared_bytes, stream, product);
}

}  // namespace blockscale::cuda::fold
