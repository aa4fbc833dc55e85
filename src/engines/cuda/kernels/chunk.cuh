// Eight neighbours of a line, to FP32 and back: in one access where memory allows, else one by one.
#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "engines/cuda/driver.hpp"
#include "engines/cuda/kernels/launchers.hpp"
#include "engines/cuda/kernels/ptx.cuh"
#include "problem/widening.hpp"

namespace blockscale::cuda {

using Chunk = std::array<float, kChunk>;
using Codes = std::array<uint32_t, kChunk>;

constexpr int kThreads = 256;

// It moves in the widest units that divide its size.
template <int kBits, size_t kCount = kChunk>
struct alignas(std::gcd(kBits* kCount / 8, 16)) PackedChunk {
  static constexpr int kUnitBits = std::gcd(kBits * kCount, 32);
  using Unit = std::conditional_t<kUnitBits == 32, uint32_t,
                                  std::conditional_t<kUnitBits == 16, uint16_t, uint8_t>>;
  std::array<Unit, kBits * kCount / kUnitBits> units;

  __device__ uint32_t code(int index) const {
    if constexpr (kBits == 32) {
      return units[index];
    } else {
      const int unit = index * kBits / kUnitBits;
      const int shift = index * kBits % kUnitBits;
      uint32_t window = units[unit] >> shift;
      if (shift + kBits > kUnitBits) window |= uint32_t{units[unit + 1]} << (kUnitBits - shift);
      return window & ((1U << kBits) - 1);
    }
  }

  __device__ static PackedChunk of(const std::array<uint32_t, kCount>& codes) {
    PackedChunk chunk{};
#pragma unroll
    for (int index = 0; index < int{kCount}; ++index) {
      const int unit = index * kBits / kUnitBits;
      const int shift = index * kBits % kUnitBits;
      chunk.units[unit] |= static_cast<Unit>(codes[index] << shift);
#pragma unroll
      for (int more = 1; shift + kBits > more * kUnitBits; ++more)
        chunk.units[unit + more] |= static_cast<Unit>(codes[index] >> (more * kUnitBits - shift));
    }
    return chunk;
  }
};

template <class Use>
__device__ __forceinline__ void with_width(int bits, const Use& use) {
  if (bits == 16) {
    use.template operator()<16>();
  } else if (bits == 32) {
    use.template operator()<32>();
  } else if (bits == 8) {
    use.template operator()<8>();
  } else if (bits == 4) {
    use.template operator()<4>();
  } else {
    use.template operator()<6>();
  }
}

// Null unless the chunk is whole, contiguous and aligned.
template <int kBits>
__device__ __forceinline__ PackedChunk<kBits>* packed_at(const Line& line, int64_t start,
                                                         int count) {
  uint8_t* address = line.base + first_byte(start, kBits);
  const bool is_packed = count == kChunk && line.axis.stride == 1 && (start * kBits) % 8 == 0 &&
                         reinterpret_cast<uintptr_t>(address) % alignof(PackedChunk<kBits>) == 0;
  return is_packed ? reinterpret_cast<PackedChunk<kBits>*>(address) : nullptr;
}

// Entries past `count` repeat the last value.
__device__ __forceinline__ Chunk load_chunk(const Line& line, int64_t first, int count) {
  Chunk values;
  const bool is_uniform = line.base == nullptr || line.axis.stride == 0 ||
                          ((line.axis.block | first) & (kChunk - 1)) == 0;
  if (is_uniform) {
    const float value = line.load(first);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = value;
    return values;
  }
  const TypeInfo info = type_info(line.type);
  Codes codes;
  if (line.axis.block == 1) {
    const int64_t start = line.origin + first * line.axis.stride;
    with_width(info.bits, [&]<int kBits>() {
      if (const PackedChunk<kBits>* address = packed_at<kBits>(line, start, count)) {
        const PackedChunk<kBits> packed = *address;
#pragma unroll
        for (int i = 0; i < kChunk; ++i) codes[i] = packed.code(i);
      } else {
#pragma unroll
        for (int i = 0; i < kChunk; ++i)
          codes[i] = load_code(line.base, start + min(i, count - 1) * line.axis.stride, kBits);
      }
    });
  } else {
    // Blocks that do not hold whole chunks. Shifting keeps the rolled loop's array in registers.
#pragma unroll 1
    for (int i = 0; i < kChunk; ++i) {
#pragma unroll
      for (int at = 1; at < kChunk; ++at) codes[at - 1] = i == 0 ? 0 : codes[at];
      codes[kChunk - 1] = load_code(line.base, line.offset(first + min(i, count - 1)), info.bits);
    }
  }
  const auto decode_all = [&](const TypeInfo& type) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = decode(type, codes[i]);
  };
  using enum DataType;
  if (!visit_type<BFLOAT16, FLOAT, HALF, FP8_E4M3, FP4_E2M1>(
          line.type, [&]<DataType kType>() { decode_all(type_info(kType)); })) {
    decode_all(info);
  }
  return values;
}

// Its data, scale or global scale, for loops that stay rolled.
__device__ __forceinline__ const View& view_of(const Operand& operand, int part) {
  return part == 0 ? operand.data : (part == 1 ? operand.scale : operand.global);
}

