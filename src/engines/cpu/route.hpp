// How a matmul's tiles are multiplied. A pure function of the problem and the instruction set.
#pragma once

#include <string>

#include "engines/cpu/kernels.hpp"

namespace blockscale::cpu {

// Which way an operand's vector decoder runs, if it has one.
enum class Decoding : uint8_t { kNone, kAlongK, kAcrossK };

struct Reading {
  Decoding decoding = Decoding::kNone;
  bool defers_scales = false;  // See late_scales.hpp.
};

struct Route {
  const Microkernel* kernel = nullptr;
  // For tiles whose values the first cannot hold, ahead of the slow ways that hold any.
  const Microkernel* second_kernel = nullptr;
  Reading a;
  Reading b;
  // Whether the strips are rows of b, and the panels hold a. The sums then come out transposed.
  bool is_turned = false;
  bool streams = false;  // The strips' operand is decoded in registers.
};

// `m` is that of one group, if there are groups.
Route choose_route(const MatmulProblem& problem, const Kernels& kernels, int64_t m);

std::string describe(const Route& route);

}  // namespace blockscale::cpu
