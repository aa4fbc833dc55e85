#include "engines/cuda/tiled/output_plan.hpp"
#include "engines/cuda/tiled/routes.hpp"

namespace blockscale::cuda::tiled {
namespace {

// A group's rows may start anywhere, and a patch's must start with a block of scales.
bool suits_groups(const Sheet& a) {
  return a.along_k && !a.has_column_factors &&
         (a.scale.rows.step == 0 || a.scale.rows.shift == 0) &&
         (a.global.rows.step == 0 || a.global.rows.shift == 0);
}

class DirectRoute {
 public:
  DirectRoute(const MatmulProblem& problem, const DeviceInfo& device)
      : product_{.sheets = direct_sheets(problem),
                 .down = static_cast<uint32_t>(ceil_div(problem.m(), kTile)),
                 .across = static_cast<uint32_t>(ceil_div(problem.n(), kTile)),
                 .is_grouped = problem.is_grouped(),
                 .problem = problem},
        output_(problem, split_direct(problem, device), scratch_) {
    prepare_direct_product();
  }

  int64_t scratch_bytes() const { return scratch_.size(); }
  bool quantizes_output() const { return output_.quantizes(); }

  void run(const Call& call) const {
    DirectProduct p = product_;
    p.problem = bind_buffers(p.problem, call.buffers);
    p.sheets[0].bind(p.problem.a);
    p.sheets[1].bind(p.problem.b);
    output_.run(p, call);
  }

 private:
  DirectProduct product_;
  RegionPlanner scratch_;
  OutputPlan output_;
};

}  // namespace

Answer plan_direct(const MatmulProblem& problem, const DeviceInfo& device) {
  if (problem.epilogue.is_present) return Declined{"the direct kernel runs no epilogue"};
  const auto [a, b] = direct_sheets(problem);
  if (!a.is_regular || !b.is_regular || (problem.is_grouped() && !suits_groups(a)))
    return Declined{"the direct kernel does not take these types or blocks"};
  return step_of("direct, mma.sync", std::make_shared<const DirectRoute>(problem, device));
}

}  // namespace blockscale::cuda::tiled
