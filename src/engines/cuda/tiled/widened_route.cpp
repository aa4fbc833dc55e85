#include "engines/cuda/tensor_map.hpp"
#include "engines/cuda/tiled/output_plan.hpp"
#include "engines/cuda/tiled/routes.hpp"
#include "engines/cuda/widened_operands.hpp"

namespace blockscale::cuda::tiled {
namespace {

// A slice is read once for each product of terms, and should still be in L2.
constexpr int64_t kSliceWithTerms = 512;

CUtensorMap map_of(const WidenedOperand& operand, const View& values, int box_lines) {
  const Shape& shape = operand.shape();
  const int64_t batches = shape.batches();
  const int64_t batch_stride = batches > 1 ? values.stride[0] : operand.term_stride();
  const bool along_k = operand.along_k();
  return make_tensor_map(
      values.base, 2,
      {{along_k ? shape.columns() : shape.rows(), 1, kTile},
       {along_k ? shape.rows() : shape.columns(), operand.pitch(), box_lines},
       {batches * operand.terms(), batch_stride > 0 ? batch_stride : operand.pitch(), 1}});
}

Source source_of(const WidenedOperand& operand) {
  const Shape& shape = operand.shape();
  const View& late = operand.late_layout();
  return {.batches = static_cast<int>(shape.batches()),
          .last_box_lines =
              operand.along_k() ? static_cast<int>((shape.rows() - 1) % kTile) + 1 : kTile,
          .late_batch_step = late.stride[0],
          .late_row_step = late.stride[shape.rank - 2]};
}

class WidenedRoute {
 public:
  WidenedRoute(const MatmulProblem& problem, const DeviceInfo& device, const Split& split)
      : product_{.sheets = widened_sheets(problem),
                 .schedule = {static_cast<int>(ceil_div(problem.m(), kWideTile)),
                              static_cast<int>(ceil_div(problem.n(), split.tile_columns))},
                 .resident_blocks = split.resident_blocks,
                 .tile_columns = split.tile_columns,
                 .problem = problem},
        operands_(problem, product_.sheets, operands_in_place(problem, product_.sheets, kChunk),
                  device, scratch_),
        output_(problem, split, scratch_) {
    product_.sources = {source_of(operands_.a), source_of(operands_.b)};
    for (const auto [of_a, of_b] : term_pairs(product_.sheets)) {
      product_.sources[0].terms |= of_a << 4 * product_.products;
      product_.sources[1].terms |= of_b << 4 * product_.products++;
    }
    product_.slice_depth =
        static_cast<int>(product_.products > 1 ? kSliceWithTerms : longest_slice(problem));
    prepare_widened_product();
  }

  int64_t scratch_bytes() const { return scratch_.size(); }
  std::string name() const { return operands_.step_name("wgmma"); }
  bool quantizes_output() const { return output_.quantizes(); }

  void run(const Call& call) const {
    WidenedProduct p = product_;
    p.problem = bind_buffers(p.problem, call.buffers);
    const auto [sheets, values, unfit] =
        operands_.widen(p.problem, call.scratch, output_.queue_of(call));
    p.sheets = sheets;
    p.unfit = unfit;
    for (size_t side = 0; side < sheets.size(); ++side) {
      const WidenedOperand& operand = side == 0 ? operands_.a : operands_.b;
      const int last_lines = p.sources[side].last_box_lines;
      auto& [whole, last] = p.maps[side];
      whole = map_of(operand, values[side], kTile);
      last = last_lines == kTile ? whole : map_of(operand, values[side], last_lines);
      p.sources[side].late = reinterpret_cast<const float*>(operand.late(call.scratch).base);
    }
    output_.run(p, call);
  }

 private:
  WidenedProduct product_;
  RegionPlanner scratch_;
  WidenedOperands operands_;
  OutputPlan output_;
};

}  // namespace

Answer plan_widened(const MatmulProblem& problem, const DeviceInfo& device) {
  if (problem.epilogue.is_present) return Declined{"the widened kernel runs no epilogue"};
  const auto route =
      std::make_shared<const WidenedRoute>(problem, device, split_widened(problem, device));
  return step_of(route->name(), route);
}

}  // namespace blockscale::cuda::tiled
