// What store_chunk() does, with the GPU's own conversions for the usual types of results.
#pragma once

#include "engines/cuda/kernels/block_codes.cuh"

namespace blockscale::cuda {

inline __device__ __noinline__ void store_any_chunk(Line line, int bits, int count, Chunk values) {
  store_chunk(line, bits, 0, count, values);
}

// To `count` elements of c, from `first` and `step` apart. A whole chunk of neighbours is aligned.
template <DataType kType>
BLOCKSCALE_DEVICE void store_result_chunk(uint8_t* c, int64_t first, int64_t step, bool is_aligned,
                                          int count, const Chunk& values) {
  constexpr int kBits = type_info(kType).bits;
  PackedChunk<kBits> packed;
#pragma unroll
  for (size_t at = 0; at < packed.units.size(); ++at) {
    if constexpr (kBits == 16) {
      packed.units[at] = round_pair<kType>(values[2 * at], values[2 * at + 1]);
    } else if constexpr (kBits == 8) {
      packed.units[at] = word_of_codes<kType, 4>(&values[4 * at]);
    } else {
      packed.units[at] = encode(type_info(kType), values[at]);
    }
  }
  uint8_t* to = c + first * (kBits / 8);
  __builtin_assume(__isGlobal(to));
  if (is_aligned && count >= kChunk) {
    *reinterpret_cast<PackedChunk<kBits>*>(to) = packed;
    return;
  }
#pragma unroll
  for (int at = 0; at < kChunk; ++at) {
    if (at < count) store_whole_code(to, at * step, kBits, packed.code(at));
  }
}

// Calls use(a function with the last five of those arguments), so that a loop has no choice of
// type.
template <class Use>
BLOCKSCALE_DEVICE void with_result_store(uint8_t* c, DataType type, int bits, const Use& use) {
  using enum DataType;
  const auto store_as = [&]<DataType kType>() {
    use([c](auto... arguments) { store_result_chunk<kType>(c, arguments...); });
  };
  // The FP8 conversion keeps NaN, which word_of_codes() does not without it.
  if (visit_type<BFLOAT16, HALF, FLOAT>(type, store_as) ||
      (kConvertsFp8 && visit_type<FP8_E4M3>(type, store_as)))
    return;
  use([&](int64_t first, int64_t step, bool, int count, const Chunk& values) {
    store_any_chunk({c, type, 0, first, {step, 1}}, bits, min(count, kChunk), values);
  });
}

}  // namespace blockscale::cuda
