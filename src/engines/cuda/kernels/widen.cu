// Both operands to BF16, noting the rows that BF16 cannot hold.
#include "engines/cuda/kernels/sheet_reader.cuh"
#include "engines/cuda/kernels/widen.hpp"

namespace blockscale::cuda {
namespace {

// For any types, blocks and strides. Calls store() as SheetReader::emit() does.
template <class Store>
BLOCKSCALE_DEVICE void emit_any(const WidenJob& job, int batch, int row, int k, uint32_t& unfit,
                                const Store& store) {
  const Sheet& sheet = job.sheet;
  const OperandMatrix matrix = matrix_at(job.source, job.shape, batch);
  const OperandMatrix source = sheet.along_k ? matrix : matrix.transposed();
  const int first = sheet.along_k ? k : row;
  const int count = min((sheet.along_k ? sheet.depth : sheet.rows) - first, kChunk);
#pragma unroll 1
  for (int line = 0; line < kPatchLines; ++line) {
    const int index = (sheet.along_k ? row : k) + line;
    Chunk values{};
    if (index < (sheet.along_k ? sheet.rows : sheet.depth))
      values = widened_chunk(source, sheet.defers_global, index, first, count, unfit);
#pragma unroll
    for (int at = 0; at < kChunk; ++at) values[at] = at < count ? values[at] : 0;
    if (sheet.terms > 1 && !fit_terms(values)) unfit = 1;
    split_into_terms(values, sheet.terms,
                     [&](int term, const uint4& numbers) { store(line, term, numbers); });
  }
}

// A thread block takes one piece of K, for a tile's rows.
template <bool kAreRegular>
__global__ void __launch_bounds__(kTileThreads, kAreRegular ? 8 : 3)
    widen(const __grid_constant__ std::array<WidenJob, 2> jobs) {
  const bool is_b = blockIdx.x >= jobs[0].blocks;
  const WidenJob& job = jobs[is_b ? 1 : 0];
  const Sheet& sheet = job.sheet;
  // Neighbouring blocks read neighbouring memory.
  const uint32_t index = blockIdx.x - (is_b ? jobs[0].blocks : 0);
  const uint32_t tiles = (sheet.rows + kTile - 1) / kTile;
  const uint32_t pieces = job.unfit.pieces;
  const uint32_t batch = index / (tiles * pieces);
  const uint32_t within = index - batch * tiles * pieces;
  const uint32_t minor = sheet.along_k ? pieces : tiles;
  const uint32_t tile = sheet.along_k ? within / minor : within % minor;
  const uint32_t piece = sheet.along_k ? within % minor : within / minor;

  const PatchPlace place;
  const int row = static_cast<int>(tile) * kTile + place.row(sheet);
  const int start = static_cast<int>(piece) * job.piece_depth;
  const int padded_depth = (sheet.depth + kChunk - 1) / kChunk * kChunk;
  const int end_k = row < sheet.rows ? min(start + job.piece_depth, padded_depth) : 0;
  int k = start + place.k(sheet);
  uint16_t* out = job.widened + batch * job.batch_stride +
                  (sheet.along_k ? row * job.pitch + k : k * job.pitch + row);
  const int64_t step = sheet.along_k ? kTile : kTile * job.pitch;
  const auto store = [&](int line, int term, const uint4& numbers) {
    store_global(reinterpret_cast<uint4*>(out + term * job.term_stride + line * job.pitch),
                 numbers);
  };
  const SheetOrigin origin(sheet, job.source, job.shape, static_cast<int>(batch), row);
  follow_previous_kernel();
  uint32_t unfit = 0;
  if constexpr (kAreRegular) {
    with_reader(sheet, origin, sheet.rows - row, [&](auto reader) {
#pragma unroll 1
      for (; k < end_k; k += kTile, out += step) {
        reader.fetch(k);
        reader.emit(unfit, store);
      }
    });
  } else {
#pragma unroll 1
    for (; k < end_k; k += kTile, out += step)
      emit_any(job, static_cast<int>(batch), row, k, unfit, store);
  }
  unfit = __syncthreads_or(static_cast<int>(unfit));
  if (threadIdx.x == 0) job.unfit.tiles.base[(batch * tiles + tile) * pieces + piece] = unfit != 0;
}

}  // namespace

bool can_overlap_general_kernels() { return can_overlap(widen<true>); }

void launch_widen(const std::array<WidenJob, 2>& jobs, const Queue& queue) {
  const bool are_regular = std::ranges::all_of(
      jobs, [](const WidenJob& job) { return job.blocks == 0 || job.sheet.is_regular; });
  Launch{queue.stream, queue.overlaps, jobs[0].blocks + jobs[1].blocks, kTileThreads}(
      are_regular ? widen<true> : widen<false>, jobs);
}

}  // namespace blockscale::cuda
