#include "engines/cuda/widened_route.hpp"

#include <algorithm>
#include <memory>
#include <optional>

#include "base/failure.hpp"
#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/kernels/widen.hpp"
#include "engines/cuda/scratch_matrix.hpp"
#include "engines/cuda/staged_output.hpp"
#include "engines/lt/gemm.hpp"
#include "problem/widening.hpp"

namespace blockscale::cuda {
namespace {

// cuBLASLt's fast kernels want addresses, pitches and contiguous extents in multiples of 16 bytes.
constexpr int kAlignment = 16;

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
  Side(const MatmulProblem& problem, const Operand& operand, int64_t rows, bool pads_rows)
      : bits_(significant_bits(operand, problem.shape)) {
    job_.shape = operand_shape(problem, operand, rows);
    job_.sheet = sheet_of(operand, job_.shape);
    const bool is_plain = !operand.scale.is_present() && !operand.global.is_present();
    if (is_plain && problem.k % kChunk == 0 && (!pads_rows || rows % kChunk == 0) &&
        is_vendor_layout(operand.data, job_.shape, along_k())) {
      in_place_ = operand.data;
    }
  }

  bool can_stay_as(DataType type) const { return in_place_.type == type; }

  // Settles the type that the tensor cores see.
  void reserve_values(DataType type, int multiprocessors, RegionPlanner& scratch) {
    if (can_stay_as(type)) {
      job_.sheet.terms = 1;
      return;
    }
    in_place_ = {};
    const int row_axis = job_.shape.rank - 2;
    widened_ = ScratchMatrix(job_.shape, type, along_k(), terms(), scratch);
    job_.pitch = widened_.view.stride[row_axis + (along_k() ? 0 : 1)];
    job_.term_stride = widened_.elements;
    job_.batch_stride = widened_.elements / job_.shape.batches();

    const int64_t steps = ceil_div(job_.shape.columns(), kTile);
    const int64_t tiles = job_.shape.batches() * ceil_div(job_.shape.rows(), kTile);
    const int64_t each = std::clamp<int64_t>(tiles * steps / multiprocessors / 16, 1, 4);
    job_.piece_depth = static_cast<int>(each * kTile);
    job_.unfit.pieces = static_cast<int>(ceil_div(steps, each));
    View& flags = job_.unfit.tiles;
    flags.block[row_axis] = kTile;
    int64_t count = job_.unfit.pieces;
    for (int axis = row_axis; axis >= 0; --axis) {
      flags.stride[axis] = job_.shape.dims[axis] == 1 ? 0 : count;
      count *= ceil_div(job_.shape.dims[axis], flags.block[axis]);
    }
    job_.unfit.count = job_.blocks = static_cast<uint32_t>(count);
    flags_offset_ = scratch.reserve(count);
  }

  bool is_widened() const { return !in_place_.is_present(); }
  bool along_k() const { return job_.sheet.along_k; }
  int bits() const { return bits_; }
  int terms() const { return job_.sheet.terms; }
  int64_t term_stride() const { return job_.term_stride; }

  // With no batch axis, cuBLASLt's batches are slices of K.
  lt::GemmMatrix gemm_matrix(int batch_axis, int64_t slice) const {
    const View& view = is_widened() ? widened_.view : in_place_;
    const int k_axis = job_.shape.rank - 1;
    const int fast = along_k() ? k_axis : k_axis - 1;
    const int slow = along_k() ? k_axis - 1 : k_axis;
    return {view.type, along_k(), std::max(view.stride[slow], job_.shape.dims[fast]),
            batch_axis < 0 ? slice * view.stride[k_axis] : view.stride[batch_axis]};
  }

  // It has no blocks if the operand stays where it lies.
  WidenJob job(const Operand& operand, uint8_t* scratch) const {
    WidenJob job = job_;
    job.source = operand;
    job.sheet.bind(operand);
    job.widened = reinterpret_cast<uint16_t*>(scratch + widened_.offset);
    job.unfit.tiles.base = scratch + flags_offset_;
    return job;
  }

  // What the tensor cores read.
  View values(const Operand& operand, uint8_t* scratch) const {
    return is_widened() ? widened_.bound(scratch) : operand.data;
  }

