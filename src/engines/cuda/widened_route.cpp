#include "engines/cuda/widened_route.hpp"

#include <algorithm>
#include <memory>
#include <optional>

#include "base/failure.hpp"
#include "engines/cuda/staged_output.hpp"
#include "engines/lt/gemm.hpp"
#include "problem/widening.hpp"

namespace blockscale::cuda {
namespace {

// cuBLASLt's fast kernels want addresses, pitches and contiguous extents in multiples of 16 bytes.
constexpr int kAlignment = 16;

// Lays `shape` out densely in scratch memory, its two last axes padded to whole chunks.
struct ScratchMatrix {
  View view;
  int64_t elements = 1;
  int64_t offset = 0;

  ScratchMatrix() = default;
  ScratchMatrix(const Shape& shape, DataType type, bool is_row_major, int copies,
                RegionPlanner& scratch) {
    view.type = type;
    view.alignment = kAlignment;
    for (int at = shape.rank - 1; at >= 0; --at) {
      const bool is_batch = at < shape.rank - 2;
      const int axis = is_batch || is_row_major ? at : 2 * shape.rank - 3 - at;
      view.stride[axis] = is_batch && shape.dims[axis] == 1 ? 0 : elements;
      elements *= is_batch ? shape.dims[axis] : round_up(shape.dims[axis], kChunk);
    }
    offset = scratch.reserve(saturating_multiply(elements, copies * bit_width(type) / 8));
  }

  View bound(uint8_t* scratch) const {
    View result = view;
    result.base = scratch + offset;
    return result;
  }
};

// Whether cuBLASLt can use a matrix of `shape` where it lies.
bool is_vendor_layout(const View& view, const Shape& shape, bool is_row_major) {
  const int fast = shape.rank - (is_row_major ? 1 : 2);
  const int slow = shape.rank - (is_row_major ? 2 : 1);
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (view.block[axis] != 1 || view.stride[axis] < 0) return false;
    if (axis != fast && view.stride[axis] % kChunk != 0) return false;
  }
  return view.slot >= 0 && view.alignment >= kAlignment && view.stride[fast] == 1 &&
         shape.dims[fast] % kChunk == 0 &&
         (shape.dims[slow] == 1 || view.stride[slow] >= shape.dims[fast]);
}

// One operand's way to the tensor cores.
class Side {
 public:
  // `pads_rows`: cuBLASLt will read up to a whole chunk of rows.
  Side(const MatmulProblem& problem, const Operand& operand, int64_t rows, bool pads_rows) {
    job_.shape = operand_shape(problem, operand, rows);
    job_.along_k = runs_along_k(operand, problem.shape);
    bits_ = significant_bits(operand, problem.shape);
    const bool is_plain = !operand.scale.is_present() && !operand.global.is_present();
    if (is_plain && problem.k % kChunk == 0 && (!pads_rows || rows % kChunk == 0) &&
        is_vendor_layout(operand.data, job_.shape, job_.along_k)) {
      in_place_ = operand.data;
    }
  }

  bool can_stay_as(DataType type) const { return in_place_.type == type; }

  void reserve_flags(RegionPlanner& scratch) {
    View& tiles = job_.unfit.tiles;
    const int row_axis = job_.shape.rank - 2;
    tiles.block[row_axis] = kGeneralTile;
    int64_t count = 1;
    for (int axis = row_axis; axis >= 0; --axis) {
      tiles.stride[axis] = job_.shape.dims[axis] == 1 ? 0 : count;
      count *= ceil_div(job_.shape.dims[axis], tiles.block[axis]);
    }
    flags_offset_ = scratch.reserve(count);
  }

  // Settles the type that the tensor cores see.
  void reserve_values(DataType type, RegionPlanner& scratch) {
    if (can_stay_as(type)) return;
    in_place_ = {};
    job_.terms = static_cast<int>(ceil_div(bits_, kBfloat16Bits));
    widened_ = ScratchMatrix(job_.shape, type, job_.along_k, job_.terms, scratch);
    job_.term_stride = widened_.elements;
  }

  bool is_widened() const { return !in_place_.is_present(); }
  bool along_k() const { return job_.along_k; }
  int bits() const { return bits_; }
  int terms() const { return job_.terms; }
  int64_t term_stride() const { return job_.term_stride; }

  lt::GemmMatrix gemm_matrix(int batch_axis) const {
    const View& view = is_widened() ? widened_.view : in_place_;
    const int fast = job_.shape.rank - (along_k() ? 1 : 2);
    const int slow = job_.shape.rank - (along_k() ? 2 : 1);
    return {view.type, along_k(), std::max(view.stride[slow], job_.shape.dims[fast]),
            batch_axis < 0 ? 0 : view.stride[batch_axis]};
  }

  UnfitRows unfit(uint8_t* scratch) const {
    UnfitRows rows{reinterpret_cast<uint32_t*>(scratch), job_.unfit.tiles};
    rows.tiles.base = scratch + flags_offset_;
    return rows;
  }

  // Enqueues the widening, if any, and returns what the tensor cores should read.
  View prepare(const Operand& operand, uint8_t* scratch, cudaStream_t stream) const {
    if (!is_widened()) return operand.data;
    WidenJob job = job_;
    job.source = operand;
    job.widened = widened_.bound(scratch);
    job.unfit = unfit(scratch);
    launch_widen(job, stream);
    return job.widened;
  }

