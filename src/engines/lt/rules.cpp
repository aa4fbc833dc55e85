#include "engines/lt/rules.hpp"

#include "base/failure.hpp"

namespace blockscale::lt {
namespace {

constexpr int kAlignment = 16;

bool is_dense(const View& view, int64_t rows, int64_t columns) {
  return (view.stride[0] == columns && view.stride[1] == 1) ||
         (view.stride[0] == 1 && view.stride[1] == rows);
}

std::string why_not_types(const Operand& operand, DeviceKind vendor) {
  using enum DataType;
  const DataType type = operand.data.type;
  if (!operand.scale.is_present()) return "an operand has no block scales";
  const bool is_fp6 = type == FP6_E2M3 || type == FP6_E3M2;
  if (is_fp6 ? vendor != DeviceKind::HIP : type != FP8_E4M3 && type != FP8_E5M2 && type != FP4_E2M1)
    return concat("an operand's elements are ", type, "; expected FP8",
                  vendor == DeviceKind::HIP ? ", FP6" : "", " or FP4");
  if (operand.scale.type != FP8_E8M0 || operand.global.is_present())
    return "an operand's scales are not E8M0 alone";
  if (operand.scale.block[0] != 1 || operand.scale.block[1] != kNativeBlock)
    return "an operand's blocks are not 32 along K";
  return "";
}

std::string why_not_layouts(const MatmulProblem& p) {
  const int64_t blocks = p.k / kNativeBlock;
  if (!is_dense(p.a.data, p.m(), p.k) || !is_dense(p.b.data, p.n(), p.k) ||
      p.c.stride[0] != p.n() || p.c.stride[1] != 1)
    return "a matrix is not dense: its leading dimension is padded, or it has other strides";
  if (!is_dense(p.a.scale, p.m(), blocks) || !is_dense(p.b.scale, p.n(), blocks))
    return "an operand's scales are not dense";
  for (const View* view : {&p.a.data, &p.a.scale, &p.b.data, &p.b.scale, &p.c}) {
    if (view->slot < 0 || view->alignment < kAlignment)
      return concat("a tensor's alignment is below ", kAlignment, " bytes");
  }
  // gfx950 has no kernel for it.
  if (p.a.data.stride[0] == 1 && bit_width(p.a.data.type) == 8 && bit_width(p.b.data.type) == 6)
    return "A is column-major FP8 and B is FP6";
  return "";
}

}  // namespace

std::string why_not_native(const Problem& problem, DeviceKind vendor) {
  const auto* p = std::get_if<MatmulProblem>(&problem);
  if (p == nullptr) {
    return concat("it runs one matmul of virtual dequantized operands, and the graph also needs a ",
                  std::visit([](const auto& each) { return each.kName; }, problem), " step");
  }
  if (p->shape.rank != 2 || p->is_grouped()) return "the matmul has batches or groups";
  for (const Operand* operand : {&p->a, &p->b}) {
    if (std::string reason = why_not_types(*operand, vendor); !reason.empty()) return reason;
  }
  if (p->epilogue.is_present) return "the matmul has an epilogue";
  if (!is_wide_float(p->c.type))
    return concat("the result is ", p->c.type, "; expected FP32, FP16 or BF16");
  if (p->m() % 16 != 0 || p->n() % 16 != 0 || p->k % 128 != 0) {
    return concat("M, N and K are ", p->m(), ", ", p->n(), " and ", p->k,
                  "; expected multiples of 16, 16 and 128");
  }
  return why_not_layouts(*p);
}

}  // namespace blockscale::lt
