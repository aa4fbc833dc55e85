#include "engines/lt/gemm.hpp"

#include <cstring>
#include <utility>

#include "base/failure.hpp"

namespace blockscale::lt {

Object Gemm::make_layout(const GemmMatrix& matrix, int64_t rows, int64_t depth,
                         int64_t batches) const {
  if (!std::in_range<int32_t>(batches))
    fail(ErrorCode::GRAPH_NOT_SUPPORTED, batches, " batches are past ", library_->name(),
         "'s limit");
  Object layout =
      library_->make_layout(library_->type_of(matrix.type), matrix.runs_along_k ? depth : rows,
                            matrix.runs_along_k ? rows : depth, matrix.pitch);
  const auto set = [&](int attribute, auto value) {
    library_->check(
        library_->api().MatrixLayoutSetAttribute(layout.get(), attribute, &value, sizeof value),
        "describe a batch");
  };
  if (batches > 1) {
    set(library_->constants().batch_count, static_cast<int32_t>(batches));
    set(library_->constants().batch_stride, matrix.batch_stride);
  }
  return layout;
}

// The vendor computes the transpose of c, so our b is its first operand.
Gemm::Gemm(const Library& library, const GemmShape& shape, int device)
    : library_(&library),
      device_(device),
      descriptor_(library, {shape.b.runs_along_k, !shape.a.runs_along_k, shape.has_block_scales,
                            shape.has_device_factors}),
      a_(make_layout(shape.a, shape.m, shape.k, shape.batches)),
      b_(make_layout(shape.b, shape.n, shape.k, shape.batches)),
      c_(make_layout(shape.c, shape.m, shape.n, shape.batches)) {
  choose_algorithm();
}

void Gemm::choose_algorithm() {
  const Functions& api = library_->api();
  void* created = nullptr;
  library_->check(api.MatmulPreferenceCreate(&created), "make a preference");
  const Object preference(created, api.MatmulPreferenceDestroy);
  const auto set = [&](int attribute, auto value) {
    library_->check(api.MatmulPreferenceSetAttribute(created, attribute, &value, sizeof value),
                    "set a preference");
  };
  set(library_->constants().most_workspace, uint64_t{32} << 20);
  for (const auto& [attribute, value] : library_->constants().preferences) set(attribute, value);

  // The heuristic asks whether there are scales, and reads none.
  alignas(256) static constexpr char kAnyScale = 0;
  const void* scales = descriptor_.config().has_block_scales ? &kAnyScale : nullptr;
  const MatmulDescriptor asked = descriptor_.clone_with_scales(scales, scales);
  int found = 0;
  library_->with_handle(device_, nullptr, [&](void* handle) {
    library_->check(api.MatmulAlgoGetHeuristic(handle, asked.get(), b_.get(), a_.get(), c_.get(),
                                               c_.get(), created, 1, choice_.data(), &found),
                    "choose an algorithm");
  });
  if (found == 0)
    fail(ErrorCode::GRAPH_NOT_SUPPORTED, library_->name(), " has no algorithm for this product");
  std::memcpy(&workspace_bytes_, &choice_.at(library_->constants().result_workspace_offset),
              sizeof workspace_bytes_);
}

void Gemm::run(const GemmCall& call) const {
  const MatmulDescriptor descriptor = descriptor_.clone_with_scales(call.b_scales, call.a_scales);
  static constexpr GemmFactors kPlain;
  const GemmFactors* factors = call.device_factors == nullptr ? &kPlain : call.device_factors;
  const float* beta = call.accumulates ? &factors->to_accumulate : &factors->to_overwrite;
  library_->with_handle(device_, call.stream, [&](void* handle) {
    library_->check(
        library_->api().Matmul(handle, descriptor.get(), &factors->of_product, call.b, b_.get(),
                               call.a, a_.get(), beta, call.c, c_.get(), call.c, c_.get(),
                               choice_.data(), call.workspace, workspace_bytes_, call.stream),
        "run a matmul");
  });
}

}  // namespace blockscale::lt