 private:
  WidenJob job_;
  View in_place_;
  ScratchMatrix widened_;
  int bits_ = 0;
  int64_t flags_offset_ = 0;
};

class WidenedRoute {
 public:
  WidenedRoute(const MatmulProblem& problem, const DeviceInfo& device)
      : problem_(problem),
        device_(device),
        a_(problem, problem.a, problem.m(), false),
        b_(problem, problem.b, problem.n(), true) {
    scratch_.reserve(sizeof(uint32_t));
    a_.reserve_flags(scratch_);
    b_.reserve_flags(scratch_);
    flag_bytes_ = scratch_.size();
    const bool is_half = a_.can_stay_as(DataType::HALF) && b_.can_stay_as(DataType::HALF);
    const DataType input_type = is_half ? DataType::HALF : DataType::BFLOAT16;
    a_.reserve_values(input_type, scratch_);
    b_.reserve_values(input_type, scratch_);
    slice_ = slice_depth();

    const DataType type = problem.c.type;
    const bool is_one_product = a_.terms() * b_.terms() == 1 && slice_ >= problem.k;
    const bool writes_c = (type == DataType::FLOAT || (type == input_type && is_one_product)) &&
                          !defers_global(problem.a, problem.shape) &&
                          !defers_global(problem.b, problem.shape) &&
                          is_vendor_layout(problem.c, problem.shape, true) &&
                          (a_.along_k() || problem.m() % kChunk == 0);
    if (!writes_c) sums_.emplace(problem.shape, DataType::FLOAT, true, 1, scratch_);
    // The repair kernel stores single elements.
    staged_ = StagedOutput(problem.shape, problem.c, 1, scratch_);
    plan_gemms();
  }

  int64_t scratch_bytes() const { return scratch_.size(); }
  bool widens() const { return a_.is_widened() || b_.is_widened(); }

  void run(const Call& call) const {
    auto* stream = static_cast<cudaStream_t>(call.stream);
    MatmulProblem problem = bind_buffers(problem_, call.buffers);
    if (widens())
      check(cudaMemsetAsync(call.scratch, 0, flag_bytes_, stream), "clear scratch memory");
    const View a = a_.prepare(problem.a, call.scratch, stream);
    const View b = b_.prepare(problem.b, call.scratch, stream);
    const View sums = sums_ ? sums_->bound(call.scratch) : problem.c;
    for (int64_t batch = 0; batch < looped_batches_.batches(); ++batch) {
      multiply(matrix_at(a, looped_batches_, batch), matrix_at(b, looped_batches_, batch),
               matrix_at(sums, looped_batches_, batch), call);
    }
    staged_.write(problem.c, call.scratch, stream, [&](int bits) {
      if (sums_) launch_finish(problem, sums, bits, stream);
      if (widens())
        launch_repair(problem, bits, a_.unfit(call.scratch), b_.unfit(call.scratch),
                      device_.multiprocessors, stream);
    });
  }

 private:
  // Tensor cores truncate as they add, so a long sum of like signs drifts by more than an FP16 or
  // FP32 result may. Those are summed in slices of K, which are added with rounding to nearest.
  int64_t slice_depth() const {
    if (problem_.allows_fp8_sums || type_info(problem_.c.type).mantissa_bits < kBfloat16Bits)
      return problem_.k;
    // Products of more bits lose more. On an H100 each of these depths drifts by about 6e-6.
    const int bits = a_.bits() + b_.bits();
    const int64_t depth = bits <= 8 ? 8192 : (bits <= 16 ? 2048 : 1024);
    return problem_.c.type == DataType::HALF ? 4 * depth : depth;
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
    lt::GemmShape gemm{
        axis < 0 ? 1 : shape.dims[axis],
        a_.along_k() ? problem_.m() : round_up(problem_.m(), kChunk),
        n,
        slice_ < problem_.k ? slice_ : k,
        a_.gemm_matrix(axis),
        b_.gemm_matrix(axis),
        {c.type, true, std::max(c.stride[shape.rank - 2], n), axis < 0 ? 0 : c.stride[axis]}};
    gemms_.emplace_back(lt::cublaslt(), gemm, device_.index);
    if (k % gemm.k != 0) {
      gemm.k = k % gemm.k;
      gemms_.emplace_back(lt::cublaslt(), gemm, device_.index);
    }
    gemm_offset_ = scratch_.reserve(
        std::max(gemms_.front().workspace_bytes(), gemms_.back().workspace_bytes()));
  }

  void multiply(const Matrix& a, const Matrix& b, const Matrix& c, const Call& call) const {
    const auto address = [](const Matrix& matrix, int64_t offset) {
      return matrix.base + (matrix.origin + offset) * (bit_width(matrix.type) / 8);
    };
    bool accumulates = false;
    // Smallest products first. Those of order 3 and up lie below FP32's last place.
    for (int order = 2; order >= 0; --order) {
      for (int a_term = std::max(0, order - b_.terms() + 1);
           a_term <= std::min(order, a_.terms() - 1); ++a_term) {
        for (int64_t k = 0; k < problem_.k; k += slice_) {
          const lt::Gemm& gemm = k + slice_ < problem_.k ? gemms_.front() : gemms_.back();
          gemm.run({address(a, a_term * a_.term_stride() + a.across.offset(k)),
                    address(b, (order - a_term) * b_.term_stride() + b.across.offset(k)),
                    address(c, 0), accumulates, call.scratch + gemm_offset_, call.stream});
          accumulates = true;
        }
      }
    }
  }

  MatmulProblem problem_;
  DeviceInfo device_;
  Side a_;
  Side b_;
  RegionPlanner scratch_;
  int64_t flag_bytes_ = 0;
  int64_t slice_ = 0;
  std::optional<ScratchMatrix> sums_;
  StagedOutput staged_;
  Shape looped_batches_;
  std::vector<lt::Gemm> gemms_;  // A whole slice, then the last if that is shorter.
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
