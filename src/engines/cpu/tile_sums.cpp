// A tile takes its route's microkernel. If a value does not fit that one's type, it starts again in
// a wider type, and last in FP64.
#include "engines/cpu/tile_sums.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "engines/cpu/panel_product.hpp"
#include "problem/widening.hpp"

namespace blockscale::cpu {
namespace {

thread_local std::array<ThreadBuffer<float>, 2> sum_buffers;
thread_local ThreadBuffer<float> turned_buffer;

Sums room_for(ThreadBuffer<float>& buffer, int rows, int columns) {
  const int64_t pitch = round_up(columns, kPadding) + kLineWords;
  return {buffer.reserve(round_up(rows, kPadding) * pitch), pitch};
}

class TileSummer {
 public:
  TileSummer(const MatmulProblem& problem, const Kernels& kernels, const Route& route,
             const Tile& tile, const Sums& sums)
      : problem_(problem),
        kernels_(kernels),
        route_(route),
        tile_(tile),
        sums_(sums),
        a_(side_of(problem.a, tile.first_row, tile.rows, route.a,
                   route.streams && !route.is_turned)),
        b_(side_of(problem.b, tile.first_column, tile.columns, route.b,
                   route.streams && route.is_turned)) {}

  void run() {
    const bool is_integer = route_.second_kernel != nullptr;
    const bool has_integers = is_integer && a_.is_decoded && b_.is_decoded;
    if (!multiply(is_integer && !has_integers ? *route_.second_kernel : *route_.kernel)) {
      // The general packer keeps values under a global or FP32 scale near their real size.
      for (Side* side : {&a_, &b_}) {
        side->is_decoded &= !has_global(*side) && !side->defers_scales;
        side->defers_scales = false;
      }
      if (!multiply(kernels_.fp32)) multiply_in_fp64();
    }
    if (problem_.bias.is_present()) {
      const Line bias = matrix_at(problem_.bias, problem_.shape, tile_.batch).row(0);
      std::vector<float> values(tile_.columns);
      for (int at = 0; at < tile_.columns; at += kSpanLength) {
        kernels_.load(bias, tile_.first_column + at, std::min(kSpanLength, tile_.columns - at),
                      &values[at]);
      }
      for (int row = 0; row < tile_.rows; ++row)
        std::ranges::transform(values, std::span(sums_.row(row), values.size()), sums_.row(row),
                               std::plus());
    }
  }

 private:
  // A stream's scales are checked after it, which has brought them into the cache.
  Side side_of(const Operand& operand, int64_t first_row, int rows, Reading reading,
               bool is_streamed) const {
    const PackJob job{matrix_at(operand, problem_.shape, tile_.batch), first_row, rows,
                      tile_.first_k, tile_.depth};
    const Decoding decoding = reading.decoding;
    if (reading.defers_scales)
      return {job, runs_along_k(operand, problem_.shape) || decoding != Decoding::kNone,
              decoding != Decoding::kNone, true};
    if (decoding == Decoding::kAlongK)
      return {job, true, is_streamed || kernels_.has_tame_scales(job)};
    if (decoding == Decoding::kAcrossK && first_row % kBlock == 0 && rows % kBlock == 0)
      return {job, false, kernels_.has_tame_scales(job.transposed())};
    return {job, runs_along_k(operand, problem_.shape), false};
  }

  static bool has_global(const Side& side) {
    return side.job.operand.global.type != DataType::NOT_SET;
  }
  static bool has_late_global(const Side& side) {
    return has_global(side) && side.job.operand.global.across.stride == 0;
  }
  // Decoders leave all of a global scale for later, and the general packer only its fraction.
  static bool lacks_global(const Side& side) { return side.is_decoded && has_global(side); }

  // Sums must be normal numbers wherever late scales could make them so.
  float smallest_beside(const Side& other, const Microkernel& kernel) const {
    if (lacks_global(other)) return 0x1p-108F;
    const bool flushes = kernel.panel_packing == Packing::kPairs;
    if (flushes && (has_late_global(a_) || has_late_global(b_) || other.defers_scales))
      return 0x1p-55F;
    return other.defers_scales ? 0x1p-108F : 0x1p-126F;
  }

