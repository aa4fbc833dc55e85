// Operands to BF16, noting the rows that BF16 cannot hold. One kernel takes anything; another takes
// the named formats in aligned memory, at the memory's speed.
#include "engines/cuda/kernels/chunk.cuh"
#include "problem/widening.hpp"

namespace blockscale::cuda {
namespace {

// One batch of the job, turned so that its rows run the way memory does.
struct Sheet {
  OperandMatrix source;
  Matrix widened;
  Matrix unfit;

  __device__ __forceinline__ Sheet(const WidenJob& job, int64_t batch, bool along_k)
      : source(matrix_at(job.source, job.shape, batch)),
        widened(matrix_at(job.widened, job.shape, batch)),
        unfit(matrix_at(job.unfit.tiles, job.shape, batch)) {
    if (along_k) return;
    source = source.transposed();
    widened = widened.transposed();
    unfit = unfit.transposed();
  }

  // Drops the low 16 bits of each value.
  __device__ __forceinline__ void store(int64_t row, int64_t first, const Chunk& values,
                                        int64_t offset = 0) const {
    const auto pair = [&](int i) {
      return __byte_perm(bits_of(values[i]), bits_of(values[i + 1]), 0x7632);
    };
    const int64_t element = widened.origin + row * widened.down.stride + first + offset;
    *reinterpret_cast<uint4*>(widened.base + 2 * element) = {pair(0), pair(2), pair(4), pair(6)};
  }

  __device__ __forceinline__ void mark_unfit(const WidenJob& job, int64_t row,
                                             int64_t first) const {
    unfit.base[unfit.row(row).offset(first)] = 1;
    *job.unfit.any = 1;
  }
};

__global__ void __launch_bounds__(kThreads)
    widen_any(PieceGrid grid, const __grid_constant__ WidenJob job) {
  grid.for_each([&](const Piece& piece) {
    const Sheet sheet(job, piece.batch, job.along_k);
    const bool is_padding = !job.along_k && piece.row >= job.shape.columns();
    const int count = is_padding ? 0 : static_cast<int>(piece.count);
    Chunk values{};
    uint32_t unfit = 0;
    if (!is_padding) {
      values = widened_chunk(sheet.source, defers_global(job.source, job.shape), piece.row,
                             piece.first, count, unfit);
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = i < count ? values[i] : 0;
    for (int term = 0; term < job.terms; ++term) {
      sheet.store(piece.row, piece.first, values, term * job.term_stride);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] -= float_of(bits_of(values[i]) & 0xffff0000U);
    }
    // Near the bottom of the range the last term is subnormal, and can lose bits.
#pragma unroll
    for (int i = 0; i < kChunk; ++i) unfit |= static_cast<uint32_t>(fabsf(values[i]) > 0);
    if (unfit != 0) sheet.mark_unfit(job, piece.row, piece.first);
  });
}

// Rows that a thread of the fast kernel takes. Across K they share their scales, which may be
// scattered, so there it takes a whole block of them.
constexpr int kRowsInFlight = 4;
constexpr int kRowsAcrossK = 16;

// Any element times a factor within these is normal and finite.
__device__ __forceinline__ bool is_safe_factor(float factor) {
  return magnitude_bits(factor) - bits_of(0x1p-100F) <= bits_of(0x1p100F) - bits_of(0x1p-100F);
}

__device__ __forceinline__ float decode_scale(DataType type, uint32_t code) {
  return type == DataType::FP8_E8M0 ? decode(type_info(DataType::FP8_E8M0), code)
                                    : decode(type_info(DataType::FP8_E4M3), code);
}

// The scale of a place times the early part of its global scale.
__device__ __forceinline__ float factor_at(const Sheet& sheet, uint32_t code, int64_t row,
                                           int64_t column, uint32_t& unfit) {
  const float scale = decode_scale(sheet.source.scale.type, code);
  const Matrix& global = sheet.source.global;
  if (global.type == DataType::NOT_SET) return scale;
  const int64_t offset = global.origin + row * global.down.stride + column * global.across.stride;
  const float value = global.base == nullptr ? global.constant
                                             : reinterpret_cast<const float*>(global.base)[offset];
  return checked_product(scale, split_global(value).early, unfit);
}

template <DataType kType, bool kAlongK>
__global__ void __launch_bounds__(kThreads)
    widen_format(PieceGrid grid, const __grid_constant__ WidenJob job) {
  constexpr TypeInfo kInfo = type_info(kType);
  constexpr int kRows = kAlongK ? kRowsInFlight : kRowsAcrossK;
  using Packed = PackedChunk<kInfo.bits>;
  grid.for_each([&](const Piece& piece) {
    const Sheet sheet(job, piece.batch, kAlongK);
    const Matrix& data = sheet.source.data;
    const Matrix& scale = sheet.source.scale;
    const int64_t last_row = (kAlongK ? job.shape.rows() : job.shape.columns()) - 1;
    const int64_t first_row = piece.row * kRows;

    // All loads go out before the first use. Rows past the end repeat the last.
    std::array<Packed, kRows> packed;
    std::array<uint32_t, kAlongK ? kRows : kChunk> scale_codes;
    const int64_t scale_column = scale.across.offset(piece.first);
#pragma unroll
    for (int at = 0; at < kRows; ++at) {
      const int64_t row = std::min(first_row + at, last_row);
      packed[at] = *reinterpret_cast<const Packed*>(
          data.base + first_byte(data.origin + row * data.down.stride + piece.first, kInfo.bits));
      if constexpr (kAlongK) scale_codes[at] = scale.base[scale.row(row).origin + scale_column];
    }
    Chunk factors;
    uint32_t unfit = 0;
    bool is_safe = true;
    if constexpr (!kAlongK) {
      const Line scales = scale.row(first_row);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) scale_codes[i] = scale.base[scales.offset(piece.first + i)];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        factors[i] = factor_at(sheet, scale_codes[i], 0, piece.first + i, unfit);
        is_safe &= is_safe_factor(factors[i]);
      }
    }
#pragma unroll
    for (int at = 0; at < kRows; ++at) {
      const int64_t row = first_row + at;
      if (row > last_row) break;
      if constexpr (kAlongK) {
        factors.fill(factor_at(sheet, scale_codes[at], row, 0, unfit));
        is_safe = is_safe_factor(factors[0]);
      }
      Chunk values;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] = decode(kInfo, packed[at].code(i));
      if (!is_safe) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) checked_product(values[i], factors[i], unfit);
      }
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] *= factors[i];
      sheet.store(row, piece.first, values);
    }
    // A thread's rows lie in one tile.
    if (unfit != 0) sheet.mark_unfit(job, first_row, piece.first);
  });
}

