#include "engines/cuda/convert/route.hpp"

#include <algorithm>
#include <bit>

#include "engines/cuda/convert/launchers.hpp"
#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/kernels/launchers.hpp"

namespace blockscale::cuda::convert {
namespace {

using enum DataType;
using enum Direction;

std::optional<Direction> direction_of(const Job& job, PatchSize along) {
  const Shape& shape = job.shape;
  const bool is_across = runs_across(job.values, shape);
  if (!job.codes.is_present() ||
      has_lines(shape, job.codes, shape.rank - 1, (is_across ? kAcrossPatch : along).run))
    return is_across ? kValuesAcross : kAlong;
  if (has_lines(shape, job.codes, shape.rank - 2, kAcrossPatch.pieces) &&
      shape.rows() % kAcrossPatch.pieces == 0)
    return kBothAcross;
  return std::nullopt;
}

unsigned power_of_two_for(int64_t count, unsigned most) {
  return std::bit_ceil(static_cast<unsigned>(std::min<int64_t>(count, most)));
}

// False if the kernels could not count in 32 bits.
bool lay_out_threads(Job& job, Direction direction, PatchSize size) {
  const int64_t rows = job.shape.rows();
  const int64_t runs = job.shape.columns() / size.run;
  int64_t minor = 0;
  int64_t major = 0;
  if (direction == kAlong) {
    const unsigned most = std::max(kPatchThreads / power_of_two_for(rows, kPatchThreads), 32U);
    // The two threads of an MX block are neighbours.
    const unsigned width =
        power_of_two_for(std::max<int64_t>(ceil_div(runs, size.pieces), 2), most);
    job.threads = {width, kPatchThreads / width, 1};
    minor = ceil_div(runs, int64_t{size.pieces} * width);
    major = ceil_div(rows, job.threads.y);
  } else {
    // Each access of a warp fills whole sectors, on both sides.
    const bool writes_fp6 = job.writes_codes && bit_width(job.codes.type) == 6;
    const unsigned width = direction == kValuesAcross ? (writes_fp6 ? 8 : 4) : 2;
    const unsigned depth = runs > int64_t{width} && width < 8 ? 2 : 1;
    job.threads = {width, kPatchThreads / width / depth, depth};
    minor = ceil_div(rows, int64_t{size.pieces} * job.threads.y);
    major = ceil_div(runs, int64_t{width} * depth);
  }
  constexpr int64_t kMost = int64_t{1} << 30;
  const int64_t lines = job.shape.batches() * major;
  const int64_t layers = ceil_div(lines, 65535);
  job.runs = static_cast<int>(runs);
  job.lines = static_cast<uint32_t>(major);
  job.blocks = {static_cast<unsigned>(minor), static_cast<unsigned>(ceil_div(lines, layers)),
                static_cast<unsigned>(layers)};
  return std::max({rows, runs, lines}) <= kMost;
}

bool make_three_axes(Job& job) {
  if (job.shape.rank > 2) return job.shape.rank == 3 && job.scale.block[0] == 1;
  job.shape = {3, {1, job.shape.dims[0], job.shape.dims[1]}};
  for (View* view : job.views()) {
    view->stride = {0, view->stride[0], view->stride[1]};
    view->block = {1, view->block[0], view->block[1]};
  }
  return true;
}

struct Route {
  Job job;
  Kernel kernel;
  bool overlaps = can_overlap(kernel);

