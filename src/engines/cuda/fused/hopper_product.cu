#include "engines/cuda/fused/product.cuh"

namespace blockscale::cuda::fused {

ProductKernel hopper_product(const KernelTypes& types, Flavour flavour) {
  using enum Flavour;
  if (flavour == kThin) return hopper_thin_product(types);
  if (flavour == kSingle) return single_product(types);
  if (flavour == kWide) return wide_product(types);
  if (flavour == kPaired) return paired_product(types);
  return flavour == kNarrow ? product_for<kNarrow>(types) : product_for<kFew>(types);
}

}  // namespace blockscale::cuda::fused
