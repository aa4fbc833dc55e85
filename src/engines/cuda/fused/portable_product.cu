#include "engines/cuda/fused/product.cuh"

namespace blockscale::cuda::fused {

ProductKernel portable_product(const WeightTypes& weights, DataType tokens) {
  return product_for<Flavour::kPortable>(weights, tokens);
}

}  // namespace blockscale::cuda::fused
