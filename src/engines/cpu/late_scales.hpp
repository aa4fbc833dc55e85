// FP32 scales of long blocks multiply the sums of each block, not its values. Those so stay narrow
// enough for BF16 and the vector decoders.
#pragma once

#include "engines/cpu/panel_product.hpp"

namespace blockscale::cpu {

// `shape` is the operand's own.
bool can_defer_scales(const Operand& operand, const Shape& shape);

// The side's job, less any scales that it defers. For at most a strip's depth.
PackJob job_to_pack(const Side& side);

// What kernel.multiply() does, where a side defers its scales. `strip` and `panels` are the parts
// that the products read. Returns false, leaving the sums undefined, if a scale is not tame or a
// sum is not finite.
bool multiply_with_late_scales(const Kernels& kernels, const Microkernel& kernel,
                               const Products& products, const Side& strip, const Side& panels,
                               Lookahead& lookahead);

}  // namespace blockscale::cpu
