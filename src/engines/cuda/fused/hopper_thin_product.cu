#include "engines/cuda/fused/thin.cuh"

namespace blockscale::cuda::fused {

ProductKernel hopper_thin_product(const KernelTypes& types) {
  return thin_product_for<true>(types);
}

}  // namespace blockscale::cuda::fused
