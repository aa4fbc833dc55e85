#include "engines/cuda/route_choice.hpp"

#include <algorithm>

#include "engines/cuda/fold/schedule.hpp"
#include "engines/cuda/fused/tiling.hpp"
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

double fold_time(const MatmulProblem& problem, const DeviceInfo& device) {
  const double weights =
      problem.b_table.view.is_present()
          ? 0
          : 3 + pass_time(problem, problem.b, problem.n(), bit_width(problem.b.data.type));
  return 3.7 + pass_time(problem, problem.a, problem.m(), 8) + weights +
         fold::choose_tiling(problem, device.multiprocessors / fold::kClusterSize).microseconds;
}

double fused_time(const MatmulProblem& problem, const DeviceInfo& device) {
  using fused::Flavour;
  const fused::Extents extents = fused::extents_of(problem);
  const fused::Tiling tiling =
      choose_tiling(extents, device,
                    device.compute_capability == kHopper ? Flavour::kSingle : Flavour::kPortable);
  return expected_microseconds(extents, tiling) +
         (problem.a.scale.is_present() ? 1.5 + pass_time(problem, problem.a, problem.m(), 16) : 0);
}

double widened_time(const MatmulProblem& problem) {
  double time = 9;
  double bytes = 0;
  int64_t products = 1;
  for (const auto& [operand, rows] :
       {std::pair(&problem.a, problem.m()), std::pair(&problem.b, problem.n())}) {
    const int64_t terms = ceil_div(significant_bits(*operand, problem.shape), kBfloat16Bits);
    products *= terms;
    bytes += 2 * elements_of(problem, *operand, rows);
    if (terms > 1 || operand->scale.is_present())
      time += pass_time(problem, *operand, rows, static_cast<int>(16 * terms));
  }
  const auto results = static_cast<double>(problem.shape.volume());
  const bool has_globals = problem.a.global.is_present() || problem.b.global.is_present();
  // Sums that cuBLASLt cannot finish itself go through memory as FP32, and a slower kernel.
  if (has_globals || products > 1 || problem.epilogue.is_present ||
      problem.c.type == DataType::HALF)
    time += 2 + results * 14 / kCopyBytes;
  return time + static_cast<double>(products) *
                    std::max(bytes / kReadBytes,
                             2 * results * static_cast<double>(problem.k) / kBfloat16Operations);
}

}  // namespace

std::vector<RouteEstimate> rank_routes(const MatmulProblem& problem, const DeviceInfo& device) {
  using enum RouteKind;
  if (problem.is_grouped()) return {{kFused, 0}};
  std::vector<RouteEstimate> routes;
  if (device.compute_capability == kHopper && problem.allows_fp8_sums && is_scaled(problem.a) &&
      is_scaled(problem.b) && fold::can_count(problem))
    routes.push_back({kFold, fold_time(problem, device)});
  for (const auto& [kind, view] :
       {std::pair(kFused, problem), std::pair(kFusedSwapped, with_operands_swapped(problem))}) {
    if (is_scaled(view.b) && fused::can_count(view))
      routes.push_back({kind, fused_time(view, device)});
  }
  routes.push_back({kWidened, widened_time(problem)});
  std::ranges::stable_sort(routes, {}, &RouteEstimate::microseconds);
  return routes;
}

}  // namespace blockscale::cuda
