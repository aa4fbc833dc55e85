#include "engines/cuda/widened_route.hpp"

#include <algorithm>
#include <memory>
#include <optional>

#include "base/failure.hpp"
#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/staged_output.hpp"
#include "engines/cuda/vendor_product.hpp"
#include "engines/cuda/widened_operands.hpp"
#include "engines/lt/gemm.hpp"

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
  WidenedRoute(const MatmulProblem& problem, const DeviceInfo& device, bool is_aligned)
      : problem_(problem),
        device_(device),
        product_(problem, device, is_aligned),
        operands_(problem, product_.sheets, product_.stay, device, scratch_) {
    if (!product_.writes_c)
      sums_.emplace(problem.shape, DataType::FLOAT, true, product_.parts, scratch_);
    if (product_.applies_factors) factors_offset_ = scratch_.reserve(sizeof(lt::GemmFactors));
    // The repair kernel stores single elements.
    staged_ = StagedOutput(problem.shape, problem.c, 1, scratch_);
    plan_gemms();
  }

  int64_t scratch_bytes() const { return scratch_.size(); }
  std::string name() const {
    return operands_.step_name(product_.alignment > 1 ? "cuBLASLt" : "cuBLASLt unaligned");
  }

  void run(const Call& call) const {
    const Queue queue{static_cast<cudaStream_t>(call.stream), overlaps_};
    MatmulProblem problem = bind_buffers(problem_, call.buffers);
    const auto operands = operands_.widen(problem, call.scratch, queue, device_factors(call));
    const auto& [a, b] = operands.values;
    const View sums = sums_ ? sums_->bound(call.scratch) : problem.c;
    for (int64_t batch = 0; batch < looped_batches_.batches(); ++batch) {
      multiply(matrix_at(a, looped_batches_, batch), matrix_at(b, looped_batches_, batch),
               matrix_at(sums, looped_batches_, batch), call);
    }
    staged_.write(problem.c, call.scratch, queue.stream, [&](int bits) {
      if (sums_) {
        launch_finish(
            {problem.shape, sums, product_.parts, sums_->elements, has_result_chunks(problem_),
             problem.c, operands_.a.late(call.scratch), operands_.b.late(call.scratch)},
            bits, queue);
      }
      if (operands.unfit.count > 0)
        launch_repair(problem, bits, operands.unfit, device_.multiprocessors, queue);
    });
  }

 private:
  // Products that each take the next `depth` of K.
  struct Pass {
    lt::Gemm gemm;
    int64_t depth;
    int64_t count;
  };

  lt::GemmFactors* device_factors(const Call& call) const {
    return product_.applies_factors
               ? reinterpret_cast<lt::GemmFactors*>(call.scratch + factors_offset_)
               : nullptr;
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
    const int64_t n = round_up(problem_.n(), product_.alignment);
    const int64_t k = round_up(problem_.k, product_.alignment);
    const int64_t c_stride = axis >= 0 ? c.stride[axis] : (sums_ ? sums_->elements : 0);
    int64_t workspace = 0;
    const auto add_pass = [&](int64_t slices, int64_t depth, int64_t count) {
      if (slices * depth == 0) return;
      const lt::GemmShape gemm{
          axis < 0 ? slices : shape.dims[axis],
          operands_.a.along_k() ? problem_.m() : round_up(problem_.m(), product_.alignment),
          n,
          depth,
          gemm_matrix(operands_.a, axis, product_.slice),
          gemm_matrix(operands_.b, axis, product_.slice),
          {c.type, true, std::max(c.stride[shape.rank - 2], n), c_stride},
          false,
          product_.applies_factors};
      passes_.push_back({lt::Gemm(lt::cublaslt(), gemm, device_.index), slices * depth, count});
      workspace = std::max(workspace, passes_.back().gemm.workspace_bytes());
    };
    add_pass(product_.parts, product_.slice, k / product_.slice / product_.parts);
    add_pass(k / product_.slice % product_.parts, product_.slice, 1);
    add_pass(1, k % product_.slice, 1);
    gemm_offset_ = scratch_.reserve(workspace);
  }

  void multiply(const Matrix& a, const Matrix& b, const Matrix& c, const Call& call) const {
    const auto address = [](const Matrix& matrix, int64_t offset) {
      return matrix.base + (matrix.origin + offset) * (bit_width(matrix.type) / 8);
    };
    bool accumulates = false;
    for (const auto [of_a, of_b] : term_pairs(product_.sheets)) {
      int64_t k = 0;
      for (const auto& [gemm, depth, count] : passes_) {
        for (int64_t done = 0; done < count; ++done, k += depth) {
          gemm.run({address(a, of_a * operands_.a.term_stride() + a.across.offset(k)),
                    address(b, of_b * operands_.b.term_stride() + b.across.offset(k)),
                    address(c, 0), accumulates, call.scratch + gemm_offset_, call.stream, nullptr,
                    nullptr, device_factors(call)});
          accumulates = true;
        }
      }
    }
  }

  MatmulProblem problem_;
  DeviceInfo device_;
  RegionPlanner scratch_;
  VendorProduct product_;
  WidenedOperands operands_;
  bool overlaps_ = can_overlap_general_kernels();
  std::optional<ScratchMatrix> sums_;
  StagedOutput staged_;
  Shape looped_batches_;
  std::vector<Pass> passes_;
  int64_t gemm_offset_ = 0;
  int64_t factors_offset_ = 0;
};

}  // namespace

Answer plan_widened(const MatmulProblem& problem, const DeviceInfo& device, bool is_aligned) {
  if (!lt::cublaslt().failure().empty()) return Declined{lt::cublaslt().failure()};
  if (problem.epilogue.is_present) return Declined{"cuBLASLt runs no epilogue"};
  try {
    const auto route = std::make_shared<const WidenedRoute>(problem, device, is_aligned);
    return Step{route->name(), route->scratch_bytes(),
                [route](const Call& call) { route->run(call); }};
  } catch (const Failure& failure) {
    if (failure.error().code != ErrorCode::GRAPH_NOT_SUPPORTED) throw;
    return Declined{failure.what()};
  }
}

}  // namespace blockscale::cuda
