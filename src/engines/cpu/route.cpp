#include "engines/cpu/route.hpp"

#include <utility>

#include "engines/cpu/decodable.hpp"
#include "engines/cpu/late_scales.hpp"
#include "problem/widening.hpp"

namespace blockscale::cpu {
namespace {

constexpr int64_t kMostTurnedRows = 512;

bool can_decode_across(Operand operand, Shape shape) {
  const int rows = shape.rank - 2;
  // Decoders leave global scales for the finished sums.
  if (operand.global.stride[rows + 1] != 0 || operand.data.block[rows] != 1) return false;
  std::swap(shape.dims[rows], shape.dims[rows + 1]);
  for (View* view : {&operand.data, &operand.scale, &operand.global}) {
    std::swap(view->stride[rows], view->stride[rows + 1]);
    std::swap(view->block[rows], view->block[rows + 1]);
  }
  return can_decode(operand, shape);
}

bool are_small_integers(const Operand& strips, const Operand& panels, const Shape& shape) {
  using enum DataType;
  return is_mx(strips, shape) && is_mx(panels, shape) && strips.data.type == FP4_E2M1 &&
         (panels.data.type == FP4_E2M1 || panels.data.type == MXINT8);
}

// It pays for a pass over each block's sums with BF16 products, or with faster packing.
void defer_scales(const MatmulProblem& problem, const Kernels& kernels, int64_t m, Route& route) {
  constexpr int64_t kMostRowsBesideDecoder = 256;
  const Shape& shape = problem.shape;
  const auto is_narrow = [&](const Operand& operand) {
    return can_defer_scales(operand, shape) || significant_bits(operand, shape) <= kBfloat16Bits;
  };
  if (kernels.bf16.multiply != nullptr && is_narrow(problem.a) && is_narrow(problem.b))
    route.kernel = &kernels.bf16;
  const auto defer = [&](const Operand& operand, int64_t rows, int64_t others, Reading& reading) {
    if (!can_defer_scales(operand, shape)) return;
    const bool decodes = kernels.decode != nullptr &&
                         has_decodable_codes(operand.data, operand_shape(problem, operand, rows));
    if (route.kernel == &kernels.bf16 || (decodes && others <= kMostRowsBesideDecoder))
      reading = {decodes ? Decoding::kAlongK : Decoding::kNone, true};
  };
  defer(problem.a, problem.m(), problem.n(), route.a);
  defer(problem.b, problem.n(), m, route.b);
}

}  // namespace

Route choose_route(const MatmulProblem& problem, const Kernels& kernels, int64_t m) {
  const Operand& a = problem.a;
  const Operand& b = problem.b;
  const int64_t n = problem.n();
  const bool fits_bf16 = kernels.bf16.multiply != nullptr &&
                         significant_bits(a, problem.shape) <= kBfloat16Bits &&
                         significant_bits(b, problem.shape) <= kBfloat16Bits;
  const auto decodes = [&](auto can, const Operand& operand, int64_t rows) {
    return kernels.decode != nullptr && can(operand, operand_shape(problem, operand, rows));
  };
  const bool decodes_a = decodes(can_decode, a, m);
  const bool decodes_b = decodes(can_decode, b, n);
  Route route{fits_bf16 ? &kernels.bf16 : &kernels.fp32};

  // Strips lie as an operand does that runs along K, and panels as one that runs across it. Turning
  // a sum costs about as much as turning an operand's value.
  const bool is_a_along = runs_along_k(a, problem.shape);
  const bool is_worth_turning =
      m <= kMostStreamRows || std::min(m, is_a_along ? m : n) <= problem.k;
  route.is_turned = runs_along_k(b, problem.shape) && is_worth_turning &&
                    (!is_a_along || (m < n && m <= kMostTurnedRows));
  if (!is_a_along && !runs_along_k(b, problem.shape))
    route.is_turned = 2 * n < std::min(m, problem.k);
  const auto streams = [&](const Microkernel& kernel, bool is_turned) {
    return (is_turned ? decodes_b : decodes_a) && kernel.stream != nullptr &&
           (is_turned ? m : n) <= kernel.stream_rows;
  };
  const Microkernel& integer = kernels.integer;
  for (const bool is_turned : {route.is_turned, !route.is_turned}) {
    const bool is_other_way_faster =
        is_turned != route.is_turned && streams(*route.kernel, route.is_turned);
    if (decodes_a && decodes_b && !is_other_way_faster &&
        are_small_integers(is_turned ? b : a, is_turned ? a : b, problem.shape) &&
        (integer.multiply != nullptr || streams(integer, is_turned))) {
      route.second_kernel = std::exchange(route.kernel, &integer);
      route.is_turned = is_turned;
      break;
    }
  }
  route.streams = streams(*route.kernel, route.is_turned);
  const auto decoding_of = [&](bool is_along, const Operand& operand, int64_t rows) {
    if (is_along) return Decoding::kAlongK;
    return !route.streams && decodes(can_decode_across, operand, rows) ? Decoding::kAcrossK
                                                                       : Decoding::kNone;
  };
  route.a.decoding =
      decoding_of(decodes_a, a, problem.m());  // A group starts anywhere in all the rows.
  route.b.decoding = decoding_of(decodes_b, b, n);
  if (!route.streams && route.kernel == &kernels.fp32) defer_scales(problem, kernels, m, route);
  return route;
}

std::string describe(const Route& route) {
  const Packing packing = route.kernel->panel_packing;
  const char* type =
      packing == Packing::kFloats ? "fp32" : (packing == Packing::kPairs ? "bf16" : "integers");
  return std::string(route.streams ? "decoded in registers as " : "packed as ") + type +
         (route.a.defers_scales || route.b.defers_scales ? ", scaled block by block" : "");
}

}  // namespace blockscale::cpu
