// How a matmul is cut into tasks. A pure function of the problem and the thread count.
#pragma once

#include <cstdint>

namespace blockscale::cpu {

struct Tiling {
  int rows;     // Of c, a task.
  int columns;  // A multiple of kColumnStep, up to kSpanLength.
  int words;    // Along K, packed at a time.
};

// Every microkernel's width divides this, and a gate leaves whole blocks of it.
constexpr int kColumnStep = 64;

Tiling choose_tiling(int64_t batches, int64_t m, int64_t n, int64_t k, int threads);

}  // namespace blockscale::cpu
