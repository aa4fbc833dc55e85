// Both operands to 16-bit terms, noting the rows that those cannot hold.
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
    if ((sheet.terms > 1 || sheet.needs_check) && !fit_terms(sheet, values)) unfit = 1;
    split_into_terms(values, sheet.terms,
                     [&](int term, const uint4& numbers) { store(line, term, numbers); });
  }
}

// A thread's patches of one operand.
class PatchCursor {
 public:
  BLOCKSCALE_DEVICE PatchCursor(const WidenJob& job, uint32_t block) : job_(job) {
    const uint32_t index = (block * kWidenThreads + threadIdx.x) >> job.mate_shift;
    const uint32_t band = index / job.patches.chunks;
    const uint32_t batch = band / job.patches.bands;
    at_ = {static_cast<int>(batch), static_cast<int>(band - batch * job.patches.bands),
           static_cast<int>(index - band * job.patches.chunks)};
  }

  // Calls emit(batch, row, k, whether a value is unfit, store) for each. Returns the unfit rows.
  template <class Emit>
  BLOCKSCALE_DEVICE uint32_t run(const Emit& emit) {
    const WidenJob& job = job_;
    uint32_t rows = 0;
#pragma unroll 1
    for (; at_.batches < job.patches.batches; advance()) {
      const int mate = static_cast<int>(threadIdx.x) & ((1 << job.mate_shift) - 1);
      const int line = ((at_.bands << job.mate_shift) + mate) * kPatchLines;
      if (line >= job.lines) continue;
      const int column = at_.chunks * kChunk;
      const int row = job.sheet.along_k ? line : column;
      uint16_t* out =
          job.widened + (at_.batches * job.batch_stride + int64_t{line} * job.pitch + column);
      uint32_t unfit = 0;
      emit(at_.batches, row, job.sheet.along_k ? column : line, unfit,
           [&](int own_line, int term, const uint4& numbers) {
             store_words(out + term * job.term_stride + int64_t{own_line} * job.pitch, numbers);
           });
      if (unfit != 0) rows |= unfit_bit(job.counts_batches ? at_.batches : 0, row);
    }
    return rows;
  }

 private:
  BLOCKSCALE_DEVICE void advance() {
    const auto& [batches, bands, chunks] = job_.patches;
    at_ = {at_.batches + job_.step.batches, at_.bands + job_.step.bands,
           at_.chunks + job_.step.chunks};
    if (at_.chunks >= chunks) at_.chunks -= chunks, ++at_.bands;
    if (at_.bands >= bands) at_.bands -= bands, ++at_.batches;
  }

  const WidenJob& job_;
  PatchCount at_;
};

BLOCKSCALE_DEVICE SplitGlobal common_factors(const WidenJob& job) {
  return job.sheet.has_factor_table() ? SplitGlobal{1, 1}
                                      : row_factors(job.sheet, job.source, job.shape, 0, 0);
}

template <bool kAreRegular>
__global__ void __launch_bounds__(kWidenThreads, kAreRegular ? kResidentWidenBlocks : 3)
    widen(const __grid_constant__ WidenJobs jobs) {
  __shared__ std::array<uint32_t, kWidenThreads / 32> of_warps;
  const bool is_b = blockIdx.x >= jobs.operands[0].blocks;
  const WidenJob& job = jobs.operands[is_b ? 1 : 0];
  const Sheet& sheet = job.sheet;
  const uint32_t block = blockIdx.x - (is_b ? jobs.operands[0].blocks : 0);
  warm_constants(&job, offsetof(WidenJob, shape), kWidenThreads);
  PatchCursor cursor(job, block);
  follow_previous_kernel();

  const SplitGlobal common = common_factors(job);
  if (block == 0 && threadIdx.x < kChunk && job.late != nullptr && job.early == nullptr)
    job.late[threadIdx.x] = common.late;
  if (blockIdx.x == 0 && threadIdx.x == kWidenThreads - 1 && jobs.factors != nullptr)
    *jobs.factors = {common.late * common_factors(jobs.operands[is_b ? 0 : 1]).late};

  uint32_t rows = 0;
  if constexpr (kAreRegular) {
    with_reader_type<true>(sheet, [&]<class Reader>() {
      rows = cursor.run([&](int batch, int row, int k, uint32_t& unfit, const auto& store) {
        const float* table =
            job.early == nullptr ? nullptr : job.early + (int64_t{batch} * job.factor_rows + row);
        Reader reader(sheet, {sheet, job.source, job.shape, batch, row}, sheet.rows - row,
                      {table, common.early});
        reader.fetch(k);
        reader.emit(unfit, [&](auto... arguments) {
          if (!Reader::kMayStay || job.widened != nullptr) store(arguments...);
        });
      });
    });
  } else {
    rows = cursor.run([&](int batch, int row, int k, uint32_t& unfit, const auto& store) {
      emit_any(job, batch, row, k, unfit, [&](auto... arguments) {
        if (job.widened != nullptr) store(arguments...);
      });
    });
  }
  rows = uniform(rows);
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = rows;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (const uint32_t others : of_warps) rows |= others;
  jobs.unfit[blockIdx.x] = {is_b ? 0 : rows, is_b ? rows : 0};
}

}  // namespace

bool can_overlap_general_kernels() { return can_overlap(widen<true>); }

void launch_widen(const WidenJobs& jobs, const Queue& queue) {
  const auto& [a, b] = jobs.operands;
  const bool are_regular =
      (a.blocks == 0 || a.sheet.is_regular) && (b.blocks == 0 || b.sheet.is_regular);
  Launch{queue.stream, queue.overlaps, a.blocks + b.blocks, kWidenThreads}(
      are_regular ? widen<true> : widen<false>, jobs);
}

}  // namespace blockscale::cuda
