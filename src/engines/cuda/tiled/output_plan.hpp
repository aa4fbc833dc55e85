// Where a tile kernel's sums go: to c, or part by part into scratch memory for a second kernel.
#pragma once

#include <memory>

#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/scratch_matrix.hpp"
#include "engines/cuda/staged_output.hpp"
#include "engines/cuda/tiled/launchers.hpp"
#include "engines/engine.hpp"

namespace blockscale::cuda::tiled {

class OutputPlan {
 public:
  // Reserves what it needs. Kernels that were built for an older GPU cannot be clusters.
  OutputPlan(const MatmulProblem& problem, const Split& split, RegionPlanner& scratch)
      : overlaps_(can_overlap_general_kernels()),
        needs_finish_(split.parts > 1 && !(split.is_cluster && overlaps_)),
        staged_(problem.shape, problem.c, 1, scratch) {
    if (needs_finish_)
      sums_ = ScratchMatrix(problem.shape, DataType::FLOAT, true, split.parts, scratch);
    output_ = {.blocks = static_cast<uint32_t>(split.tiles * split.parts),
               .parts = static_cast<uint32_t>(split.parts),
               .part_depth = split.part_depth,
               .part_stride = needs_finish_ ? sums_.elements : 0,
               .columns = static_cast<int>(problem.n()),
               .is_cluster = split.parts > 1 && !needs_finish_,
               .is_aligned = needs_finish_ || has_result_chunks(problem),
               .is_quantized = !needs_finish_ && can_quantize_output(problem),
               .has_batch_step = problem.shape.rank <= 3,
               .rule = problem.c_target.rule};
  }

  bool quantizes() const { return output_.is_quantized; }
  Queue queue_of(const Call& call) const {
    return {static_cast<cudaStream_t>(call.stream), overlaps_};
  }

  // For a product whose problem is bound.
  template <class Product>
  void run(Product& product, const Call& call) const {
    const Queue queue = queue_of(call);
    MatmulProblem& problem = product.problem;
    const auto launch_into = [&](const View& results, int bits) {
      Output& output = product.output = output_;
      output.bits = bits;
      output.results = Results::of(results, problem.shape);
      output.scales = Results::of(problem.c_target.scales, problem.shape);
      launch(product, queue);
    };
    if (!needs_finish_) {
      staged_.write(problem.c, call.scratch, queue.stream, [&](int bits) {
        launch_into(quantizes() ? problem.c_target.codes : problem.c, bits);
      });
      return;
    }
    FinishJob finish{problem.shape,  sums_.bound(call.scratch),  static_cast<int>(output_.parts),
                     sums_.elements, has_result_chunks(problem), problem.c};
    problem.c = finish.sums;
    launch_into(problem.c, bit_width(DataType::FLOAT));
    staged_.write(finish.c, call.scratch, queue.stream,
                  [&](int bits) { launch_finish(finish, bits, queue); });
  }

 private:
  bool overlaps_;
  bool needs_finish_;
  StagedOutput staged_;
  ScratchMatrix sums_;
  Output output_{};
};

template <class Route>
Step step_of(std::string name, const std::shared_ptr<const Route>& route) {
  return {
      std::move(name), route->scratch_bytes(),   [route](const Call& call) { route->run(call); }, 0,
      false,           route->quantizes_output()};
}

}  // namespace blockscale::cuda::tiled