bool suits_format_kernel(const WidenJob& job) {
  const auto& [data, scale, global] = job.source;
  const int k_axis = job.shape.rank - 1;
  const int fast_axis = job.along_k ? k_axis : k_axis - 1;
  for (int axis = 0; axis <= k_axis; ++axis) {
    if (axis == fast_axis ? data.stride[axis] != 1 : data.stride[axis] % kChunk != 0) return false;
  }
  return job.terms == 1 && data.alignment >= kChunk && job.shape.dims[fast_axis] % kChunk == 0 &&
         job.shape.dims[k_axis] % kChunk == 0 && scale.base != nullptr &&
         (scale.type == DataType::FP8_E8M0 || scale.type == DataType::FP8_E4M3) &&
         scale.block[k_axis] % (job.along_k ? kChunk : kRowsAcrossK) == 0;
}

}  // namespace

void launch_widen(const WidenJob& job, cudaStream_t stream) {
  const int64_t batches = job.shape.batches();
  const int64_t rows = job.shape.rows();
  const int64_t depth = job.shape.columns();
  const auto launch_format = [&]<DataType kType>() {
    if (job.along_k) {
      launch_pieces(widen_format<kType, true>,
                    {batches, ceil_div(rows, kRowsInFlight), depth, kChunk}, stream, job);
    } else {
      launch_pieces(widen_format<kType, false>,
                    {batches, ceil_div(depth, kRowsAcrossK), rows, kChunk}, stream, job);
    }
  };
  if (suits_format_kernel(job) && visit_element_type(job.source.data.type, launch_format)) return;
  launch_pieces(widen_any,
                job.along_k ? PieceGrid{batches, rows, depth, kChunk}
                            : PieceGrid{batches, round_up(depth, kChunk), rows, kChunk},
                stream, job);
}

}  // namespace blockscale::cuda
