#include "engines/cuda/route_choice.hpp"

#include <algorithm>

#include "engines/cuda/fold/schedule.hpp"
#include "engines/cuda/fused/tiling.hpp"
#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/tiled/split.hpp"
#include "problem/widening.hpp"

namespace blockscale::cuda {
namespace {

// An H100's rates, for each microsecond.
constexpr double kReadBytes = 3.0e6;
constexpr double kCopyBytes = 2.5e6;  // Read and written together.
constexpr double kBfloat16Operations = 8.3e8;

double elements_of(const MatmulProblem& problem, const Operand& operand, int64_t rows) {
  return static_cast<double>(operand_shape(problem, operand, rows).volume());
}

// A kernel that rewrites an operand with elements of `bits`.
double pass_time(const MatmulProblem& problem, const Operand& operand, int64_t rows, int bits) {
  return 1.6 + elements_of(problem, operand, rows) * (bit_width(operand.data.type) + bits) / 8 /
                   kCopyBytes;
}

bool is_scaled(const Operand& operand) {
  return operand.scale.is_present() && bit_width(operand.data.type) <= 8;
}

// The decoding kernels store their results after their last products, which a short K shows.
double store_time(const MatmulProblem& problem) {
  const bool quantizes = problem.c_target.codes.is_present();
  const double each = quantizes ? 3e-6 : (problem.c.type == DataType::FLOAT ? 2.2e-6 : 0.8e-6);
  return (quantizes ? 2.5 : 0) + each * static_cast<double>(problem.shape.volume());
}

double fold_time(const MatmulProblem& problem, const DeviceInfo& device) {
  const double weights =
      problem.b_table.view.is_present()
          ? 0
          : 3 + pass_time(problem, problem.b, problem.n(), bit_width(problem.b.data.type));
  return 3.7 + pass_time(problem, problem.a, problem.m(), 8) + weights + store_time(problem) +
         fold::choose_tiling(problem, device.multiprocessors / fold::kClusterSize).microseconds;
}

// A thread block copies each row, and slowly unless it has an MX format along K.
double token_copy_time(const MatmulProblem& problem) {
  const Operand& a = problem.a;
  const Shape shape = operand_shape(problem, a, problem.m());
  const auto rows = static_cast<double>(shape.batches() * shape.rows());
  const bool has_rows = has_aligned_rows(a.data, shape, kChunk);
  if (has_rows && !a.scale.is_present()) return 0;
  if (has_rows && is_mx(a, shape))
    return 1.5 + std::max(pass_time(problem, a, problem.m(), 16), 1e-3 * rows);
  return 4 + 4e-3 * rows + (has_rows ? 7e-6 : 14e-6) * static_cast<double>(shape.volume());
}

double fused_time(const MatmulProblem& problem, const DeviceInfo& device) {
  using fused::Flavour;
  const fused::Extents extents = fused::extents_of(problem);
  const fused::Tiling tiling =
      choose_tiling(extents, device,
                    device.compute_capability == kHopper ? Flavour::kSingle : Flavour::kPortable);
  return expected_microseconds(extents, tiling) + token_copy_time(problem) + store_time(problem);
}

// A second kernel that takes FP32 sums from memory.
double finish_time(const MatmulProblem& problem) {
  return 2.6 + 2e-6 * static_cast<double>(problem.shape.volume());
}

// The other routes run it on their sums, before they store them.
double separate_epilogue_time(const MatmulProblem& problem) {
  return problem.epilogue.is_present ? 1 + finish_time(problem) : 0;
}

double separate_quantize_time(const MatmulProblem& problem) {
  return problem.c_target.is_present() ? 2.1 + 1.2e-6 * static_cast<double>(problem.shape.volume())
                                       : 0;
}

// The kernel that writes the operands' terms.
double widen_time(const MatmulProblem& problem, const std::array<Sheet, 2>& sheets) {
  double bytes = 0;
  for (const auto& [operand, sheet] :
       {std::pair(&problem.a, sheets.data()), std::pair(&problem.b, &sheets[1])}) {
    const Shape shape = operand_shape(problem, *operand, sheet->rows);
    if (sheet->type != DataType::BFLOAT16 || !can_stay_in_place(*operand, shape))
      bytes +=
          static_cast<double>(shape.volume()) * (bit_width(sheet->type) / 8.0 + 2 * sheet->terms);
  }
  return bytes > 0 ? 3.4 + 4.4e-7 * bytes : 0;
}

double widened_time(const MatmulProblem& problem) {
  const std::array sheets{sheet_of(problem.a, operand_shape(problem, problem.a, problem.m())),
                          sheet_of(problem.b, operand_shape(problem, problem.b, problem.n()))};
  const bool is_half = sheets[0].type == DataType::HALF && sheets[1].type == DataType::HALF;
  const auto products =
      static_cast<double>(is_half ? 1 : term_pairs(sheets[0].terms, sheets[1].terms).size());
  const double bytes = 2 * (elements_of(problem, problem.a, problem.m()) +
                            elements_of(problem, problem.b, problem.n()));
  const auto results = static_cast<double>(problem.shape.volume());
  const auto k = static_cast<double>(problem.k);
  const DataType type = problem.c.type;
  const bool writes_c =
      (type == DataType::FLOAT ||
       (type == (is_half ? DataType::HALF : DataType::BFLOAT16) && products == 1)) &&
      !problem.epilogue.is_present && !problem.a.global.is_present() &&
      !problem.b.global.is_present() && problem.n() % kChunk == 0 &&
      (sheets[0].along_k || problem.m() % kChunk == 0);
  const double product = std::max(bytes / kReadBytes, 2 * results * k / kBfloat16Operations) +
                         4.9e-7 * results * (writes_c ? bit_width(type) / 8 : 4) + 2.3 +
                         1.3e-3 * std::min(k, 2048.);
  const double finish =
      problem.epilogue.is_present ? separate_epilogue_time(problem) : finish_time(problem);
  return (is_half ? 0 : widen_time(problem, sheets)) + products * product +
         (writes_c ? 0 : finish) + separate_quantize_time(problem);
}

// What the two tile kernels leave to others.
double time_after_tiles(const MatmulProblem& problem) {
  return problem.epilogue.is_present
             ? separate_epilogue_time(problem) + separate_quantize_time(problem)
             : 0;
}

double direct_time(const MatmulProblem& problem, const DeviceInfo& device) {
  return tiled::split_direct(problem, device).microseconds + time_after_tiles(problem);
}

double tiled_time(const MatmulProblem& problem, const DeviceInfo& device) {
  return 0.8 + widen_time(problem, tiled::sheets_of(problem)) +
         tiled::split_widened(problem, device).microseconds + time_after_tiles(problem);
}

}  // namespace

std::vector<RouteEstimate> rank_routes(const MatmulProblem& problem, const DeviceInfo& device) {
  using enum RouteKind;
  std::vector<RouteEstimate> routes;
  if (has_countable_tiles(problem)) routes.push_back({kDirect, direct_time(problem, device)});
  if (problem.is_grouped()) {
    routes.insert(routes.begin(), {kFused, 0});
    return routes;
  }
  if (device.compute_capability == kHopper && problem.allows_fp8_sums && is_scaled(problem.a) &&
      is_scaled(problem.b) && fold::can_count(problem))
    routes.push_back({kFold, fold_time(problem, device)});
  for (const auto& [kind, view] :
       {std::pair(kFused, problem), std::pair(kFusedSwapped, with_operands_swapped(problem))}) {
    if (!is_scaled(view.b) || !fused::can_count(view)) continue;
    // With the operands swapped, the results go through memory to be quantized.
    const bool quantizes_later = view.c_target != problem.c_target;
    routes.push_back(
        {kind, fused_time(view, device) + (quantizes_later ? 3 + 2 * finish_time(problem) : 0)});
  }
  if (has_countable_tiles(problem)) {
    routes.push_back({kWidened, widened_time(problem)});
    if (device.compute_capability == kHopper && problem.shape.rank <= 3)
      routes.push_back({kTiled, tiled_time(problem, device)});
  }
  std::ranges::stable_sort(routes, {}, &RouteEstimate::microseconds);
  return routes;
}

}  // namespace blockscale::cuda
