#include "engines/cuda/widened_route.hpp"

#include <algorithm>
#include <memory>
#include <optional>

#include "base/failure.hpp"
#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/staged_output.hpp"
#include "engines/cuda/widened_operands.hpp"
#include "engines/lt/gemm.hpp"
#include "problem/widening.hpp"

namespace blockscale::cuda {
namespace {

// With no batch axis, cuBLASLt's batches are slices of K.
lt::GemmMatrix gemm_matrix(const WidenedOperand& operand, int batch_axis, int64_t slice) {
  const View& view = operand.layout();
  return {view.type, operand.along_k(), operand.pitch(),
          batch_axis < 0 ? slice * view.stride[operand.shape().rank - 1] : view.stride[batch_axis]};
}

class WidenedRoute {
 public:
  WidenedRoute(const MatmulProblem& problem, const DeviceInfo& device)
      : problem_(problem),
        device_(device),
        operands_(problem,
                  {sheet_of(problem.a, operand_shape(problem, problem.a, problem.m())),
                   sheet_of(problem.b, operand_shape(problem, problem.b, problem.n()))},
                  true, device, scratch_),
        slice_(operands_.slice_depth()),
        parts_(slices_at_once()) {
    const DataType input_type = operands_.a.layout().type;
    const DataType type = problem.c.type;
    const bool is_one_product =
        operands_.a.terms() * operands_.b.terms() == 1 && slice_ >= problem.k;
    const bool writes_c = (type == DataType::FLOAT || (type == input_type && is_one_product)) &&
                          parts_ == 1 && !defers_global(problem.a, problem.shape) &&
                          !defers_global(problem.b, problem.shape) &&
                          is_vendor_layout(problem.c, problem.shape, true) &&
                          (operands_.a.along_k() || problem.m() % kChunk == 0);
    if (!writes_c) sums_.emplace(problem.shape, DataType::FLOAT, true, parts_, scratch_);
    // The repair kernel stores single elements.
    staged_ = StagedOutput(problem.shape, problem.c, 1, scratch_);
    plan_gemms();
  }

  int64_t scratch_bytes() const { return scratch_.size(); }
  bool widens() const { return operands_.widens(); }

  void run(const Call& call) const {
    const Queue queue{static_cast<cudaStream_t>(call.stream), overlaps_};
    MatmulProblem problem = bind_buffers(problem_, call.buffers);
    const auto operands = operands_.widen(problem, call.scratch, queue);
    const auto& [a, b] = operands.values;
    const View sums = sums_ ? sums_->bound(call.scratch) : problem.c;
    for (int64_t batch = 0; batch < looped_batches_.batches(); ++batch) {
      multiply(matrix_at(a, looped_batches_, batch), matrix_at(b, looped_batches_, batch),
               matrix_at(sums, looped_batches_, batch), call);
    }
    staged_.write(problem.c, call.scratch, queue.stream, [&](int bits) {
      if (sums_) {
        launch_finish({problem.shape, sums, parts_, sums_->elements, has_result_chunks(problem_),
                       problem.c, late_global_of(problem.a), late_global_of(problem.b)},
                      bits, queue);
      }
      if (widens())
        launch_repair(problem, bits, operands.jobs[0].unfit, operands.jobs[1].unfit,
                      device_.multiprocessors, queue);
    });
  }

 private:
  // Products that each take the next `depth` of K.
  struct Pass {
    lt::Gemm gemm;
    int64_t depth;
    int64_t count;
  };

  View late_global_of(const Operand& operand) const {
    return defers_global(operand, problem_.shape) ? operand.global : View{};
  }

  // One slice of a small result would leave most of the GPU idle.
  int slices_at_once() const {
    const int64_t slices = round_up(problem_.k, kChunk) / slice_;
    if (problem_.shape.rank > 2) return 1;
    constexpr int64_t kVendorTile = 128;
    const int64_t tiles = ceil_div(problem_.m(), kVendorTile) * ceil_div(problem_.n(), kVendorTile);
    const int64_t most = std::max<int64_t>(int64_t{4} * device_.multiprocessors / tiles, 1);
    return static_cast<int>(slices / ceil_div(slices, most));
  }