  // Returns false, leaving the sums undefined, if a value does not fit.
  bool multiply(const Microkernel& kernel) {
    a_.job.smallest = smallest_beside(b_, kernel);
    b_.job.smallest = smallest_beside(a_, kernel);
    const bool is_turned = route_.is_turned;
    Side& strips = is_turned ? b_ : a_;
    Side& panels = is_turned ? a_ : b_;
    strips.job.packing = kernel.strip_packing;
    panels.job.packing = kernel.panel_packing;
    if (route_.streams && strips.is_decoded) {
      if (!multiply_streamed(kernels_, kernel, strips, panels, sums_, is_turned)) return false;
      strips.is_decoded = kernels_.has_tame_scales(strips.job);
      if (!strips.is_decoded) return false;
    } else if (!is_turned) {
      if (!multiply_panels(kernels_, kernel, strips, panels, sums_)) return false;
    } else {
      const Sums turned = room_for(turned_buffer, tile_.columns, tile_.rows);
      if (!multiply_panels(kernels_, kernel, strips, panels, turned)) return false;
      kernels_.transpose(reinterpret_cast<const Word*>(turned.first), turned.pitch,
                         reinterpret_cast<Word*>(sums_.first), sums_.pitch, tile_.columns,
                         tile_.rows);
    }
    return (!has_late_global(a_) && !has_late_global(b_)) || apply_late_globals();
  }

  static float late_global_of(const Side& side, int64_t index) {
    const Matrix& global = side.job.operand.global;
    const int64_t row = side.job.first_row + index;
    return side.is_decoded ? global.row(row).load(0) : late_global(global, row);
  }

  // False if a sum or a factor has left FP32's range where the real sum may not have.
  bool apply_late_globals() const {
    const bool varies = b_.job.operand.global.down.stride != 0;
    std::vector<float> of_columns(varies ? tile_.columns : 1);
    for (int column = 0; column < std::ssize(of_columns); ++column)
      of_columns[column] = late_global_of(b_, column);
    std::vector<float> factors(round_up(tile_.columns, kLineWords));
    const int together = a_.job.operand.global.down.stride == 0 ? tile_.rows : 1;
    uint32_t unfit = 0;
    for (int row = 0; row < tile_.rows; row += together) {
      const float of_row = late_global_of(a_, row);
      for (size_t column = 0; column < of_columns.size(); ++column)
        factors[column] = checked_product(of_row, of_columns[column], unfit);
      if (!varies) std::ranges::fill(factors, float{factors[0]});
      if (!kernels_.scale_sums({sums_.row(row), sums_.pitch}, together, tile_.columns,
                               factors.data()))
        unfit = 1;
    }
    const auto is_real_sized = [](const Side& side) {
      return !lacks_global(side) && !side.defers_scales;
    };
    return unfit == 0 || (is_real_sized(a_) && is_real_sized(b_));
  }

  // Real values for any scales: values[i * step] for i below `depth`.
  void load_real(const Side& side, int index, int64_t k, int depth, double* values,
                 int64_t step) const {
    const OperandMatrix& operand = side.job.operand;
    const int64_t row = side.job.first_row + index;
    std::array<std::array<float, kSpanLength>, 3> factors;
    kernels_.load(operand.data.row(row), k, depth, factors[0].data());
    kernels_.load(operand.scale.row(row), k, depth, factors[1].data());
    kernels_.load(operand.global.row(row), k, depth, factors[2].data());
    for (int i = 0; i < depth; ++i)
      values[i * step] = static_cast<double>(factors[0][i]) * factors[1][i] * factors[2][i];
  }

  void multiply_in_fp64() const {
    constexpr int kDepth = 64;
    const int64_t width = tile_.columns;
    std::vector<double> sums(tile_.rows * width);
    std::vector<double> b(kDepth * width);
    std::array<double, kDepth> a;
    const int64_t end_k = tile_.first_k + tile_.depth;
    for (int64_t k = tile_.first_k; k < end_k; k += kDepth) {
      const auto depth = static_cast<int>(std::min<int64_t>(kDepth, end_k - k));
      for (int column = 0; column < width; ++column)
        load_real(b_, column, k, depth, &b[column], width);
      for (int row = 0; row < tile_.rows; ++row) {
        load_real(a_, row, k, depth, a.data(), 1);
        for (int at = 0; at < depth; ++at) {
          for (int column = 0; column < width; ++column)
            sums[row * width + column] += a[at] * b[at * width + column];
        }
      }
    }
    for (int row = 0; row < tile_.rows; ++row) {
      std::transform(&sums[row * width], &sums[row * width] + width, sums_.row(row),
                     [](double sum) { return static_cast<float>(sum); });
    }
  }

  const MatmulProblem& problem_;
  const Kernels& kernels_;
  const Route& route_;
  Tile tile_;
  Sums sums_;
  Side a_;
  Side b_;
};

}  // namespace

Sums sum_tile(const MatmulProblem& problem, const Kernels& kernels, const Route& route,
              const Tile& tile, int buffer) {
  const Sums sums = room_for(sum_buffers.at(buffer), tile.rows, tile.columns);
  TileSummer(problem, kernels, route, tile, sums).run();
  return sums;
}

}  // namespace blockscale::cpu
