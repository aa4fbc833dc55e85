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

inline __device__ __noinline__ void sum_exactly(const MatmulProblem& p, ResultTile tile,
                                                int first_k, int end_k, ExactTiles& shared,
                                                SumTile& results) {
  sum_tile_exactly(p, tile, first_k, end_k, shared, [&](int row, int column, double sum) {
    results[row][column] = static_cast<float>(sum);
  });
}

// What is left of a row's global scale to multiply its sums.
BLOCKSCALE_DEVICE float late_global_of(const Sheet& sheet, const Operand& operand,
                                       const Shape& shape, int64_t batch, int row, int end_row) {
  return sheet.defers_global && row < end_row
             ? late_global(matrix_at(operand.global, shape, batch), row)
             : 1;
}

// Stores kSide x kSide tiles from `tile` on. The blocks of a cluster take their bands in turn.
template <int kSide>
class ResultWriter {
  static_assert(kSide <= 2);

 public:
  BLOCKSCALE_DEVICE ResultWriter(const MatmulProblem& problem, const Output& output,
                                 const ResultTile& tile, uint32_t part, SumTile* sums)
      : problem_(problem),
        output_(output),
        tile_(tile),
        part_(static_cast<int>(part)),
        sums_(sums),
        rows_(min(static_cast<int>(tile.end_row - tile.row), kSide * kTile)),
        columns_(min(output.columns - static_cast<int>(tile.column), kSide * kTile)) {}

  BLOCKSCALE_DEVICE void run() const {
    __syncthreads();
    if constexpr (kIsHopperOrLater) {
      if (output_.is_cluster) add_parts();
    }
    output_.is_quantized ? quantize() : store();
  }

 private:
  // Calls visit(row, column, the sums from there on) with the thread's place in each band.
  template <class Visit>
  BLOCKSCALE_DEVICE void for_each_band(bool is_along, const Visit& visit) const {
    const auto thread = static_cast<int>(threadIdx.x);
    const int own_row = is_along ? thread / 8 : thread / kTile * kChunk;
    const int own_column = is_along ? thread % 8 * kChunk : thread % kTile;
    const int shift = kSide > 1 && columns_ > kTile ? 1 : 0;
    const int bands = (rows_ + kBandRows - 1) / kBandRows << shift;
    const int step = output_.is_cluster ? static_cast<int>(output_.parts) : 1;
#pragma unroll 1
    for (int band = output_.is_cluster ? part_ : 0; band < bands; band += step) {
      const uint32_t row = (band >> shift) * kBandRows + own_row;
      const int across = band & shift;
      visit(static_cast<int>(row), across * kTile + own_column,
            &sums_[row / kTile * kSide + across][row % kTile][own_column]);
    }
  }

  // No other block reads the bands that this one overwrites.
  BLOCKSCALE_DEVICE void add_parts() const {
    sync_cluster();
    const auto parts = static_cast<int>(output_.parts);
    for_each_band(true, [&](int, int, float* own) {
      std::array<float4, 2> totals{};
#pragma unroll 4
      for (int part = 0; part < parts; ++part) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float4 four = load_four_in_cluster(in_block(part, shared_address(own + 4 * half)));
          auto& [x, y, z, w] = totals[half];
          x += four.x, y += four.y, z += four.z, w += four.w;
        }
      }
      *reinterpret_cast<std::array<float4, 2>*>(own) = totals;
    });
    sync_cluster();
  }

  static BLOCKSCALE_DEVICE Chunk load_along(const float* first) {
    return __builtin_bit_cast(Chunk, *reinterpret_cast<const PackedChunk<32>*>(first));
  }

  BLOCKSCALE_DEVICE int64_t origin_of(const View& view, int64_t pitch) const {
    return (tile_.batch == 0 ? 0 : batch_origin(view, problem_.shape, tile_.batch)) +
           tile_.row * pitch;
  }

  BLOCKSCALE_DEVICE void store() const {
    const int64_t pitch = output_.pitch;
    const int64_t step = output_.step;
    const int64_t origin =
        origin_of(problem_.c, pitch) + part_ * output_.part_stride + tile_.column * step;
    with_result_store(problem_.c, output_.bits, [&](const auto& store_chunk) {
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
    const ResultTarget& target = problem_.c_target;
    const int64_t code_pitch = target.codes.stride[problem_.shape.rank - 2];
    const int64_t scale_pitch = target.scales.stride[problem_.shape.rank - 2];
    const int64_t first_code = origin_of(target.codes, code_pitch);
    uint8_t* scales = target.scales.base + origin_of(target.scales, scale_pitch);
    visit_element_type(target.codes.type, [&]<DataType kElement>() {
      constexpr int kBits = type_info(kElement).bits;
      uint8_t* codes = target.codes.base + first_byte(first_code, kBits);
      for_each_band(true, [&](int row, int column, const float* first) {
        const auto piece = quantize_piece<kElement>(load_along(first), target.rule, kWholeWarp);
        if (row < rows_ && column < columns_) {
          piece.store(codes + row * first_byte(code_pitch, kBits), scales + row * scale_pitch,
                      static_cast<uint32_t>(tile_.column + column) / kChunk);
        }
        __syncwarp();
      });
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
void launch_tiles(void (*kernel)(Product), const Product& product, size_t shared_bytes,
                  const Queue& queue) {
  const Output& output = product.output;
  Launch{queue.stream, queue.overlaps, output.blocks,
         kThreads,     shared_bytes,   output.is_cluster ? static_cast<int>(output.parts) : 1}(
      kernel, product);
}

}  // namespace blockscale::cuda::tiled