  void operator()(const Call& call) const {
    launch(kernel, bind_buffers(job, call.buffers), overlaps,
           static_cast<cudaStream_t>(call.stream));
  }
};

// `kernel_of` maps a direction to the kernel.
template <class KernelOf>
std::optional<Step> plan_job(Job job, PatchSize along, const KernelOf& kernel_of) {
  if (!make_three_axes(job)) return std::nullopt;
  const Shape& shape = job.shape;
  const int last = shape.rank - 1;
  const std::optional<Direction> direction = direction_of(job, along);
  if (!direction || job.values.slot < 0 || !is_wide_float(job.values.type) ||
      job.global.stride[last] != 0)
    return std::nullopt;
  const PatchSize size = *direction == kAlong ? along : kAcrossPatch;
  const auto rows = static_cast<uint64_t>(job.scale.block[last - 1]);
  const auto columns = static_cast<uint64_t>(job.scale.block[last]);
  const bool has_plain_scales = job.scale.slot >= 0 && std::has_single_bit(rows) &&
                                std::has_single_bit(columns) && job.scale.block[last] >= size.run;
  if (job.scale.is_present() && !has_plain_scales) return std::nullopt;
  if (shape.columns() % size.run != 0 || !lay_out_threads(job, *direction, size))
    return std::nullopt;
  job.row_shift = std::countr_zero(rows);
  job.run_shift = std::countr_zero(columns / size.run);
  job.has_aligned_values = *direction == kAlong
                               ? has_lines(shape, job.values, last, size.run)
                               : has_lines(shape, job.values, last - 1, size.pieces);
  job.has_whole_quads = shape.columns() % 64 == 0 && has_lines(shape, job.codes, last, 64);
  return Step{*direction == kAlong ? "along memory" : "across memory", 0,
              Route{job, kernel_of(*direction)}};
}

bool is_element(DataType type) {
  return visit_element_type(type, []<DataType>() {});
}

}  // namespace

std::optional<Step> plan(const QuantizeProblem& p) {
  const bool is_mx = is_element(p.y.type) && p.scale.type == FP8_E8M0 && p.block_size() == 32;
  const bool is_nvfp4 = p.y.type == FP4_E2M1 && p.scale.type == FP8_E4M3 && p.block_size() == 16;
  if (!is_mx && !is_nvfp4) return std::nullopt;
  return plan_job(
      {p.shape, p.x, p.y, p.scale, p.global, p.rule, true}, kQuantizeAlongPatch,
      [&](Direction direction) { return quantize_kernel(p.y.type, p.scale.type, direction); });
}

std::optional<Step> plan(const DequantizeProblem& p) {
  const auto& [data, scale, global] = p.x;
  if (!is_element(data.type) ||
      (scale.type != FP8_E8M0 && scale.type != FP8_E4M3 && scale.type != FLOAT))
    return std::nullopt;
  const auto plan_for = [&](const Job& job) {
    return plan_job(job, kDequantizeAlongPatch, [&](Direction direction) {
      return dequantize_kernel(p.x.data.type, direction);
    });
  };
  // The last axis is the one along which y runs. Codes or blocks may run along the one before it.
  const Job job{p.shape, p.y, data, scale, global};
  Job turned = job;
  const int rows = job.shape.rank - 2;
  std::swap(turned.shape.dims[rows], turned.shape.dims[rows + 1]);
  for (View* view : turned.views()) {
    std::swap(view->stride[rows], view->stride[rows + 1]);
    std::swap(view->block[rows], view->block[rows + 1]);
  }
  const std::optional<Step> step = plan_for(job);
  return step ? step : plan_for(turned);
}

std::optional<Step> plan(const PointwiseProblem& p) {
  const int last = p.shape.rank - 1;
  WordCopy copy{p.shape, p.in[0], p.out};
  if (p.op.mode != PointwiseMode::IDENTITY || p.shape.columns() % 4 != 0 ||
      p.shape.volume() >= int64_t{1} << 33)
    return std::nullopt;
  for (View* view : copy.views()) {
    if (view->type != UINT8 || !has_lines(p.shape, *view, last, 4)) return std::nullopt;
    view->stride[last] = 4;
  }
  copy.words.dims[last] /= 4;
  return Step{"copy", 0, [copy, overlaps = can_overlap_copies()](const Call& call) {
                launch(bind_buffers(copy, call.buffers), overlaps,
                       static_cast<cudaStream_t>(call.stream));
              }};
}

std::optional<Step> plan(const GlobalScaleProblem& p) {
  std::optional<Step> step = plan_job({.shape = p.shape, .values = p.x, .global = p.global},
                                      kQuantizeAlongPatch, search_kernel);
  if (!step) return step;
  step->run = [p, search = step->run](const Call& call) {
    const GlobalScaleProblem bound = bind_buffers(p, call.buffers);
    auto* stream = static_cast<cudaStream_t>(call.stream);
    launch_start_search(bound, stream);
    search(call);
    launch_finish_search(bound, stream);
  };
  return step;
}

}  // namespace blockscale::cuda::convert
