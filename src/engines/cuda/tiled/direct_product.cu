// A thread block multiplies one tile, over one part of K. Half of its threads bring each operand
// into shared memory as BF16 terms. If a value does not fit those, the block starts again in FP64.
#include "engines/cuda/kernels/sheet_reader.cuh"
#include "engines/cuda/tiled/results.cuh"

namespace blockscale::cuda::tiled {
namespace {

constexpr int kTileThreads = kTile * kTile / (kChunk * kPatchLines);
static_assert(kThreads == 2 * kTileThreads);

// Where a thread's patch starts in its tile.
struct PatchPlace {
  int line = static_cast<int>(threadIdx.x % kTileThreads) / (kTile / kChunk) * kPatchLines;
  int column = static_cast<int>(threadIdx.x) % (kTile / kChunk) * kChunk;

  BLOCKSCALE_DEVICE int row(const Sheet& sheet) const { return sheet.along_k ? line : column; }
  BLOCKSCALE_DEVICE int k(const Sheet& sheet) const { return sheet.along_k ? column : line; }
};

// The padding spreads lines over the banks.
using Term = std::array<std::array<uint16_t, kTile + 8>, kTile>;

constexpr int kMostTerms = 6;
// A warp's share of the tile.
constexpr int kWarpRows = 32;
constexpr int kWarpColumns = 16;
using WarpSums = std::array<float, kWarpRows * kWarpColumns / 32>;

BLOCKSCALE_DEVICE int warp_row() { return static_cast<int>(threadIdx.x) / 128 * kWarpRows; }
BLOCKSCALE_DEVICE int warp_column() {
  return static_cast<int>(threadIdx.x) / 32 % 4 * kWarpColumns;
}

// A warp's rows of an operand's terms, in squares of 16.
class Squares {
 public:
  BLOCKSCALE_DEVICE Squares(const Term* terms, bool along_k, int row) : along_k_(along_k) {
    const int lane = lane_index();
    row += lane & 8;
    const int k = lane / 16 * 8;
    first_ = shared_address(along_k ? &(*terms)[row + lane % 8][k] : &(*terms)[k + lane % 8][row]);
  }

  BLOCKSCALE_DEVICE Fragment load(int term, int row, int k) const {
    const uint32_t first = first_ + term * sizeof(Term);
    constexpr int kLine = sizeof(Term) / kTile;
    return along_k_ ? load_matrices(first + row * kLine + 2 * k)
                    : load_matrices_transposed(first + k * kLine + 2 * row);
  }

