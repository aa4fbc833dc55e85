#include "engines/cuda/fused/product.cuh"

namespace blockscale::cuda::fused {

ProductKernel wide_product(const KernelTypes& types) { return product_for<Flavour::kWide>(types); }

}  // namespace blockscale::cuda::fused
