// From tiles of FP32 sums in shared memory to c.
#pragma once

#include "engines/cuda/kernels/exact_tile.cuh"
#include "engines/cuda/kernels/result_chunk.cuh"
#include "engines/cuda/tiled/launchers.hpp"

namespace blockscale::cuda::tiled {

// The padding spreads lines over the banks.
constexpr int kSumPitch = kTile + 8;
using SumTile = std::array<std::array<float, kSumPitch>, kTile>;
// A thread block stores this many rows of a tile at a time.
constexpr int kBandRows = kThreads * kChunk / kTile;

// A thread block's share of the problem.
struct Part {
  uint32_t tile;
  uint32_t index;
  int first_k;
  int end_k;

  BLOCKSCALE_DEVICE Part(const Output& output, int depth)
      : tile(blockIdx.x / output.parts),
        index(blockIdx.x - tile * output.parts),
        first_k(static_cast<int>(index) * output.part_depth),
        end_k(min(first_k + output.part_depth, depth)) {}
};

// Those that every thread block reads.
template <class Product>
BLOCKSCALE_DEVICE void warm_parameters(const Product& p) {
  warm_constants(&p.sheets, offsetof(Product, problem) - offsetof(Product, sheets), kThreads);
}

inline __device__ __noinline__ void sum_exactly(const MatmulProblem& p, ResultTile tile,
                                                int first_k, int end_k, ExactTiles& shared,
                                                SumTile& results) {
  sum_tile_exactly(p, tile, first_k, end_k, shared, [&](int row, int column, double sum) {
    results[row][column] = static_cast<float>(sum);
  });
}

// Stores kDown x kAcross tiles from `tile` on. The blocks of a cluster take their bands in turn.
template <int kDown, int kAcross>
class ResultWriter {
  static_assert(kAcross <= 4);

 public:
  BLOCKSCALE_DEVICE ResultWriter(const MatmulProblem& problem, const Output& output,
                                 const ResultTile& tile, uint32_t part, SumTile* sums)
      : problem_(problem),
        output_(output),
        tile_(tile),
        part_(static_cast<int>(part)),
        sums_(sums),
        rows_(min(static_cast<int>(tile.end_row - tile.row), kDown * kTile)),
        columns_(min(output.columns - static_cast<int>(tile.column), kAcross * kTile)) {}

  BLOCKSCALE_DEVICE void run() const {
    sync_workers();
    if constexpr (kIsHopperOrLater) {
      if (output_.is_cluster) add_parts();
    }
    output_.is_quantized ? quantize() : store();
    // Other blocks may still be reading this one's sums.
    if constexpr (kIsHopperOrLater) {
      __syncwarp();
      if (output_.is_cluster) wait_for_cluster();
    }
  }

  // By warps that are no workers. The hardware would let them end, but racecheck then hangs.
  static BLOCKSCALE_DEVICE void stand_by(const Output& output) {
    __syncwarp();
    if (!output.is_cluster) return;
    sync_cluster();
    arrive_in_cluster();
    wait_for_cluster();
  }

 private:
  // Calls visit(row, column, the sums from there on) with the thread's place in each band.
  template <class Visit>
  BLOCKSCALE_DEVICE void for_each_band(bool is_along, const Visit& visit) const {
    const auto thread = static_cast<int>(threadIdx.x);
    const int own_row = is_along ? thread / 8 : thread / kTile * kChunk;
    const int own_column = is_along ? thread % 8 * kChunk : thread % kTile;
    const int shift =
        (kAcross > 1 && columns_ > kTile ? 1 : 0) + (kAcross > 2 && columns_ > 2 * kTile ? 1 : 0);
    const int bands = (rows_ + kBandRows - 1) / kBandRows << shift;
    const int step = output_.is_cluster ? static_cast<int>(output_.parts) : 1;
#pragma unroll 1
    for (int band = output_.is_cluster ? part_ : 0; band < bands; band += step) {
      const uint32_t row = (band >> shift) * kBandRows + own_row;
      const int across = band & ((1 << shift) - 1);
      visit(static_cast<int>(row), across * kTile + own_column,
            &sums_[row / kTile * kAcross + across][row % kTile][own_column]);
    }
  }