 private:
  uint32_t first_;
  bool along_k_;
};

// Tensor cores truncate as they add, so each step starts from zero, and is added with rounding.
BLOCKSCALE_DEVICE void add_step(const DirectProduct& p, const Squares& a, const Squares& b,
                                float late_scale, WarpSums& totals) {
  // Products of order 3 and up lie below FP32's last place.
#pragma unroll 1
  for (int of_a = p.sheets[0].terms - 1; of_a >= 0; --of_a) {
#pragma unroll 1
    for (int of_b = min(p.sheets[1].terms - 1, 2 - of_a); of_b >= 0; --of_b) {
      WarpSums sums{};
#pragma unroll
      for (int k = 0; k < kTile; k += 16) {
        const Fragment columns = b.load(of_b, 0, k);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Fragment rows = a.load(of_a, 16 * half, k);
          multiply_in_warp<DataType::BFLOAT16>(&sums[8 * half], rows, columns[0], columns[2]);
          multiply_in_warp<DataType::BFLOAT16>(&sums[8 * half + 4], rows, columns[1], columns[3]);
        }
      }
#pragma unroll
      for (size_t at = 0; at < sums.size(); ++at)
        totals[at] = fmaf(sums[at], late_scale, totals[at]);
    }
  }
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    multiply_directly(const __grid_constant__ DirectProduct p) {
  __shared__ std::array<std::array<float, kTile>, 2> early_globals;
  __shared__ std::array<std::array<float, kTile>, 2> late_globals;
  __shared__ std::array<float, 2> late_scales;
  uint8_t* shared = block_memory();
  const MatmulProblem& problem = p.problem;
  warm_parameters(p);
  const Part part(p.output, p.sheets[0].depth);
  const uint32_t line = part.tile / p.across;
  ResultTile tile{line / p.down, line % p.down * kTile, p.sheets[0].rows,
                  part.tile % p.across * kTile};
  const int first_k = part.first_k;
  int end_k = part.end_k;
  if (p.is_grouped) {
    follow_previous_kernel();
    tile = grouped_tile(problem, part.tile);
    if (tile.row >= tile.end_row) return;
    if (tile.batch == problem.shape.batches()) end_k = 0;
  }

  const int side = static_cast<int>(threadIdx.x) / kTileThreads;
  const int own = static_cast<int>(threadIdx.x) % kTileThreads;
  const Sheet& sheet = p.sheets[side];
  const Operand& operand = side == 0 ? problem.a : problem.b;
  const PatchPlace place;
  const auto first_row = static_cast<int>(side == 0 ? tile.row : tile.column);
  const int end_row = side == 0 ? static_cast<int>(tile.end_row) : sheet.rows;
  const bool has_sums =
      tile.row + warp_row() < tile.end_row && tile.column + warp_column() < p.sheets[1].rows;
  const int row = first_row + place.row(sheet);
  const SheetOrigin origin(sheet, operand, problem.shape, static_cast<int>(tile.batch), row);
  auto* of_a = reinterpret_cast<Term*>(shared);
  Term* of_b = of_a + p.sheets[0].terms;
  const Squares a(of_a, p.sheets[0].along_k, warp_row());
  const Squares b(of_b, p.sheets[1].along_k, warp_column());
  Term* own_terms = side == 0 ? of_a : of_b;
  if (!p.is_grouped) follow_previous_kernel();

  if (own < kTile) {
    const SplitGlobal global =
        end_k > 0 ? row_factors(sheet, operand, problem.shape, static_cast<int>(tile.batch),
                                min(first_row + own, end_row - 1))
                  : SplitGlobal{1, 1};
    early_globals[side][own] = global.early;
    late_globals[side][own] = global.late;
  }
  if (sheet.defers_global) sync_threads<kTileThreads>(2 + side);

  WarpSums totals{};
  uint32_t unfit = 0;
  const EarlyFactors early{&early_globals[side][place.row(sheet)]};
  // The two halves meet at their barrier from different loops.
  with_reader_type<false>(sheet, [&]<class Reader>() {
    Reader reader(sheet, origin, end_k > 0 ? end_row - row : 0, early);
#pragma unroll 1
    for (int k = first_k;; k += kTile) {
      if (k < end_k) reader.fetch(k + place.k(sheet));
      if (k > first_k) {
        __syncwarp();
        sync_threads<kThreads>(1);
        if (has_sums) add_step(p, a, b, late_scales[0] * late_scales[1], totals);
        sync_threads<kThreads>(1);
      }
      if (k >= end_k) break;
      if (own == 0) late_scales[side] = reader.late_scale();
      reader.emit(unfit, [&](int at, int term, const uint4& numbers) {
        *reinterpret_cast<uint4*>(&own_terms[term][place.line + at][place.column]) = numbers;
      });
    }
  });

  auto& results = *reinterpret_cast<SumTile*>(shared);
  if (__syncthreads_or(static_cast<int>(unfit)) != 0) {
    sum_exactly(problem, tile, first_k, end_k, *reinterpret_cast<ExactTiles*>(shared), results);
  } else if (has_sums) {
#pragma unroll
    for (int at = 0; at < int{totals.size()}; ++at) {
      const int down = warp_row() + at / 8 * 16 + at / 2 % 2 * 8 + lane_index() / 4;
      const int column = warp_column() + at / 4 % 2 * 8 + lane_index() % 4 * 2 + at % 2;
      results[down][column] = totals[at] * (late_globals[0][down] * late_globals[1][column]);
    }
  }
  if (p.is_grouped && problem.bias.is_present() && end_k > 0) {
    __syncthreads();
    const int column = static_cast<int>(threadIdx.x) % kTile;
    const float bias = matrix_at(problem.bias, problem.shape, tile.batch)
                           .row(0)
                           .load(std::min(tile.column + column, problem.n() - 1));
    for (uint32_t down = threadIdx.x / kTile; down < kTile; down += kThreads / kTile)
      results[down][column] += bias;
  }
  ResultWriter<1, 1>(problem, p.output, tile, part.index, &results).run();
}

size_t shared_bytes(int terms) {
  return std::max({terms * sizeof(Term), sizeof(ExactTiles), sizeof(SumTile)});
}

}  // namespace

void prepare_direct_product() { prepare_tiles(multiply_directly, shared_bytes(kMostTerms)); }

void launch(const DirectProduct& product, const Queue& queue) {
  launch_tiles(multiply_directly, product, kThreads,
               shared_bytes(product.sheets[0].terms + product.sheets[1].terms), queue);
}

}  // namespace blockscale::cuda::tiled
