// Each row's early and late factor, for sheets in which those differ between rows.
#include "engines/cuda/kernels/sheet_reader.cuh"
#include "engines/cuda/kernels/widen.hpp"

namespace blockscale::cuda {
namespace {

// The largest of some of the row's scales comes to lie midway between the least and the most
// factor, but leaves room for outliers.
BLOCKSCALE_DEVICE SplitGlobal shifted(const Sheet& sheet, int64_t first_scale,
                                      SplitGlobal factors) {
  constexpr int kSamples = 16;
  constexpr int kLeastRoom = 7;
  constexpr int kMostShift = 100;
  std::array<uint32_t, kSamples> codes;
  fetch_scales(sheet, first_scale, codes, [&](int at) {
    return sheet.scale.k.offset(static_cast<int>(int64_t{sheet.depth} * at / kSamples));
  });
  float largest = 0;
  for (const float scale : scale_values(sheet, codes)) largest = fmaxf(largest, fabsf(scale));
  // Blocks of zeros say nothing of the others.
  const int found = exponent_of(largest) < -kMostShift ? -exponent_of(type_info(sheet.type).max)
                                                       : exponent_of(largest);
  const int most = exponent_of(sheet.most_factor);
  const int wanted = min((most + exponent_of(sheet.least_factor)) / 2, most - kLeastRoom);
  const int shift = max(min(found + exponent_of(factors.early) - wanted, kMostShift), -kMostShift);
  return {factors.early * power_of_two(-shift), factors.late * power_of_two(shift)};
}

// The grid's y counts the operands. Rows past the last repeat it.
__global__ void __launch_bounds__(kWidenThreads)
    fill_factor_tables(const __grid_constant__ WidenJobs jobs) {
  const WidenJob& job = jobs[blockIdx.y];
  const Sheet& sheet = job.sheet;
  const int64_t index = int64_t{blockIdx.x} * kWidenThreads + threadIdx.x;
  const int64_t own_batch = quotient(index, max(job.factor_rows, 1));
  const int row = min(static_cast<int>(index - own_batch * job.factor_rows), sheet.rows - 1);
  follow_previous_kernel();
  if (job.early == nullptr || own_batch >= job.patches.batches) return;
  const auto batch = static_cast<int>(own_batch);
  SplitGlobal factors =
      sheet.is_regular
          ? row_factors(sheet, job.source, job.shape, batch, row)
          : split_global(matrix_at(job.source.global, job.shape, batch).row(row).load(0));
  if (sheet.is_shifted())
    factors = shifted(sheet, SheetOrigin(sheet, job.source, job.shape, batch, row).scale, factors);
  job.early[index] = factors.early;
  job.late[index] = factors.late;
}

}  // namespace

void launch_factor_tables(const WidenJobs& jobs, const Queue& queue) {
  int64_t rows = 0;
  for (const WidenJob& job : jobs)
    rows = std::max(rows, int64_t{job.patches.batches} * job.factor_rows);
  if (rows == 0) return;
  const dim3 blocks{static_cast<unsigned>(ceil_div(rows, kWidenThreads)), 2};
  Launch{queue.stream, queue.overlaps, blocks, kWidenThreads}(fill_factor_tables, jobs);
}

}  // namespace blockscale::cuda
