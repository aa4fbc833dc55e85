#include "engines/cuda/route_choice.hpp"

#include <algorithm>

#include "engines/cuda/fold/schedule.hpp"
#include "engines/cuda/fused/tiling.hpp"
#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/subnormals.hpp"
#include "engines/cuda/tiled/split.hpp"
#include "engines/cuda/vendor_product.hpp"
#include "problem/widening.hpp"

namespace blockscale::cuda {
namespace {

// What an H100 reads and writes together in a microsecond.
constexpr double kCopyBytes = 2.5e6;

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
  const auto turning = [&](const Operand& operand, int64_t rows) {
    return runs_along_k(operand, problem.shape)
               ? 0
               : 1.6 + 1.5e-6 * elements_of(problem, operand, rows);
  };
  const double tokens = pass_time(problem, problem.a, problem.m(), 8) +
                        1.2e-3 * static_cast<double>(problem.shape.batches() * problem.m());
  // Some results go out one by one.
  const double single_stores =
      (problem.n() % kChunk != 0 ? 2.5e-6 : 0) + (bit_width(problem.c.type) <= 8 ? 1.6e-6 : 0);
  // Batches of small tiles keep the kernel waiting.
  return (problem.shape.batches() > 1 ? 1.3 : 1) *
         (4.4 + turning(problem.a, problem.m()) + turning(problem.b, problem.n()) + tokens +
          weights + store_time(problem) +
          single_stores * static_cast<double>(problem.shape.volume()) +
          fold::choose_tiling(problem, device.multiprocessors / fold::kClusterSize).microseconds);
}

// A thread block copies each row, and slowly unless it has FP16 or an MX format along K.
double token_copy_time(const MatmulProblem& problem, bool keeps_order) {
  const Operand& a = problem.a;
  const Shape shape = operand_shape(problem, a, problem.m());
  const auto rows = static_cast<double>(shape.batches() * shape.rows());
  const bool has_rows = has_aligned_rows(a.data, shape, kChunk);
  const bool is_lifted = a.data.type == DataType::HALF &&
                         subnormal_excess(problem, a.data.type, problem.b, keeps_order) > 0;
  if (has_rows && !a.scale.is_present() && !is_lifted) return 0;
  if (has_rows && (is_mx(a, shape) || !a.scale.is_present()))
    return 1.5 + std::max(pass_time(problem, a, problem.m(), 16), 1e-3 * rows);
  return 4 + 4e-3 * rows + (has_rows ? 7e-6 : 14e-6) * static_cast<double>(shape.volume());
}

double fused_time(const MatmulProblem& problem, const DeviceInfo& device) {
  using fused::Flavour;
  const fused::Extents extents = fused::extents_of(problem);
  const fused::Tiling tiling =
      choose_tiling(extents, device,
                    device.compute_capability == kHopper ? Flavour::kSingle : Flavour::kPortable);
  // What the kernel's own estimate leaves out shows in small problems. Large ones hide it.
  const double traffic = std::min(0.3 + 3e-7 * elements_of(problem, problem.a, problem.m()) +
                                      4e-7 * static_cast<double>(problem.shape.volume()),
                                  3.0);
  return expected_microseconds(extents, tiling) + traffic +
         token_copy_time(problem, uses_wgmma(tiling.flavour)) + store_time(problem);
}

// A second kernel that takes FP32 sums from memory.
double finish_time(const MatmulProblem& problem) {
  return 1.8 + 2e-6 * static_cast<double>(problem.shape.volume());
}

// The other routes run it on their sums, before they store them.
double separate_epilogue_time(const MatmulProblem& problem) {
  return problem.epilogue.is_present ? 1 + finish_time(problem) : 0;
}

double separate_quantize_time(const MatmulProblem& problem) {
  return problem.c_target.is_present() ? 1.6 + 1.2e-6 * static_cast<double>(problem.shape.volume())
                                       : 0;
}

// The kernels that write the operands' terms.
double widen_time(const MatmulProblem& problem, const Sheets& sheets, std::array<bool, 2> stay) {
  double time = 0;
  for (size_t side = 0; side < sheets.size(); ++side) {
    const Sheet& sheet = sheets[side];
    if (stay[side] && !sheet.needs_check) continue;
    const double bytes = bit_width(sheet.type) / 8.0 + (stay[side] ? 0 : 2 * sheet.terms);
    const double each =
        4.1e-7 * bytes + (sheet.has_column_factors ? 5.6e-7 : 0) + (sheet.is_packed ? 0 : 1.2e-7);
    time += 0.4 + each * elements_of(problem, side == 0 ? problem.a : problem.b, sheet.rows);
  }
  const bool has_tables = sheets[0].has_factor_table() || sheets[1].has_factor_table();
  return time > 0 ? 2.7 + (has_tables ? 2.6 : 0) + time : 0;
}

// Of one product of terms. cuBLASLt's kernels for unaligned lines have large tiles and narrow
// loads.
double vendor_time(const MatmulProblem& problem, const VendorProduct& vendor) {
  const double bytes = 2 * (elements_of(problem, problem.a, problem.m()) +
                            elements_of(problem, problem.b, problem.n()));
  const auto operations = [&](int64_t tile) {
    return 2 *
           static_cast<double>(problem.shape.batches() * round_up(problem.m(), tile) *
                               round_up(problem.n(), tile)) *
           static_cast<double>(problem.k);
  };
  // It splits a long K among multiprocessors, but not for batches, nor for slices that run as such.
  const int64_t unsplit = vendor.parts > 1 ? std::max<int64_t>(vendor.slice * 2 / 3, 2048) : 2048;
  const auto k =
      static_cast<double>(problem.shape.batches() > 1 ? problem.k : std::min(problem.k, unsplit));
  if (vendor.alignment > 1)
    return std::max({1.5e-3 * k, bytes * 3.6e-7, operations(kChunk) * 1.24e-9});
  const bool is_odd =
      ((vendor.sheets[0].along_k ? 0 : problem.m()) | problem.n() | problem.k) % 2 != 0;
  return (is_odd ? 2.6 : 1.4) + 2.7e-3 * k +
         (is_odd ? 2.1 : 1) * (bytes * 1.4e-7 + operations(kTile) * 4.6e-9);
}

double widened_time(const MatmulProblem& problem, const VendorProduct& vendor) {
  const auto products = static_cast<double>(term_pairs(vendor.sheets).size());
  const auto passes = static_cast<double>(ceil_div(problem.k, vendor.slice * vendor.parts));
  const bool writes_c = vendor.writes_c && !problem.epilogue.is_present;
  const double result_bytes = static_cast<double>(problem.shape.volume() * vendor.parts) *
                              (writes_c ? bit_width(problem.c.type) / 8 : 4);
  const double finish =
      problem.epilogue.is_present ? separate_epilogue_time(problem) : finish_time(problem);
  // FP16's slices are long, and so is what they leave over.
  const double rest = problem.c.type == DataType::HALF && passes > 1 ? 3 : 0;
  return widen_time(problem, vendor.sheets, vendor.stay) + rest +
         products * (vendor_time(problem, vendor) + passes * (2 + 4.3e-7 * result_bytes)) +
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
  const Sheets sheets = tiled::widened_sheets(problem);
  return widen_time(problem, sheets, operands_in_place(problem, sheets, kChunk)) +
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
    // Results go out in pairs, unless they are turned or their rows are odd.
    const double turning = (kind == kFused ? (problem.n() % 2 != 0 ? 1.8e-6 : 0) : 4.3e-6) *
                           static_cast<double>(problem.shape.volume());
    // With the operands swapped, the results go through memory to be quantized.
    const bool quantizes_later = view.c_target != problem.c_target;
    routes.push_back({kind, fused_time(view, device) + turning +
                                (quantizes_later ? 3 + 2 * finish_time(problem) : 0)});
  }
  if (has_countable_tiles(problem)) {
    const VendorProduct aligned(problem, device, true);
    const VendorProduct unaligned(problem, device, false);
    routes.push_back({kWidened, widened_time(problem, aligned)});
    // Batches that a loop covers would start at addresses that cuBLASLt does not expect.
    if (problem.shape.rank <= 3 &&
        (unaligned.stay != aligned.stay || unaligned.writes_c != aligned.writes_c))
      routes.push_back({kUnaligned, widened_time(problem, unaligned)});
    if (device.compute_capability == kHopper && problem.shape.rank <= 3)
      routes.push_back({kTiled, tiled_time(problem, device)});
  }
  std::ranges::stable_sort(routes, {}, &RouteEstimate::microseconds);
  return routes;
}

}  // namespace blockscale::cuda
