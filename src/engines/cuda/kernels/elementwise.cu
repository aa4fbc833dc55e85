// Kernels in which each output element depends on the inputs at its own index.
#include "engines/cuda/kernels/result_chunk.cuh"
#include "format/scale_rules.hpp"

namespace blockscale::cuda {
namespace {

__global__ void __launch_bounds__(kThreads)
    dequantize(PieceGrid grid, const __grid_constant__ DequantizeProblem p, int bits) {
  grid.for_each([&](const Piece& piece) {
    Chunk values = piece.load(p.x.data, p.shape);
    const Chunk scales = piece.load(p.x.scale, p.shape);
    const Chunk globals = piece.load(p.x.global, p.shape);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = dequantized(values[i], scales[i], globals[i]);
    piece.store(p.y, p.shape, bits, values);
  });
}

__global__ void __launch_bounds__(kThreads)
    pointwise(PieceGrid grid, const __grid_constant__ PointwiseProblem p, int bits) {
  grid.for_each([&](const Piece& piece) {
    Chunk x = piece.load(p.in[0], p.shape);
    const Chunk y = piece.load(p.in[1], p.shape);
    const Chunk z = piece.load(p.in[2], p.shape);
    with_function(p.op, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[i] = function(x[i], y[i], z[i]);
    });
    piece.store(p.out, p.shape, bits, x);
  });
}

// `sharers` neighbouring threads add up the parts of a piece. If the grid's rows come first, it is
// over the transpose of c.
__global__ void __launch_bounds__(kThreads)
    finish(PieceGrid grid, int sharers, int bits, const __grid_constant__ FinishJob job) {
  warm_constants(&job, sizeof job, kThreads);
  const int sharer = static_cast<int>(threadIdx.x) & (sharers - 1);
  const int64_t id = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> (__ffs(sharers) - 1);
  const Piece piece = grid.at(std::min(id, grid.size() - 1));
  const bool is_turned = grid.rows_first;
  const auto origin_in = [&](const View& view) {
    return job.shape.rank <= 3 ? piece.batch * view.stride[0]
                               : batch_origin(view, job.shape, piece.batch);
  };
  const auto start_in = [&](const View& view) {
    const int64_t step = view.stride[job.shape.rank - (is_turned ? 2 : 1)];
    const int64_t pitch = view.stride[job.shape.rank - (is_turned ? 1 : 2)];
    return std::pair(origin_in(view) + piece.row * pitch + piece.first * step, step);
  };
  const auto [of_sums, sums_step] = start_in(job.sums);
  const float* first = reinterpret_cast<const float*>(job.sums.base) + of_sums;
  const auto [of_c, c_step] = start_in(job.c);
  const auto late_of = [&](const View& view, int64_t index) {
    return view.is_present() ? reinterpret_cast<const float*>(view.base) + origin_in(view) +
                                   index * view.stride[job.shape.rank - 2]
                             : nullptr;
  };
  const float* of_line = late_of(is_turned ? job.b_late : job.a_late, piece.row);
  const float* along = late_of(is_turned ? job.a_late : job.b_late, piece.first);
  admit_next_then_wait();
  if (id >= grid.size()) return;
  const float common = of_line == nullptr ? 1 : *of_line;
  PackedChunk<32> own;
  own.units.fill(bits_of(1.F));
  if (along != nullptr) own = *reinterpret_cast<const PackedChunk<32>*>(along);
  // Scratch matrices are padded to whole chunks both ways.
  Chunk values{};
  if (is_turned) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = first[i * sums_step];
  } else {
#pragma unroll 4
    for (int part = sharer; part < job.parts; part += sharers) {
      const auto chunk = *reinterpret_cast<const PackedChunk<32>*>(first + part * job.part_stride);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] += float_of(chunk.units[i]);
    }
  }
  const uint32_t lanes = kWholeWarp >> (32 - sharers) << (lane_index() - sharer);
  for (int distance = 1; distance < sharers; distance *= 2) {
#pragma unroll
    for (float& value : values) value += __shfl_xor_sync(lanes, value, distance);
  }
  if (sharer != 0) return;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] *= common * float_of(own.units[i]);
  with_result_store(job.c.base, job.c.type, bits, [&](const auto& store) {
    store(of_c, c_step, job.has_aligned_results, static_cast<int>(piece.count), values);
  });
}

