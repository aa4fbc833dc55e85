// One product through the vendor's library, in our terms: c[m, n] = sum of a[m, k] * b[n, k],
// with c row-major. Only this class knows that the vendor is column-major.
#pragma once

#include <array>
#include <cstdint>

#include "blockscale/types.hpp"
#include "engines/lt/gemm_factors.hpp"
#include "engines/lt/matmul_descriptor.hpp"

namespace blockscale::lt {

// In elements. Every address, pitch and batch stride is a multiple of 16 bytes.
struct GemmMatrix {
  DataType type = DataType::NOT_SET;
  bool runs_along_k = true;  // Of a and b.
  int64_t pitch = 0;
  int64_t batch_stride = 0;
};

struct GemmShape {
  int64_t batches;
  int64_t m;
  int64_t n;
  int64_t k;
  GemmMatrix a;
  GemmMatrix b;
  GemmMatrix c;
  bool has_block_scales = false;
  bool has_device_factors = false;
};

struct GemmCall {
  const void* a;
  const void* b;
  void* c;
  bool accumulates;
  void* workspace;
  void* stream;
  // On the device, in the vendor's layout; null without block scales.
  const void* a_scales = nullptr;
  const void* b_scales = nullptr;
  const GemmFactors* device_factors = nullptr;  // If the shape has them.
};

class Gemm {
 public:
  // The library has loaded. Throws Failure if it has no algorithm.
  Gemm(const Library& library, const GemmShape& shape, int device);

  int64_t workspace_bytes() const { return static_cast<int64_t>(workspace_bytes_); }
  void run(const GemmCall& call) const;

 private:
  Object make_layout(const GemmMatrix& matrix, int64_t rows, int64_t depth, int64_t batches) const;
  void choose_algorithm();

  const Library* library_;
  int device_;
  MatmulDescriptor descriptor_;
  Object a_;
  Object b_;
  Object c_;
  alignas(8) std::array<std::byte, kMostResultBytes> choice_{};
  size_t workspace_bytes_ = 0;
};

}  // namespace blockscale::lt
