// Both operands' way to 16-bit tensor cores that read them from memory.
#pragma once

#include <string>

#include "engines/cuda/device_info.hpp"
#include "engines/cuda/kernels/widen.hpp"
#include "engines/cuda/scratch_matrix.hpp"

namespace blockscale::cuda {

// It stays where it lies, or is written to scratch memory as 16-bit terms.
class WidenedOperand {
 public:
  WidenedOperand(const MatmulProblem& problem, bool is_b, const Sheet& sheet, bool stays,
                 const DeviceInfo& device, RegionPlanner& scratch);

  bool is_widened() const { return !in_place_.is_present(); }
  const Shape& shape() const { return job_.shape; }
  const View& layout() const { return is_widened() ? widened_.view : in_place_; }
  bool along_k() const { return job_.sheet.along_k; }
  int terms() const { return job_.sheet.terms; }
  int64_t term_stride() const { return job_.term_stride; }
  int64_t pitch() const;

  // 0 if no kernel need read it.
  int64_t blocks() const { return job_.blocks; }

  WidenJob job(const Operand& operand, uint8_t* scratch) const;
  View values(const Operand& operand, uint8_t* scratch) const {
    return is_widened() ? widened_.bound(scratch) : operand.data;
  }
  // Each row's factor for its sums, in whole chunks. Absent if the sheet has none.
  const View& late_layout() const { return factors_.view; }
  View late(uint8_t* scratch) const {
    return factors_.view.is_present() ? factors_.bound(scratch) : View{};
  }

 private:
  void deal_patches(int multiprocessors);

  WidenJob job_;
  View in_place_;
  ScratchMatrix widened_;
  ScratchMatrix factors_;  // The late ones, and then any early ones.
};

class WidenedOperands {
 public:
  // `stay` says which the tensor cores read where they lie.
  WidenedOperands(const MatmulProblem& problem, const Sheets& sheets, std::array<bool, 2> stay,
                  const DeviceInfo& device, RegionPlanner& scratch);

  std::string step_name(const char* multiplier) const;

  struct Bound {
    Sheets sheets;
    std::array<View, 2> values;  // What the tensor cores read.
    UnfitRows unfit;             // None if no kernel ran.
  };
  // Launches the kernels, if there is need.
  Bound widen(const MatmulProblem& bound, uint8_t* scratch, const Queue& queue,
              lt::GemmFactors* factors = nullptr) const;

  WidenedOperand a;
  WidenedOperand b;

 private:
  int64_t unfit_offset_;
};

}  // namespace blockscale::cuda