  // No other block reads the bands that this one overwrites. The way between blocks is slow unless
  // neighbouring lanes read neighbours, and the blocks start with different ones.
  BLOCKSCALE_DEVICE void add_parts() const {
    sync_cluster();
    const auto parts = static_cast<int>(output_.parts);
    for_each_band(true, [&](int row, int column, float* chunk) {
      if (row >= rows_ || column / kTile * kTile >= columns_) return;
      constexpr int kHalf = kTile / 2;
      float* own = chunk - column % kTile / 2;
      std::array<std::array<float4, 2>, kMostClusterSize> loaded;
#pragma unroll
      for (int at = 1; at < kMostClusterSize; ++at) {
        const int part = part_ + at < parts ? part_ + at : part_ + at - parts;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          loaded[at][half] =
              at < parts ? load_four_in_cluster(in_block(part, shared_address(own + kHalf * half)))
                         : float4{-0.F, -0.F, -0.F, -0.F};
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto& stored = *reinterpret_cast<float4*>(own + kHalf * half);
        float4 total = stored;
#pragma unroll
        for (int at = 1; at < kMostClusterSize; ++at) {
          const auto [x, y, z, w] = loaded[at][half];
          total = {total.x + x, total.y + y, total.z + z, total.w + w};
        }
        stored = total;
      }
    });
    sync_workers();
    arrive_in_cluster();
  }

  static BLOCKSCALE_DEVICE Chunk load_along(const float* first) {
    return __builtin_bit_cast(Chunk, *reinterpret_cast<const PackedChunk<32>*>(first));
  }

  BLOCKSCALE_DEVICE int64_t origin_of(const Results& results) const {
    return (output_.has_batch_step ? tile_.batch * results.batch_step
                                   : batch_origin(problem_.c, problem_.shape, tile_.batch)) +
           tile_.row * results.pitch;
  }

  BLOCKSCALE_DEVICE void store() const {
    const Results& c = output_.results;
    const int64_t pitch = c.pitch;
    const int64_t step = c.step;
    const int64_t origin = origin_of(c) + part_ * output_.part_stride + tile_.column * step;
    with_result_store(c.base, c.type, output_.bits, [&](const auto& store_chunk) {
      if (output_.is_aligned) {
        for_each_band(true, [&](int row, int column, const float* first) {
          if (row >= rows_ || column >= columns_) return;
          store_chunk(origin + row * pitch + column, 1, true, columns_ - column, load_along(first));
        });
        return;
      }
      // Unaligned results go out one by one, and then neighbouring threads write neighbours.
      for_each_band(false, [&](int row, int column, const float* first) {
        if (row >= rows_ || column >= columns_) return;
        Chunk values;
#pragma unroll
        for (int at = 0; at < kChunk; ++at) values[at] = first[at * kSumPitch];
        store_chunk(origin + row * pitch + column * step, pitch, false, rows_ - row, values);
      });
    });
  }

  BLOCKSCALE_DEVICE void quantize() const {
    const Results& codes = output_.results;
    const int64_t first_code = origin_of(codes);
    uint8_t* scales = output_.scales.base + origin_of(output_.scales);
    for_each_band(true, [&](int row, int column, const float* first) {
      quantize_into_row({.base = codes.base, .type = codes.type}, first_code + row * codes.pitch,
                        scales + row * output_.scales.pitch, output_.rule, load_along(first),
                        static_cast<int>(tile_.column + column) / kChunk,
                        row < rows_ && column < columns_);
    });
  }

  const MatmulProblem& problem_;
  const Output& output_;
  ResultTile tile_;
  int part_;
  SumTile* sums_;
  int rows_;
  int columns_;
};

template <class Product>
void prepare_tiles(void (*kernel)(Product), size_t shared_bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(shared_bytes)),
        "configure a kernel");
}

template <class Product>
void launch_tiles(void (*kernel)(Product), const Product& product, unsigned threads,
                  size_t shared_bytes, const Queue& queue) {
  const Output& output = product.output;
  Launch{queue.stream, queue.overlaps, output.blocks,
         threads,      shared_bytes,   output.is_cluster ? static_cast<int>(output.parts) : 1}(
      kernel, product);
}

}  // namespace blockscale::cuda::tiled
