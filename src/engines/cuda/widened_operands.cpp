#include "engines/cuda/widened_operands.hpp"

#include <algorithm>

#include "base/failure.hpp"

namespace blockscale::cuda {
WidenedOperand::WidenedOperand(const MatmulProblem& problem, bool is_b, const Sheet& sheet,
                               bool stays, const DeviceInfo& device, RegionPlanner& scratch)
    : job_{.is_b = is_b, .sheet = sheet} {
  const Operand& operand = is_b ? problem.b : problem.a;
  const Shape shape = job_.shape = operand_shape(problem, operand, sheet.rows);
  const int64_t lines = along_k() ? shape.rows() : round_up(shape.columns(), kChunk);
  job_.lines = static_cast<int>(lines);
  job_.mate_shift = sheet.has_column_factors ? 2 : 0;
  job_.counts_batches = shape.batches() == problem.shape.batches();
  job_.patches = {static_cast<int>(shape.batches()),
                  static_cast<int>(ceil_div(lines, kPatchLines << job_.mate_shift)),
                  static_cast<int>(ceil_div(along_k() ? shape.columns() : shape.rows(), kChunk))};
  if (!stays || sheet.needs_check) deal_patches(device.multiprocessors);
  if (stays) {
    in_place_ = operand.data;
    return;
  }
  widened_ = ScratchMatrix(shape, sheet.term_type(), along_k(), terms(), scratch);
  job_.pitch = static_cast<int>(widened_.view.stride[shape.rank - (along_k() ? 2 : 1)]);
  job_.term_stride = widened_.elements;
  job_.batch_stride = widened_.elements / shape.batches();
  if (!sheet.has_row_factors) return;

  const bool has_table = sheet.has_factor_table();
  Shape column = shape;
  std::fill(column.dims.begin() + (has_table ? shape.rank - 1 : 0), column.dims.end(), 1);
  factors_ = ScratchMatrix(column, DataType::FLOAT, false, 2, scratch, 1);
  if (has_table) {
    job_.factor_rows = static_cast<int>(factors_.elements / shape.batches());
  } else {
    factors_.view.stride = {};
  }
}

// Each thread takes as many patches. With many, a few waves of blocks even out their speeds.
void WidenedOperand::deal_patches(int multiprocessors) {
  constexpr int64_t kMostWaves = 4;
  const auto& [batches, bands, chunks] = job_.patches;
  const int64_t patches = int64_t{batches} * bands * chunks << job_.mate_shift;
  const int64_t wave = int64_t{kResidentWidenBlocks} * multiprocessors * kWidenThreads;
  const int64_t each =
      ceil_div(patches, wave * std::clamp<int64_t>(patches / wave / 2, 1, kMostWaves));
  const int64_t blocks = ceil_div(patches, each * kWidenThreads);
  const auto threads = static_cast<int>(blocks * kWidenThreads >> job_.mate_shift);
  job_.blocks = static_cast<uint32_t>(blocks);
  job_.by_chunks = Divisor(chunks);
  job_.by_bands = Divisor(bands);
  job_.step = {threads / chunks / bands, threads / chunks % bands, threads % chunks};
}

int64_t WidenedOperand::pitch() const {
  const int rank = job_.shape.rank;
  return std::max(layout().stride[rank - (along_k() ? 2 : 1)],
                  job_.shape.dims[rank - (along_k() ? 1 : 2)]);
}

WidenJob WidenedOperand::job(const Operand& operand, uint8_t* scratch) const {
  WidenJob job = job_;
  job.source = operand;
  job.sheet.bind(operand);
  if (is_widened()) job.widened = reinterpret_cast<uint16_t*>(scratch + widened_.offset);
  if (!job.sheet.has_row_factors || !is_widened()) return job;
  job.late = reinterpret_cast<float*>(scratch + factors_.offset);
  if (job.factor_rows > 0) job.early = job.late + factors_.elements;
  return job;
}

WidenedOperands::WidenedOperands(const MatmulProblem& problem, const Sheets& sheets,
                                 std::array<bool, 2> stay, const DeviceInfo& device,
                                 RegionPlanner& scratch)
    : a(problem, false, sheets[0], stay[0], device, scratch),
      b(problem, true, sheets[1], stay[1], device, scratch),
      unfit_offset_(scratch.reserve((a.blocks() + b.blocks()) * int64_t{sizeof(UnfitBits)})) {}

std::string WidenedOperands::step_name(const char* multiplier) const {
  if (!a.is_widened() && !b.is_widened()) return multiplier;
  return concat("widen to ", a.layout().type == DataType::HALF ? "fp16, " : "bf16, ", multiplier);
}

WidenedOperands::Bound WidenedOperands::widen(const MatmulProblem& bound, uint8_t* scratch,
                                              const Queue& queue, lt::GemmFactors* factors) const {
  WidenJobs jobs{a.job(bound.a, scratch), b.job(bound.b, scratch)};
  auto& [of_a, of_b] = jobs;
  of_a.unfit = reinterpret_cast<UnfitBits*>(scratch + unfit_offset_);
  of_b.unfit = of_a.unfit + of_a.blocks;
  (of_b.sheet.has_row_factors ? of_b : of_a).factors = factors;
  of_b.other_late = of_a.late;
  of_b.joins_other = of_a.blocks > 0;
  launch_factor_tables(jobs, queue);
  for (const WidenJob& job : jobs) {
    if (job.blocks > 0) launch_widen(job, queue);
  }
  return {{of_a.sheet, of_b.sheet},
          {a.values(bound.a, scratch), b.values(bound.b, scratch)},
          {of_a.unfit, of_a.blocks + of_b.blocks, {of_a.counts_batches, of_b.counts_batches}}};
}

}  // namespace blockscale::cuda