__global__ void __launch_bounds__(kThreads)
    run_epilogue(PieceGrid grid, const __grid_constant__ MatmulProblem p,
                 const __grid_constant__ View sums) {
  const Epilogue& epilogue = p.epilogue;
  grid.for_each([&](const Piece& piece) {
    const auto load = [&](const Line& line) {
      return load_chunk(line, piece.first, static_cast<int>(piece.count));
    };
    std::array<SumPair, kChunk> pairs{};
#pragma unroll 1
    for (int side = epilogue.is_gated() ? 1 : 0; side >= 0; --side) {
      const auto load_side = [&](const View& view) {
        return load(epilogue.side_of(piece.line(view, p.shape), side));
      };
      const std::array terms{load_side(sums), load_side(epilogue.scale), load_side(epilogue.bias)};
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        pairs[i] = {fmaf(terms[0][i], terms[1][i], terms[2][i]), pairs[i][0]};
    }
    activate(epilogue, pairs);
    Chunk results = load(piece.line(epilogue.last, p.shape));
#pragma unroll
    for (int i = 0; i < kChunk; ++i) results[i] = epilogue.with_last(pairs[i][0], results[i]);
    piece.store(p.c, p.shape, type_info(p.c.type).bits, results);
  });
}

// A thread builds one byte of the output.
__global__ void __launch_bounds__(kThreads)
    pack(PieceGrid grid, const uint8_t* staged, int64_t first, int64_t last, uint8_t* output,
         int bits) {
  grid.for_each([&](const Piece& piece) {
    const int64_t byte = first_byte(first, bits) + piece.first;
    uint32_t mask = 0;
    uint32_t value = 0;
    // Division truncates towards zero, so look one element further each way.
    const int64_t near = byte * 8 / bits;
    for (int64_t element = std::max(first, near - 1); element <= std::min(last, near + 2);
         ++element) {
      const auto shift = static_cast<int>(element * bits - byte * 8);
      if (shift <= -bits || shift >= 8 || staged[element] == kUnwritten) continue;
      mask |= ((1U << bits) - 1) << (shift + 8) >> 8;
      value |= uint32_t{staged[element]} << (shift + 8) >> 8;
    }
    if (mask != 0) output[byte] = static_cast<uint8_t>((output[byte] & ~mask) | value);
  });
}

}  // namespace

void launch(const DequantizeProblem& problem, int bits, cudaStream_t stream) {
  launch_pieces(dequantize, PieceGrid::over(problem.shape, kChunk, problem.x.data), stream, problem,
                bits);
}

void launch(const PointwiseProblem& problem, int bits, cudaStream_t stream) {
  launch_pieces(pointwise, PieceGrid::over(problem.shape, kChunk, problem.in[0]), stream, problem,
                bits);
}

void launch_finish(const FinishJob& job, int bits, const Queue& queue) {
  const Shape& shape = job.shape;
  // Unaligned results go out one by one, and then neighbouring threads write neighbours.
  const PieceGrid grid =
      job.has_aligned_results || job.parts > 1
          ? PieceGrid{shape.batches(), shape.rows(), shape.columns(), kChunk}
          : PieceGrid{shape.batches(), shape.columns(), shape.rows(), kChunk, true};
  constexpr int64_t kEnoughThreads = 1 << 16;
  int sharers = 1;
  while (sharers < 32 && 4 * sharers < job.parts && sharers * grid.size() < kEnoughThreads)
    sharers *= 2;
  Launch{queue.stream, queue.overlaps,
         static_cast<unsigned>(ceil_div(grid.size() * sharers, kThreads)),
         kThreads}(finish, grid, sharers, bits, job);
}

void launch_epilogue(const MatmulProblem& problem, const View& sums, cudaStream_t stream) {
  Shape results = problem.result_shape();
  if (problem.is_grouped()) results.dims[0] = 1;
  launch_pieces(run_epilogue, PieceGrid::over(results, kChunk, sums), stream, problem, sums);
}

void launch_pack(const uint8_t* staged, int64_t first, int64_t last, uint8_t* output, int bits,
                 cudaStream_t stream) {
  const PieceGrid bytes{1, 1, end_byte(last, bits) - first_byte(first, bits), 1};
  launch_pieces(pack, bytes, stream, staged, first, last, output, bits);
}

}  // namespace blockscale::cuda
