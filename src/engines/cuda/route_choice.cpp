#include "engines/cuda/route_choice.hpp"

#include <algorithm>

#include "engines/cuda/direct/tiling.hpp"
#include "engines/cuda/fold/schedule.hpp"
#include "engines/cuda/fused/tiling.hpp"
#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/kernels/sheet.hpp"
#include "engines/cuda/kernels/tiles.hpp"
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

double widened_time(const MatmulProblem& problem) {
  double widened_bytes = 0;
  double bytes = 0;
  int products = 1;
  for (const auto& [operand, rows] :
       {std::pair(&problem.a, problem.m()), std::pair(&problem.b, problem.n())}) {
    const Sheet sheet = sheet_of(*operand, operand_shape(problem, *operand, rows));
    const double elements = elements_of(problem, *operand, rows);
    products *= sheet.terms;
    bytes += 2 * elements;
    if (sheet.terms > 1 || operand->scale.is_present() || !sheet.is_packed)
      widened_bytes += elements * (bit_width(sheet.type) / 8.0 + 2 * sheet.terms);
  }
  const auto results = static_cast<double>(problem.shape.volume());
  const DataType type = problem.c.type;
  const bool writes_c =
      (type == DataType::FLOAT || (type == DataType::BFLOAT16 && products == 1)) &&
      !problem.a.global.is_present() && !problem.b.global.is_present() && problem.n() % kChunk == 0;
  const double product = std::max(bytes / kReadBytes, 2 * results * static_cast<double>(problem.k) /
                                                          kBfloat16Operations) +
                         results * (writes_c ? bit_width(type) / 8 : 4) / kCopyBytes + 2.4;
  return 4 + widened_bytes / kCopyBytes + std::min(products, 6) * product +
         (writes_c ? 0 : finish_time(problem));
}

// The other routes run it on their sums, before they store them.
double separate_epilogue_time(const MatmulProblem& problem) {
  return problem.epilogue.is_present ? 1 + finish_time(problem) : 0;
}

double direct_time(const MatmulProblem& problem, const DeviceInfo& device) {
  const direct::Tiling tiling = direct::choose_tiling(problem, device);
  const bool quantizes_later = tiling.parts > 1 && problem.c_target.codes.is_present();
  return tiling.microseconds + separate_epilogue_time(problem) + (quantizes_later ? 2 : 0);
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
    if (is_scaled(view.b) && fused::can_count(view))
      routes.push_back({kind, fused_time(view, device)});
  }
  if (has_countable_tiles(problem)) {
    const bool quantizes = problem.c_target.codes.is_present();
    routes.push_back({kWidened, widened_time(problem) + separate_epilogue_time(problem) +
                                    (quantizes ? finish_time(problem) : 0)});
  }
  std::ranges::stable_sort(routes, {}, &RouteEstimate::microseconds);
  return routes;
}

}  // namespace blockscale::cuda
