#include "engines/cuda/fused/product.cuh"

namespace blockscale::cuda::fused {

ProductKernel paired_product(const KernelTypes& types) {
  return product_for<Flavour::kPaired>(types);
}

}  // namespace blockscale::cuda::fused
