#include "engines/cuda/fused/product.cuh"

namespace blockscale::cuda::fused {

ProductKernel hopper_product(const WeightTypes& weights, DataType tokens, Flavour flavour) {
  using enum Flavour;
  if (flavour == kFew) return product_for<kFew>(weights, tokens);
  if (flavour == kPaired) return product_for<kPaired>(weights, tokens);
  return flavour == kNarrow ? product_for<kNarrow>(weights, tokens)
                            : product_for<kWide>(weights, tokens);
}

}  // namespace blockscale::cuda::fused