// Real values, but for the late part of a global scale that is deferred. See checked_product().
__device__ __forceinline__ Chunk widened_chunk(const OperandMatrix& source, bool defers,
                                               int64_t row, int64_t first, int count,
                                               uint32_t& unfit) {
  Chunk values = load_chunk(source.data.row(row), first, count);
#pragma unroll 1
  for (int part = 0; part < (source.global.type == DataType::NOT_SET ? 1 : 2); ++part) {
    const Chunk factors =
        load_chunk((part == 0 ? source.scale : source.global).row(row), first, count);
    const bool splits = part == 1 && defers;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values[i] =
          checked_product(values[i], splits ? split_global(factors[i]).early : factors[i], unfit);
    }
  }
  return values;
}

// With `bits` below 8, the chunk is whole and starts on a byte.
__device__ __forceinline__ void store_chunk(const Line& line, int bits, int64_t first, int count,
                                            const Chunk& values) {
  Codes codes;
  const auto encode_all = [&](const TypeInfo& type) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) codes[i] = encode(type, values[i]);
  };
  using enum DataType;
  if (!visit_type<BFLOAT16, FLOAT, HALF, FP8_E4M3, FP4_E2M1>(
          line.type, [&]<DataType kType>() { encode_all(type_info(kType)); })) {
    encode_all(type_info(line.type));
  }
  const int64_t start = line.origin + first * line.axis.stride;
  with_width(bits, [&]<int kBits>() {
    using Packed = PackedChunk<kBits>;
    if (Packed* address = packed_at<kBits>(line, start, count)) {
      *address = Packed::of(codes);
    } else if constexpr (kBits < 8) {
      const Packed packed = Packed::of(codes);
      constexpr int kUnitBytes = Packed::kUnitBits / 8;
#pragma unroll
      for (int i = 0; i < kBits; ++i) {
        line.base[first_byte(start, kBits) + i] =
            static_cast<uint8_t>(packed.units[i / kUnitBytes] >> (i % kUnitBytes * 8));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < count) store_whole_code(line.base, start + i * line.axis.stride, kBits, codes[i]);
      }
    }
  });
}

// One atomic for all of a warp's threads that share the word, and none if it is already larger. A
// stale word from L1 is only smaller.
__device__ __forceinline__ void raise_maximum(uint32_t* maximum, uint32_t value) {
  if (value <= *maximum) return;
  const unsigned peers = __match_any_sync(__activemask(), reinterpret_cast<uintptr_t>(maximum));
  value = __reduce_max_sync(peers, value);
  if (__ffs(static_cast<int>(peers)) - 1 == lane_index()) atomicMax(maximum, value);
}

// `count` columns of one row, from `first`.
struct Piece {
  int64_t batch;
  int64_t row;
  int64_t first;
  int64_t count;

  __device__ __forceinline__ Line line(const View& view, const Shape& shape) const {
    return matrix_at(view, shape, batch).row(row);
  }
  __device__ __forceinline__ Chunk load(const View& view, const Shape& shape) const {
    return load_chunk(line(view, shape), first, static_cast<int>(count));
  }
  __device__ __forceinline__ void store(const View& view, const Shape& shape, int bits,
                                        const Chunk& values) const {
    store_chunk(line(view, shape), bits, first, static_cast<int>(count), values);
  }
};

// Deals the pieces of a batch of matrices out to threads.
struct PieceGrid {
  int64_t batches;
  int64_t rows;
  int64_t columns;
  int64_t width;
  // Neighbouring threads take neighbouring rows, for inputs that run that way.
  bool rows_first = false;
  int64_t across = ceil_div(columns, width);

  static PieceGrid over(const Shape& shape, int64_t width, const View& input) {
    const int64_t down = std::abs(input.stride[shape.rank - 2]);
    return {shape.batches(), shape.rows(), shape.columns(), width,
            down != 0 && down < std::abs(input.stride[shape.rank - 1])};
  }

  BLOCKSCALE_INLINE int64_t size() const { return batches * rows * across; }

  __device__ __forceinline__ Piece at(int64_t id) const {
    const int64_t inner = rows_first ? rows : across;
    const int64_t outer = rows_first ? across : rows;
    const int64_t line = quotient(id, inner);
    const int64_t batch = batches == 1 ? 0 : quotient(line, outer);
    const int64_t minor = id - line * inner;
    const int64_t major = line - batch * outer;
    const int64_t first = (rows_first ? major : minor) * width;
    return {batch, rows_first ? minor : major, first, std::min(width, columns - first)};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    for (int64_t id = int64_t{blockIdx.x} * kThreads + threadIdx.x; id < size();
         id += int64_t{gridDim.x} * kThreads)
      visit(at(id));
  }
};

// Kernels loop over their work, so a grid that is too small for it is still right.
template <class... Parameters, class... Arguments>
void launch_blocks(void (*kernel)(Parameters...), int64_t blocks, cudaStream_t stream,
                   const Arguments&... arguments) {
  const cudaLaunchConfig_t config{static_cast<unsigned>(std::min<int64_t>(blocks, 1 << 30)),
                                  kThreads, 0, stream};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

// The kernel's first parameter is the grid.
template <class Kernel, class... Arguments>
void launch_pieces(Kernel kernel, const PieceGrid& grid, cudaStream_t stream,
                   const Arguments&... arguments) {
  launch_blocks(kernel, ceil_div(grid.size(), kThreads), stream, grid, arguments...);
}

}  // namespace blockscale::cuda