 private:
  WidenJob job_;
  View in_place_;
  ScratchMatrix widened_;
  int bits_;
  int64_t flags_offset_ = 0;
};

class WidenedRoute {
 public:
  WidenedRoute(const MatmulProblem& problem, const DeviceInfo& device)
      : problem_(problem),
        device_(device),
        a_(problem, problem.a, problem.m(), false),
        b_(problem, problem.b, problem.n(), true) {
    const bool is_half = a_.can_stay_as(DataType::HALF) && b_.can_stay_as(DataType::HALF);
    const DataType input_type = is_half ? DataType::HALF : DataType::BFLOAT16;
    a_.reserve_values(input_type, device.multiprocessors, scratch_);
    b_.reserve_values(input_type, device.multiprocessors, scratch_);
    slice_ = std::min(slice_depth(), round_up(problem.k, kChunk));
    parts_ = slices_at_once();

    const DataType type = problem.c.type;
    const bool is_one_product = a_.terms() * b_.terms() == 1 && slice_ >= problem.k;
    const bool writes_c = (type == DataType::FLOAT || (type == input_type && is_one_product)) &&
                          parts_ == 1 && !defers_global(problem.a, problem.shape) &&
                          !defers_global(problem.b, problem.shape) &&
                          is_vendor_layout(problem.c, problem.shape, true) &&
                          (a_.along_k() || problem.m() % kChunk == 0);
    if (!writes_c) sums_.emplace(problem.shape, DataType::FLOAT, true, parts_, scratch_);
    // The repair kernel stores single elements.
    staged_ = StagedOutput(problem.shape, problem.c, 1, scratch_);
    plan_gemms();
  }

  int64_t scratch_bytes() const { return scratch_.size(); }
  bool widens() const { return a_.is_widened() || b_.is_widened(); }

  void run(const Call& call) const {
    const Queue queue{static_cast<cudaStream_t>(call.stream), overlaps_};
    MatmulProblem problem = bind_buffers(problem_, call.buffers);
    const std::array jobs{a_.job(problem.a, call.scratch), b_.job(problem.b, call.scratch)};
    if (widens()) launch_widen(jobs, queue);
    const View a = a_.values(problem.a, call.scratch);
    const View b = b_.values(problem.b, call.scratch);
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
        launch_repair(problem, bits, jobs[0].unfit, jobs[1].unfit, device_.multiprocessors, queue);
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
    const int64_t tiles = ceil_div(problem_.m(), 2 * kTile) * ceil_div(problem_.n(), 2 * kTile);
    const int64_t most = std::max<int64_t>(int64_t{4} * device_.multiprocessors / tiles, 1);
    return static_cast<int>(slices / ceil_div(slices, most));
  }

  // Tensor cores truncate as they add, so a long sum of like signs drifts by more than an FP16 or
  // FP32 result may. Those are summed in slices of K, which are added with rounding to nearest.
  int64_t slice_depth() const {
    if (problem_.allows_fp8_sums || type_info(problem_.c.type).mantissa_bits < kBfloat16Bits)
      return round_up(problem_.k, kChunk);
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
    const int64_t c_stride = axis >= 0 ? c.stride[axis] : (sums_ ? sums_->elements : 0);
    int64_t workspace = 0;
    const auto add_pass = [&](int64_t slices, int64_t depth, int64_t count) {
      if (slices * depth == 0) return;
      const lt::GemmShape gemm{axis < 0 ? slices : shape.dims[axis],
                               a_.along_k() ? problem_.m() : round_up(problem_.m(), kChunk),
                               n,
                               depth,
                               a_.gemm_matrix(axis, slice_),
                               b_.gemm_matrix(axis, slice_),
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
    // Smallest products first. Those of order 3 and up lie below FP32's last place.
    for (int order = 2; order >= 0; --order) {
      for (int a_term = std::max(0, order - b_.terms() + 1);
           a_term <= std::min(order, a_.terms() - 1); ++a_term) {
        int64_t k = 0;
        for (const auto& [gemm, depth, count] : passes_) {
          for (int64_t done = 0; done < count; ++done, k += depth) {
            gemm.run({address(a, a_term * a_.term_stride() + a.across.offset(k)),
                      address(b, (order - a_term) * b_.term_stride() + b.across.offset(k)),
                      address(c, 0), accumulates, call.scratch + gemm_offset_, call.stream});
            accumulates = true;
          }
        }
      }
    }
  }

  MatmulProblem problem_;
  DeviceInfo device_;
  Side a_;
  Side b_;
  RegionPlanner scratch_;
  bool overlaps_ = can_overlap_general_kernels();
  int64_t slice_ = 0;
  int parts_ = 1;  // Slices that run at once, each into sums of its own.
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
