// Highway includes this file once for each instruction set, in a namespace of that set's name.
#include "engines/cpu/kernels.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "engines/cpu/amx.hpp"
#include "format/scale_rules.hpp"
#include "problem/widening.hpp"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

#define BLOCKSCALE_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace blockscale::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// clang-format off
#include "engines/cpu/lines_inl.hpp"
#include "engines/cpu/elementwise_inl.hpp"
#include "engines/cpu/pack_inl.hpp"
#include "engines/cpu/microkernel_inl.hpp"
// clang-format on

Kernels make_kernels(std::string_view name, [[maybe_unused]] bool has_bf16) {
  Kernels kernels{name,
                  load_line,
                  store_line,
                  apply_epilogue,
                  quantize_values,
                  dequantize,
                  quantize,
                  pointwise,
                  largest_finite,
                  pack_along_k,
                  pack_across_k,
                  transpose,
                  {1, kRows, kVectors * kLanes, 1, multiply<Fp32MultiplyAdd>},
                  {}};
#if HWY_TARGET == HWY_AVX3
  if (has_bf16) kernels.bf16 = {2, kRows, kVectors * kLanes, 1, multiply<Bf16MultiplyAdd>};
#endif
  return kernels;
}

}  // namespace
}  // namespace blockscale::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace blockscale::cpu {

// The processor is asked directly, so that Highway's headers are all that is needed of it.
std::span<const Kernels> available_kernels() {
  static const std::vector<Kernels> available = [] {
    std::vector<Kernels> found;
#if HWY_ARCH_X86
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                          __builtin_cpu_supports("bmi2");
#if HWY_TARGETS & HWY_AVX3
    if (has_avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw")) {
      if (const std::optional<Microkernel> tiles = amx_microkernel()) {
        found.push_back(N_AVX3::make_kernels("amx", false));
        found.back().bf16 = *tiles;
      }
      if (__builtin_cpu_supports("avx512bf16"))
        found.push_back(N_AVX3::make_kernels("avx512_bf16", true));
      found.push_back(N_AVX3::make_kernels("avx512", false));
    }
#endif
#if HWY_TARGETS & HWY_AVX2
    if (has_avx2) found.push_back(N_AVX2::make_kernels("avx2", false));
#endif
#endif
    found.push_back(HWY_STATIC_DISPATCH(make_kernels)("portable", false));
    return found;
  }();
  return available;
}

}  // namespace blockscale::cpu
#endif
