// Engines see only plain scales. Swizzled ones are a strided tensor with three more axes, so an
// ordinary copy moves them from or to a plain, padded tensor in the workspace.
#pragma once

#include "match/program_builder.hpp"

namespace blockscale {

// Both return that plain tensor. The second only zeroes its padding.
graph::TensorPtr read_swizzled(const graph::BlockScaleDequantizeAttributes& node,
                               ProgramBuilder& program);
graph::TensorPtr stage_swizzled(const graph::BlockScaleQuantizeAttributes& node,
                                ProgramBuilder& program);

void write_swizzled(const graph::BlockScaleQuantizeAttributes& node, const graph::TensorPtr& plain,
                    ProgramBuilder& program);

}  // namespace blockscale
