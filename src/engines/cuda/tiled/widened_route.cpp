#include "engines/cuda/tensor_map.hpp"
#include "engines/cuda/tiled/output_plan.hpp"
#include "engines/cuda/tiled/routes.hpp"
#include "engines/cuda/widened_operands.hpp"

namespace blockscale::cuda::tiled {
namespace {

// A slice is read once for each product of terms, and should still be in L2.
constexpr int64_t kSliceWithTerms = 512;

CUtensorMap map_of(const WidenedOperand& operand, const View& values) {
  const Shape& shape = operand.shape();
  const int64_t batches = shape.batches();
  const int64_t batch_stride = batches > 1 ? values.stride[0] : operand.term_stride();
  const bool along_k = operand.along_k();
  return make_tensor_map(
      values.base, 2,
      {{along_k ? shape.columns() : shape.rows(), 1, kTile},
       {along_k ? shape.rows() : shape.columns(), operand.pitch(), kTile},
       {batches * operand.terms(), batch_stride > 0 ? batch_stride : operand.pitch(), 1}});
}

class WidenedRoute {
 public:
  WidenedRoute(const MatmulProblem& problem, const DeviceInfo& device)
      : product_{.sheets = sheets_of(problem),
                 .schedule = {static_cast<int>(ceil_div(problem.m(), kWideTile)),
                              static_cast<int>(ceil_div(problem.n(), kWideTile))},
                 .problem = problem},
        operands_(problem, product_.sheets, false, device, scratch_),
        output_(problem, split_widened(problem, device), scratch_) {
    for (const auto [of_a, of_b] : term_pairs(operands_.a.terms(), operands_.b.terms())) {
      product_.sources[0].terms |= of_a << 4 * product_.products;
      product_.sources[1].terms |= of_b << 4 * product_.products++;
    }
    product_.slice_depth =
        static_cast<int>(product_.products > 1 ? kSliceWithTerms : operands_.slice_depth());
    prepare_widened_product();
  }

  int64_t scratch_bytes() const { return scratch_.size(); }
  bool quantizes_output() const { return output_.quantizes(); }

  void run(const Call& call) const {
    WidenedProduct p = product_;
    p.problem = bind_buffers(p.problem, call.buffers);
    const auto [jobs, values] = operands_.widen(p.problem, call.scratch, output_.queue_of(call));
    for (size_t side = 0; side < jobs.size(); ++side) {
      const WidenJob& job = jobs[side];
      p.maps[side] = map_of(side == 0 ? operands_.a : operands_.b, values[side]);
      p.sheets[side] = job.sheet;
      p.sources[side] = {static_cast<int>(job.shape.batches()), p.sources[side].terms,
                         job.blocks > 0 ? job.unfit.tiles.base : nullptr, job.unfit.pieces,
                         job.piece_depth};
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
  return step_of("widen to bf16, wgmma", std::make_shared<const WidenedRoute>(problem, device));
}

}  // namespace blockscale::cuda::tiled
