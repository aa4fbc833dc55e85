// Tokens that the product cannot read where they lie, as dense rows of 16-bit numbers.
#include "engines/cuda/fused/launchers.hpp"
#include "engines/cuda/kernels/block_codes.cuh"

namespace blockscale::cuda::fused {
namespace {

constexpr int kCopyThreads = 128;

// For FP16 or a named format's element in aligned rows, or any operand if kElement is NOT_SET.
template <DataType kElement>
BLOCKSCALE_DEVICE Chunk widened(const OperandMatrix& from, int64_t row, const Line& data,
                                const Line& scales, uint32_t chunk, uint32_t& unfit) {
  if constexpr (kElement == DataType::NOT_SET) {
    return widened_chunk(from, true, row, int64_t{chunk} * kChunk, kChunk, unfit);
  } else if constexpr (kElement == DataType::HALF) {
    return load_values<kChunk>(kElement, data.base, data.origin + int64_t{chunk} * kChunk);
  } else {
    constexpr TypeInfo kInfo = type_info(kElement);
    const auto packed = reinterpret_cast<const PackedChunk<kInfo.bits>*>(
        data.base + first_byte(data.origin, kInfo.bits))[chunk];
    const float scale =
        decode(type_info(DataType::FP8_E8M0),
               scales.base[scales.origin + chunk / (32 / kChunk) * scales.axis.stride]);
    Chunk values;
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      values[i] = checked_product(value_of<kElement>(packed.code(i)), scale, unfit);
    return values;
  }
}

// Quantizes plain, aligned rows into `data` and `scales`, from which suspects are computed again.
template <DataType kElement>
BLOCKSCALE_DEVICE Chunk requantized(DataType type, const uint8_t* plain, uint8_t* data,
                                    uint8_t* scales, ScaleRule rule, uint32_t chunk,
                                    uint32_t& unfit) {
  const auto quantized = quantize_piece<kElement>(
      load_values<kChunk>(type, plain, int64_t{chunk} * kChunk), rule, 0xfU << (lane_index() & ~3));
  quantized.store(data, scales, chunk);
  Chunk values;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    values[i] = checked_product(value_of<kElement>(quantized.codes.code(i)),
                                value_of<DataType::FP8_E8M0>(quantized.scale), unfit);
  }
  return values;
}

// A thread block takes one piece of a row. It is small enough to start beside a product.
template <DataType kElement, bool kQuantizes = false>
__global__ void __maxnreg__(kElement == DataType::NOT_SET ? 128 : 32)
    copy_tokens(const __grid_constant__ Operand source, const __grid_constant__ View plain,
                const __grid_constant__ Tokens tokens) {
  admit_next_kernel();
  const Shape& shape = tokens.shape;
  const uint32_t index = blockIdx.x / tokens.pieces;
  const uint32_t piece = blockIdx.x % tokens.pieces;
  const int64_t batch = quotient(index, shape.rows());
  const int64_t row = index - batch * shape.rows();
  const OperandMatrix from = matrix_at(source, shape, batch);
  auto* to = reinterpret_cast<PackedChunk<16>*>(tokens.rows.base) + index * tokens.pitch / kChunk;
  const auto chunks = static_cast<uint32_t>(shape.columns() / kChunk);
  const Line data = from.data.row(row);
  const Line scales = from.scale.row(row);
  const auto start_of = [](const Line& line) {
    return line.base + first_byte(line.origin, type_info(line.type).bits);
  };
  const uint8_t* plain_row = nullptr;
  std::array<uint8_t*, 2> quantized_row{};
  if constexpr (kQuantizes) {
    plain_row = start_of(matrix_at(plain, shape, batch).row(row));
    quantized_row = {start_of(data), start_of(scales)};
  }
  wait_for_previous_kernel();
  uint32_t unfit = 0;
#pragma unroll 1
  for (uint32_t at = piece * kCopyThreads + threadIdx.x; at < chunks;
       at += tokens.pieces * kCopyThreads) {
    Chunk values;
    if constexpr (kQuantizes) {
      values = requantized<kElement>(plain.type, plain_row, quantized_row[0], quantized_row[1],
                                     tokens.rule, at, unfit);
    } else {
      values = widened<kElement>(from, row, data, scales, at, unfit);
    }
    const bool is_half = kElement == DataType::HALF ||
                         (kElement == DataType::NOT_SET && tokens.rows.type == DataType::HALF);
    const float factor = power_of_two(tokens.lift);
    PackedChunk<16> numbers;
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      const float low = values[i];
      const float high = values[i + 1];
      numbers.units[i / 2] = is_half ? round_pair<DataType::HALF>(low * factor, high * factor)
                                     : __byte_perm(bits_of(low), bits_of(high), 0x7632);
      if (is_half && fmaxf(fabsf(low), fabsf(high)) * factor > type_info(DataType::HALF).max)
        unfit = 1;
    }
    to[at] = numbers;
  }
  unfit = __syncthreads_or(static_cast<int>(unfit));
  if (threadIdx.x != 0) return;
  tokens.unfit[blockIdx.x] = unfit != 0;
  if (kElement == DataType::NOT_SET && piece == 0 && tokens.late_globals != nullptr)
    tokens.late_globals[index] = late_global(from.global, row);
}

auto* kernel_for(const Tokens& tokens) {
  auto* kernel = tokens.element == DataType::HALF ? copy_tokens<DataType::HALF>
                                                  : copy_tokens<DataType::NOT_SET>;
  visit_element_type(tokens.element, [&]<DataType kElement>() {
    kernel = tokens.quantizes ? copy_tokens<kElement, true> : copy_tokens<kElement>;
  });
  return kernel;
}

}  // namespace

void prepare_token_copy(const Tokens& tokens) { prefer_shared_memory(kernel_for(tokens)); }

void launch_token_copy(const MatmulProblem& problem, const Tokens& tokens, const Queue& queue) {
  Launch{queue.stream, queue.overlaps,
         static_cast<unsigned>(tokens.shape.batches() * tokens.shape.rows() * tokens.pieces),
         kCopyThreads}(kernel_for(tokens), problem.a, problem.a_source.values, tokens);
}

}  // namespace blockscale::cuda::fused
