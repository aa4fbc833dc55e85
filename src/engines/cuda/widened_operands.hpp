// Both operands' way to 16-bit tensor cores that read them from memory.
#pragma once

#include "engines/cuda/device_info.hpp"
#include "engines/cuda/kernels/widen.hpp"
#include "engines/cuda/scratch_matrix.hpp"

namespace blockscale::cuda {

// It stays where it lies, or is written to scratch memory as BF16 terms.
class WidenedOperand {
 public:
  // `pads_rows`: up to a whole chunk of rows will be read.
  WidenedOperand(const Operand& operand, const Shape& shape, const Sheet& sheet, bool pads_rows);

  bool can_stay_as(DataType type) const { return in_place_.type == type; }
  // Settles the type that the tensor cores see.
  void reserve_values(DataType type, int multiprocessors, RegionPlanner& scratch);

  bool is_widened() const { return !in_place_.is_present(); }
  const Shape& shape() const { return job_.shape; }
  const View& layout() const { return is_widened() ? widened_.view : in_place_; }
  bool along_k() const { return job_.sheet.along_k; }
  int terms() const { return job_.sheet.terms; }
  int64_t term_stride() const { return job_.term_stride; }
  int64_t pitch() const;

  // It has no blocks if the operand stays where it lies.
  WidenJob job(const Operand& operand, uint8_t* scratch) const;
  View values(const Operand& operand, uint8_t* scratch) const {
    return is_widened() ? widened_.bound(scratch) : operand.data;
  }

 private:
  WidenJob job_;
  View in_place_;
  ScratchMatrix widened_;
  int64_t flags_offset_ = 0;
};

class WidenedOperands {
 public:
  // cuBLASLt also takes two FP16 operands as they are, and reads whole chunks of b's rows.
  WidenedOperands(const MatmulProblem& problem, const std::array<Sheet, 2>& sheets,
                  bool is_for_vendor, const DeviceInfo& device, RegionPlanner& scratch);

  bool widens() const { return a.is_widened() || b.is_widened(); }
  // Tensor cores truncate as they add, so a long sum of like signs drifts by more than an FP16 or
  // FP32 result may. Those are summed in slices of K, which are added with rounding to nearest.
  int64_t slice_depth() const { return slice_depth_; }

  struct Bound {
    std::array<WidenJob, 2> jobs;
    std::array<View, 2> values;  // What the tensor cores read.
  };
  // Launches the kernel, if there is need.
  Bound widen(const MatmulProblem& bound, uint8_t* scratch, const Queue& queue) const;

  WidenedOperand a;
  WidenedOperand b;

 private:
  int64_t slice_depth_;
};

}  // namespace blockscale::cuda
