// How a matmul is cut into tasks and blocks. Pure functions of the problem and the machine.
#pragma once

#include "engines/cpu/route.hpp"

namespace blockscale::cpu {

// A task's tile of c.
struct Tiling {
  int rows;
  int columns;  // A multiple of kColumnStep.
};

// Every microkernel's width divides this, and a gate leaves whole blocks of it.
constexpr int kColumnStep = 64;

// The part of a core's second cache that a task's panels are meant to fill.
int64_t panel_bytes();

// A task's share of the panels' operand has at most kSpanLength rows.
Tiling largest_tile(const Route& route, int64_t m, int64_t n, int64_t k, int64_t panel_bytes);

// A small c has too few tiles for many threads, so K is cut into parts of this depth. It does not
// follow their number, so that the sums do not either.
int64_t part_depth(int64_t batches, int64_t m, int64_t n, int64_t k);

// The one with which the last thread should end soonest.
Tiling choose_tiling(Tiling largest, int64_t batches, int64_t m, int64_t n, int64_t k, int threads);

// How much of K is packed into panels at a time. Sums are added after each strip's depth, which
// divides it, so they do not depend on the tiling.
int64_t panel_depth(const Microkernel& kernel, int rows, int64_t panel_bytes);

}  // namespace blockscale::cpu
