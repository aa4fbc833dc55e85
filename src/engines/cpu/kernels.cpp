// Highway includes this file once for each instruction set, in a namespace of that set's name.
#include "engines/cpu/kernels.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <vector>

#include "engines/cpu/amx.hpp"
#include "engines/cpu/decodable.hpp"
#include "format/scale_rules.hpp"
#include "problem/widening.hpp"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

#define BLOCKSCALE_UNROLL _Pragma("GCC unroll 32")
#define BLOCKSCALE_INLINED __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace blockscale::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#undef BLOCKSCALE_HAS_INTEGER_DOTS
#define BLOCKSCALE_HAS_INTEGER_DOTS (HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2)

// clang-format off
#include "engines/cpu/vectors_inl.hpp"
#include "engines/cpu/lines_inl.hpp"
#include "engines/cpu/store_inl.hpp"
#include "engines/cpu/transpose_inl.hpp"
#include "engines/cpu/elementwise_inl.hpp"
#include "engines/cpu/quantize_inl.hpp"
#include "engines/cpu/quantize_across_inl.hpp"
#include "engines/cpu/copy_inl.hpp"
#include "engines/cpu/pack_inl.hpp"
#include "engines/cpu/microkernel_inl.hpp"
#if HWY_TARGET != HWY_SCALAR
#include "engines/cpu/decode_inl.hpp"
#include "engines/cpu/stream_inl.hpp"
#endif
#if BLOCKSCALE_HAS_INTEGER_DOTS
#include "engines/cpu/integer_inl.hpp"
#endif
// clang-format on

template <class MultiplyAdd>
Microkernel float_kernel() {
  constexpr Packing kPacking = MultiplyAdd::kPacking;
  Microkernel kernel{kPacking, kPacking, kTileRows, kLanes,
                     kPacking == Packing::kPairs ? 2 * kStripWords : kStripWords};
  kernel.multiply = multiply<FloatTile<MultiplyAdd>>;
#if HWY_TARGET != HWY_SCALAR
  kernel.stream_rows = kStreamRows;
  kernel.stream = stream_floats<MultiplyAdd>;
#endif
  return kernel;
}

#if HWY_TARGET != HWY_SCALAR
void decode_any(const PackJob& job, Word* words, int64_t pitch) {
  using enum Packing;
#if BLOCKSCALE_HAS_INTEGER_DOTS
  if (job.packing == kOffsetIntegers) return pack_offset_integers(job, words, pitch);
  if (job.packing == kIntegers) {
    return job.operand.data.type == Fp4::kType
               ? pack_integers<Fp4>(job, words, pitch)
               : pack_integers<BlockFormat<DataType::MXINT8>>(job, words, pitch);
  }
#endif
  visit_format(job.operand, [&]<class Format>(Format) {
    if constexpr (HWY_TARGET == HWY_AVX3) {
      if (job.packing == kPairs) return decode_rows<Format, kPairs>(job, words, pitch);
    }
    decode_rows<Format, kFloats>(job, words, pitch);
  });
}

void decode_across_k(const PackJob& job, Word* words, int64_t pitch) {
  PackJob lines = job.transposed();
  lines.packing = Packing::kFloats;
  if (job.packing == Packing::kFloats) {
    decode_any(lines, words, pitch);
    return;
  }
  HWY_ALIGN std::array<Word, 8UZ * kSpanLength> floats;
  const int64_t rows = job.rows;
  const int64_t most = std::ssize(floats) / rows / 2 * 2;
  for (int64_t done = 0; done < job.depth; done += most) {
    lines.first_row = job.first_k + done;
    lines.rows = std::min(most, job.depth - done);
    decode_any(lines, floats.data(), rows);
    if (lines.rows % 2 != 0) std::fill_n(&floats[lines.rows * rows], rows, 0);
    for (int64_t k = 0; k < lines.rows; k += 2) {
      Word* HWY_RESTRICT out = words + (done + k) / 2 * pitch;
      const Word* low = &floats[k * rows];
      for (int64_t i = 0; i < rows; ++i)
        out[i] = bf16_pair(float_of(low[i]), float_of(low[rows + i]));
    }
  }
}
#endif

Kernels make_kernels(std::string_view name, [[maybe_unused]] bool has_vnni = false,
                     [[maybe_unused]] bool has_bf16 = false) {
  Kernels kernels{name,          load_line, store_rows, apply_epilogue, quantize_rows,
                  dequantize,    quantize,  pointwise,  largest_finite, pack_along_k,
                  pack_across_k, transpose, copy_panel, add_scaled,     scale_sums};
  kernels.fp32 = float_kernel<Fp32MultiplyAdd>();
#if HWY_TARGET != HWY_SCALAR
  kernels.has_tame_scales = has_tame_scales;
  kernels.decode = decode_any;
  kernels.decode_across_k = decode_across_k;
#endif
#if BLOCKSCALE_HAS_INTEGER_DOTS
  kernels.integer = kIntegerKernel<PairedDot>;
#endif
#if HWY_TARGET == HWY_AVX3
  if (has_vnni) kernels.integer = kIntegerKernel<VnniDot>;
  if (has_bf16) kernels.bf16 = float_kernel<Bf16MultiplyAdd>();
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
                          __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("f16c");
#if HWY_TARGETS & HWY_AVX3
    if (has_avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw")) {
      const bool has_vnni = __builtin_cpu_supports("avx512vnni");
      if (has_vnni && __builtin_cpu_supports("avx512bf16")) {
        Kernels with_tiles = N_AVX3::make_kernels("amx", true, true);
        if (add_amx(with_tiles)) found.push_back(with_tiles);
        found.push_back(N_AVX3::make_kernels("avx512_bf16", true, true));
      }
      if (has_vnni) found.push_back(N_AVX3::make_kernels("avx512_vnni", true));
      found.push_back(N_AVX3::make_kernels("avx512"));
    }
#endif
#if HWY_TARGETS & HWY_AVX2
    if (has_avx2) found.push_back(N_AVX2::make_kernels("avx2"));
#endif
#endif
    found.push_back(HWY_STATIC_DISPATCH(make_kernels)("portable"));
    return found;
  }();
  return available;
}

}  // namespace blockscale::cpu
#endif
