#pragma once

#include <span>

#include "runtime/plan_state.hpp"

namespace blockscale {

// Throws Failure for a pointer that is null or misaligned, and for memory that a call would write
// while it still needs it.
void check_arguments(const Plan::State& plan, std::span<void* const> pointers, void* workspace);

}  // namespace blockscale
