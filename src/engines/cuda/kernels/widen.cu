// An operand to 16-bit terms, noting the rows that those cannot hold.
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
  BLOCKSCALE_DEVICE explicit PatchCursor(const WidenJob& job) : job_(job) {
    const uint32_t index = (blockIdx.x * kWidenThreads + threadIdx.x) >> job.mate_shift;
    const uint32_t band = job.by_chunks.quotient_of(index);
    const uint32_t batch = job.by_bands.quotient_of(band);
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

// By one thread, for a late factor that all rows share.
__device__ __noinline__ void store_late_factor(const WidenJob& job, float late) {
  for (int at = 0; at < kChunk; ++at) job.late[at] = late;
  if (job.factors != nullptr)
    *job.factors = {job.other_late == nullptr ? late : late * *job.other_late};
}

// One kernel for each reader, since one for all waits longer for its instructions. `void` stands
// for an irregular sheet's.
template <class Reader>
__global__ void __launch_bounds__(kWidenThreads, std::is_void_v<Reader> ? 3 : kResidentWidenBlocks)
    widen(const __grid_constant__ WidenJob job) {
  __shared__ std::array<uint32_t, kWidenThreads / 32> of_warps;
  const Sheet& sheet = job.sheet;
  PatchCursor cursor(job);
  job.joins_other ? join_previous_kernel() : follow_previous_kernel();
  const bool shares_factors = sheet.has_row_factors && job.early == nullptr;
  const SplitGlobal common =
      shares_factors ? row_factors(sheet, job.source, job.shape, 0, 0) : SplitGlobal{1, 1};
  const uint32_t own_rows =
      cursor.run([&](int batch, int row, int k, uint32_t& unfit, const auto& store) {
        const auto store_if_widened = [&](auto... arguments) {
          if (job.widened != nullptr) store(arguments...);
        };
        if constexpr (std::is_void_v<Reader>) {
          emit_any(job, batch, row, k, unfit, store_if_widened);
        } else {
          const float* table =
              job.early == nullptr ? nullptr : job.early + (int64_t{batch} * job.factor_rows + row);
          Reader reader(sheet, {sheet, job.source, job.shape, batch, row}, sheet.rows - row,
                        {table, common.early});
          reader.fetch(k);
          if constexpr (Reader::kMayStay) {
            reader.emit(unfit, store_if_widened);
          } else {
            reader.emit(unfit, store);
          }
        }
      });
  uint32_t rows = uniform(own_rows);
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = rows;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (const uint32_t others : of_warps) rows |= others;
  job.unfit[blockIdx.x] = {job.is_b ? 0 : rows, job.is_b ? rows : 0};
  if (blockIdx.x != 0) return;
  wait_for_previous_kernel();
  if (shares_factors) store_late_factor(job, common.late);
}

}  // namespace

bool can_overlap_general_kernels() { return can_overlap(widen<void>); }

void launch_widen(const WidenJob& job, const Queue& queue) {
  void (*kernel)(WidenJob) = widen<void>;
  if (job.sheet.is_regular)
    with_reader_type<true>(job.sheet, [&]<class Reader>() { kernel = widen<Reader>; });
  Launch{queue.stream, queue.overlaps, job.blocks, kWidenThreads}(kernel, job);
}

}  // namespace blockscale::cuda
