#include "engines/cuda/direct/route.hpp"

#include <memory>

#include "engines/cuda/direct/launchers.hpp"
#include "engines/cuda/direct/tiling.hpp"
#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/scratch_matrix.hpp"
#include "engines/cuda/staged_output.hpp"

namespace blockscale::cuda::direct {
namespace {

// A group's rows may start anywhere, and a patch's must start with a block of scales.
bool suits_groups(const Sheet& a) {
  return a.along_k && !a.has_column_factors &&
         (a.scale.rows.step == 0 || a.scale.rows.shift == 0) &&
         (a.global.rows.step == 0 || a.global.rows.shift == 0);
}

class Route {
 public:
  Route(const MatmulProblem& problem, const std::array<Sheet, 2>& sheets, const Tiling& tiling)
      : product_{.sheets = sheets,
                 .down = static_cast<uint32_t>(ceil_div(problem.m(), kTile)),
                 .across = static_cast<uint32_t>(ceil_div(problem.n(), kTile)),
                 .parts = static_cast<uint32_t>(tiling.parts),
                 .part_depth = tiling.part_depth,
                 .is_grouped = problem.is_grouped(),
                 .has_aligned_results = tiling.parts > 1 || has_result_chunks(problem),
                 .quantizes_output = tiling.parts == 1 && can_quantize_output(problem),
                 .problem = problem},
        tiles_(tiling.tiles),
        staged_(problem.shape, problem.c, 1, scratch_) {
    if (tiling.parts > 1) {
      sums_ = ScratchMatrix(problem.shape, DataType::FLOAT, true, tiling.parts, scratch_);
      product_.part_stride = sums_.elements;
    }
    const View& c = tiling.parts > 1 ? sums_.view : problem.c;
    product_.c_pitch = c.stride[problem.shape.rank - 2];
    product_.c_step = c.stride[problem.shape.rank - 1];
    prepare_product();
  }

  int64_t scratch_bytes() const { return scratch_.size(); }
  bool quantizes_output() const { return product_.quantizes_output; }

  void run(const Call& call) const {
    const Queue queue{static_cast<cudaStream_t>(call.stream), overlaps_};
    Product p = product_;
    MatmulProblem& problem = p.problem = bind_buffers(p.problem, call.buffers);
    p.sheets[0].bind(problem.a);
    p.sheets[1].bind(problem.b);
    if (p.parts == 1) {
      staged_.write(problem.c, call.scratch, queue.stream, [&](int bits) {
        p.bits = bits;
        launch(p, tiles_, queue);
      });
      return;
    }
    FinishJob finish{problem.shape, sums_.bound(call.scratch),  static_cast<int>(p.parts),
                     p.part_stride, has_result_chunks(problem), problem.c};
    problem.c = finish.sums;
    p.bits = bit_width(DataType::FLOAT);
    launch(p, tiles_, queue);
    staged_.write(finish.c, call.scratch, queue.stream,
                  [&](int bits) { launch_finish(finish, bits, queue); });
  }

 private:
  Product product_;
  int64_t tiles_;
  bool overlaps_ = can_overlap_general_kernels();
  RegionPlanner scratch_;
  StagedOutput staged_;
  ScratchMatrix sums_;
};

}  // namespace

Answer plan(const MatmulProblem& problem, const DeviceInfo& device) {
  if (problem.epilogue.is_present) return Declined{"the direct kernel runs no epilogue"};
  const std::array sheets{sheet_of(problem.a, operand_shape(problem, problem.a, problem.m())),
                          sheet_of(problem.b, operand_shape(problem, problem.b, problem.n()))};
  if (!sheets[0].is_regular || !sheets[1].is_regular ||
      (problem.is_grouped() && !suits_groups(sheets[0])))
    return Declined{"the direct kernel does not take these types or blocks"};
  const auto route = std::make_shared<const Route>(problem, sheets, choose_tiling(problem, device));
  return Step{"direct, mma.sync",
              route->scratch_bytes(),
              [route](const Call& call) { route->run(call); },
              0,
              false,
              route->quantizes_output()};
}

}  // namespace blockscale::cuda::direct