  // cuBLASLt takes one batch axis. It gets the longest, and a loop covers the others.
  void plan_gemms() {
    const Shape& shape = problem_.shape;
    looped_batches_ = shape;
    int axis = -1;
    if (shape.rank > 2) {
      axis = static_cast<int>(
          std::max_element(shape.dims.begin(), shape.dims.begin() + shape.rank - 2) -
          shape.dims.begin());
      looped_batches_.dims[axis] = 1;
    }
    const View& c = sums_ ? sums_->view : problem_.c;
    const int64_t n = round_up(problem_.n(), kChunk);
    const int64_t k = round_up(problem_.k, kChunk);
    const int64_t c_stride = axis >= 0 ? c.stride[axis] : (sums_ ? sums_->elements : 0);
    int64_t workspace = 0;
    const auto add_pass = [&](int64_t slices, int64_t depth, int64_t count) {
      if (slices * depth == 0) return;
      const lt::GemmShape gemm{
          axis < 0 ? slices : shape.dims[axis],
          operands_.a.along_k() ? problem_.m() : round_up(problem_.m(), kChunk),
          n,
          depth,
          gemm_matrix(operands_.a, axis, slice_),
          gemm_matrix(operands_.b, axis, slice_),
          {c.type, true, std::max(c.stride[shape.rank - 2], n), c_stride}};
      passes_.push_back({lt::Gemm(lt::cublaslt(), gemm, device_.index), slices * depth, count});
      workspace = std::max(workspace, passes_.back().gemm.workspace_bytes());
    };
    add_pass(parts_, slice_, k / slice_ / parts_);
    add_pass(k / slice_ % parts_, slice_, 1);
    add_pass(1, k % slice_, 1);
    gemm_offset_ = scratch_.reserve(workspace);
  }

  void multiply(const Matrix& a, const Matrix& b, const Matrix& c, const Call& call) const {
    const auto address = [](const Matrix& matrix, int64_t offset) {
      return matrix.base + (matrix.origin + offset) * (bit_width(matrix.type) / 8);
    };
    bool accumulates = false;
    for (const auto [of_a, of_b] : term_pairs(operands_.a.terms(), operands_.b.terms())) {
      int64_t k = 0;
      for (const auto& [gemm, depth, count] : passes_) {
        for (int64_t done = 0; done < count; ++done, k += depth) {
          gemm.run({address(a, of_a * operands_.a.term_stride() + a.across.offset(k)),
                    address(b, of_b * operands_.b.term_stride() + b.across.offset(k)),
                    address(c, 0), accumulates, call.scratch + gemm_offset_, call.stream});
          accumulates = true;
        }
      }
    }
  }

  MatmulProblem problem_;
  DeviceInfo device_;
  RegionPlanner scratch_;
  WidenedOperands operands_;
  bool overlaps_ = can_overlap_general_kernels();
  int64_t slice_;
  int parts_;  // Slices that run at once, each into sums of its own.
  std::optional<ScratchMatrix> sums_;
  StagedOutput staged_;
  Shape looped_batches_;
  std::vector<Pass> passes_;
  int64_t gemm_offset_ = 0;
};

}  // namespace

Answer plan_widened(const MatmulProblem& problem, const DeviceInfo& device) {
  if (!lt::cublaslt().failure().empty()) return Declined{lt::cublaslt().failure()};
  if (problem.epilogue.is_present) return Declined{"cuBLASLt runs no epilogue"};
  try {
    const auto route = std::make_shared<const WidenedRoute>(problem, device);
    return Step{route->widens() ? "widen to bf16, cuBLASLt" : "cuBLASLt", route->scratch_bytes(),
                [route](const Call& call) { route->run(call); }};
  } catch (const Failure& failure) {
    if (failure.error().code != ErrorCode::GRAPH_NOT_SUPPORTED) throw;
    return Declined{failure.what()};
  }
}

}  // namespace blockscale::cuda
