#include "engines/cuda/widened_operands.hpp"

#include <algorithm>

#include "engines/cuda/kernel_needs.hpp"
#include "problem/widening.hpp"

namespace blockscale::cuda {
namespace {

int64_t longest_slice(const MatmulProblem& problem) {
  const int64_t all = round_up(problem.k, kChunk);
  if (problem.allows_fp8_sums || type_info(problem.c.type).mantissa_bits < kBfloat16Bits)
    return all;
  // Products of more bits lose more. On an H100 each of these depths drifts by about 6e-6.
  const int bits =
      significant_bits(problem.a, problem.shape) + significant_bits(problem.b, problem.shape);
  const int64_t depth = bits <= 8 ? 8192 : (bits <= 16 ? 2048 : 1024);
  return std::min(all, problem.c.type == DataType::HALF ? 4 * depth : depth);
}

}  // namespace

WidenedOperand::WidenedOperand(const Operand& operand, const Shape& shape, const Sheet& sheet,
                               bool pads_rows)
    : job_{.sheet = sheet, .shape = shape} {
  if (can_stay_in_place(operand, shape) && (!pads_rows || shape.rows() % kChunk == 0))
    in_place_ = operand.data;
}

void WidenedOperand::reserve_values(DataType type, int multiprocessors, RegionPlanner& scratch) {
  if (can_stay_as(type)) {
    job_.sheet.terms = 1;
    return;
  }
  in_place_ = {};
  const int row_axis = job_.shape.rank - 2;
  widened_ = ScratchMatrix(job_.shape, type, along_k(), terms(), scratch);
  job_.pitch = widened_.view.stride[row_axis + (along_k() ? 0 : 1)];
  job_.term_stride = widened_.elements;
  job_.batch_stride = widened_.elements / job_.shape.batches();

  const int64_t steps = ceil_div(job_.shape.columns(), kTile);
  const int64_t tiles = job_.shape.batches() * ceil_div(job_.shape.rows(), kTile);
  const int64_t each = std::clamp<int64_t>(tiles * steps / multiprocessors / 16, 1, 4);
  job_.piece_depth = static_cast<int>(each * kTile);
  job_.unfit.pieces = static_cast<int>(ceil_div(steps, each));
  View& flags = job_.unfit.tiles;
  flags.block[row_axis] = kTile;
  int64_t count = job_.unfit.pieces;
  for (int axis = row_axis; axis >= 0; --axis) {
    flags.stride[axis] = job_.shape.dims[axis] == 1 ? 0 : count;
    count *= ceil_div(job_.shape.dims[axis], flags.block[axis]);
  }
  job_.unfit.count = job_.blocks = static_cast<uint32_t>(count);
  flags_offset_ = scratch.reserve(count);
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
  job.widened = reinterpret_cast<uint16_t*>(scratch + widened_.offset);
  job.unfit.tiles.base = scratch + flags_offset_;
  return job;
}

WidenedOperands::WidenedOperands(const MatmulProblem& problem, const std::array<Sheet, 2>& sheets,
                                 bool is_for_vendor, const DeviceInfo& device,
                                 RegionPlanner& scratch)
    : a(problem.a, operand_shape(problem, problem.a, problem.m()), sheets[0], false),
      b(problem.b, operand_shape(problem, problem.b, problem.n()), sheets[1], is_for_vendor),
      slice_depth_(longest_slice(problem)) {
  using enum DataType;
  const DataType type =
      is_for_vendor && a.can_stay_as(HALF) && b.can_stay_as(HALF) ? HALF : BFLOAT16;
  a.reserve_values(type, device.multiprocessors, scratch);
  b.reserve_values(type, device.multiprocessors, scratch);
}

WidenedOperands::Bound WidenedOperands::widen(const MatmulProblem& bound, uint8_t* scratch,
                                              const Queue& queue) const {
  const Bound result{{a.job(bound.a, scratch), b.job(bound.b, scratch)},
                     {a.values(bound.a, scratch), b.values(bound.b, scratch)}};
  if (widens()) launch_widen(result.jobs, queue);
  return result;
}

}  // namespace blockscale::cuda
