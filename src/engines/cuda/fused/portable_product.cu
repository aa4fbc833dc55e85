#include "engines/cuda/fused/product.cuh"
#include "engines/cuda/fused/thin.cuh"

namespace blockscale::cuda::fused {

ProductKernel portable_product(const KernelTypes& types, Flavour flavour) {
  return flavour == Flavour::kThin ? thin_product_for<false>(types)
                                   : product_for<Flavour::kPortable>(types);
}

}  // namespace blockscale::cuda::fused
