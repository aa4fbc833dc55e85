#include "engines/cuda/fused/product.cuh"

namespace blockscale::cuda::fused {

ProductKernel wgmma_product(DataType weights, DataType tokens, int tile_tokens) {
  return tile_tokens <= kNarrowTokens ? product_for<Flavour::kNarrow>(weights, tokens)
                                      : product_for<Flavour::kWide>(weights, tokens);
}

}  // namespace blockscale::cuda::fused
