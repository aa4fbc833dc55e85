#include "engines/cuda/widened_operands.hpp"

#include <algorithm>

#include "base/failure.hpp"

namespace blockscale::cuda {
WidenedOperand::WidenedOperand(const MatmulProblem& problem, bool is_b, const Sheet& sheet,
                               bool stays, RegionPlanner& scratch)
    : job_{.sheet = sheet} {
  const Operand& operand = is_b ? problem.b : problem.a;
  const Shape shape = job_.shape = operand_shape(problem, operand, sheet.rows);
  const int64_t lines = along_k() ? shape.rows() : round_up(shape.columns(), kChunk);
  job_.lines = static_cast<int>(lines);
  job_.mate_shift = sheet.has_column_factors ? 2 : 0;
  job_.counts_batches = shape.batches() == problem.shape.batches();
  job_.patches = {static_cast<int>(shape.batches()),
                  static_cast<int>(ceil_div(lines, kPatchLines << job_.mate_shift)),
                  static_cast<int>(ceil_div(along_k() ? shape.columns() : shape.rows(), kChunk))};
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

int64_t WidenedOperand::patches() const {
  const auto& [batches, bands, chunks] = job_.patches;
  return is_widened() || job_.sheet.needs_check
             ? int64_t{batches} * bands * chunks << job_.mate_shift
             : 0;
}

void WidenedOperand::set_blocks(int64_t blocks) {
  const auto& [batches, bands, chunks] = job_.patches;
  const auto threads = static_cast<int>(blocks * kWidenThreads >> job_.mate_shift);
  job_.blocks = static_cast<uint32_t>(blocks);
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
    : a(problem, false, sheets[0], stay[0], scratch),
      b(problem, true, sheets[1], stay[1], scratch) {
  // All thread blocks run at once, and each thread takes as many patches.
  const int64_t most = int64_t{kResidentWidenBlocks} * device.multiprocessors;
  const int64_t each =
      kWidenThreads * ceil_div(a.patches() + b.patches() + 1, (most - 2) * kWidenThreads);
  a.set_blocks(ceil_div(a.patches(), each));
  b.set_blocks(ceil_div(b.patches(), each));
  unfit_offset_ = scratch.reserve(most * int64_t{sizeof(UnfitBits)});
}

std::string WidenedOperands::step_name(const char* multiplier) const {
  if (!a.is_widened() && !b.is_widened()) return multiplier;
  return concat("widen to ", a.layout().type == DataType::HALF ? "fp16, " : "bf16, ", multiplier);
}

WidenedOperands::Bound WidenedOperands::widen(const MatmulProblem& bound, uint8_t* scratch,
                                              const Queue& queue, lt::GemmFactors* factors) const {
  const WidenJobs jobs{reinterpret_cast<UnfitBits*>(scratch + unfit_offset_),
                       factors,
                       {a.job(bound.a, scratch), b.job(bound.b, scratch)}};
  const auto& [of_a, of_b] = jobs.operands;
  const uint32_t blocks = of_a.blocks + of_b.blocks;
  launch_factor_tables(jobs, queue);
  if (blocks > 0) launch_widen(jobs, queue);
  return {{of_a.sheet, of_b.sheet},
          {a.values(bound.a, scratch), b.values(bound.b, scratch)},
          {jobs.unfit, blocks, {of_a.counts_batches, of_b.counts_batches}}};
}

}  // namespace blockscale::cuda
