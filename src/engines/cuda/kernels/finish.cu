// From parts of FP32 sums in scratch memory to c. A thread takes a chunk of one line.
#include "engines/cuda/kernels/divisor.hpp"
#include "engines/cuda/kernels/result_chunk.cuh"

namespace blockscale::cuda {
namespace {

enum Role : uint8_t { kSums, kResults, kLineFactors, kChunkFactors, kRoles };

struct Strided {
  uint8_t* base;
  int64_t batch_step;
  int64_t pitch;
  int64_t step;
};

// A thread does little, so the host works out all that it can.
struct Finishing {
  int sharer_shift;  // 1 << this many neighbouring threads add up the parts of a chunk.
  int parts;
  int bits;
  DataType type;
  bool is_aligned;
  // Lines are c's columns, and neighbouring threads take neighbouring lines.
  bool is_turned;
  bool has_batch_steps;
  int64_t part_stride;
  int64_t chunks;
  int64_t length;  // Of a line.
  int64_t inner;   // The counts of lines and of a line's chunks, in the order of threads.
  int64_t outer;
  Divisor by_inner;
  Divisor by_outer;
  std::array<Strided, kRoles> strided;
  Shape shape;
  std::array<View, kRoles> views;
};

__device__ __noinline__ std::array<int64_t, kRoles> origins_of_any_batch(const Finishing& job,
                                                                         int64_t batch) {
  std::array<int64_t, kRoles> origins;
#pragma unroll 1
  for (int role = 0; role < kRoles; ++role)
    origins[role] = batch_origin(job.views[role], job.shape, batch);
  return origins;
}

__global__ void __launch_bounds__(kThreads, 3) finish(const __grid_constant__ Finishing job) {
  const int sharers = 1 << job.sharer_shift;
  const int sharer = static_cast<int>(threadIdx.x) & (sharers - 1);
  const int64_t id = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> job.sharer_shift;
  admit_next_kernel();
  if (id >= job.chunks) return;
  const int64_t run = job.by_inner.quotient_of(id);
  const int64_t batch = job.by_outer.quotient_of(run);
  const int64_t minor = id - run * job.inner;
  const int64_t major = run - batch * job.outer;
  const int64_t line = job.is_turned ? minor : major;
  const int64_t first = (job.is_turned ? major : minor) * kChunk;
  std::array<int64_t, kRoles> starts{};
  if (!job.has_batch_steps) [[unlikely]]
    starts = origins_of_any_batch(job, batch);
#pragma unroll
  for (int role = 0; role < kRoles; ++role) {
    const Strided& own = job.strided[role];
    starts[role] += batch * own.batch_step + (role == kChunkFactors ? 0 : line * own.pitch) +
                    (role == kLineFactors ? 0 : first * own.step);
  }
  const auto floats = [&](Role role) {
    return reinterpret_cast<const float*>(job.strided[role].base) + starts[role];
  };
  // Scratch matrices are padded to whole chunks both ways.
  const auto chunk_at = [](const float* start) {
    return __builtin_bit_cast(Chunk, *reinterpret_cast<const PackedChunk<32>*>(start));
  };
  wait_for_previous_kernel();

  const float of_line = job.strided[kLineFactors].base == nullptr ? 1 : *floats(kLineFactors);
  Chunk factors;
  factors.fill(1);
  if (job.strided[kChunkFactors].base != nullptr) factors = chunk_at(floats(kChunkFactors));
  Chunk values{};
  if (job.is_turned) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = floats(kSums)[i * job.strided[kSums].step];
  } else {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int part = sharer; part < job.parts; part += kAtOnce * sharers) {
      std::array<Chunk, kAtOnce> loaded{};
#pragma unroll
      for (int at = 0; at < kAtOnce; ++at) {
        const int own = part + at * sharers;
        if (own < job.parts) loaded[at] = chunk_at(floats(kSums) + own * job.part_stride);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kChunk; ++i)
        values[i % kChunk] += loaded[i / kChunk][i % kChunk];
    }
  }
  const uint32_t lanes = kWholeWarp >> (32 - sharers) << (lane_index() - sharer);
#pragma unroll 1
  for (int distance = 1; distance < sharers; distance *= 2) {
#pragma unroll
    for (float& value : values) value += __shfl_xor_sync(lanes, value, distance);
  }
  if (sharer != 0) return;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] *= of_line * factors[i];
  const Strided& c = job.strided[kResults];
  const auto count = static_cast<int>(std::min(job.length - first, int64_t{kChunk}));
  with_result_store(c.base, job.type, job.bits, [&](const auto& store) {
    store(starts[kResults], c.step, job.is_aligned, count, values);
  });
}

}  // namespace

void launch_finish(const FinishJob& job, int bits, const Queue& queue) {
  const Shape& shape = job.shape;
  const int rows = shape.rank - 2;
  // Unaligned results go out one by one, and then neighbouring threads write neighbours.
  const bool is_turned = !job.has_aligned_results && job.parts == 1;
  const int down = is_turned ? rows + 1 : rows;
  const int along = is_turned ? rows : rows + 1;
  const int64_t lines = shape.dims[down];
  const int64_t across = ceil_div(shape.dims[along], kChunk);
  Finishing work{.parts = job.parts,
                 .bits = bits,
                 .type = job.c.type,
                 .is_aligned = job.has_aligned_results,
                 .is_turned = is_turned,
                 .has_batch_steps = shape.rank <= 3,
                 .part_stride = job.part_stride,
                 .chunks = shape.batches() * lines * across,
                 .length = shape.dims[along],
                 .inner = is_turned ? lines : across,
                 .outer = is_turned ? across : lines,
                 .shape = shape,
                 .views = {job.sums, job.c, is_turned ? job.b_late : job.a_late,
                           is_turned ? job.a_late : job.b_late}};
  work.by_inner = Divisor(work.inner);
  work.by_outer = Divisor(work.outer);
  for (int role = 0; role < kRoles; ++role) {
    const View& view = work.views[role];
    // An operand's factors lie along its rows.
    const bool has_factors = role >= kLineFactors;
    work.strided[role] = {view.base, shape.rank == 3 ? view.stride[0] : 0,
                          view.stride[has_factors ? rows : down],
                          view.stride[has_factors ? rows : along]};
  }
  constexpr int64_t kEnoughThreads = 1 << 16;
  while (work.sharer_shift < 5 && 4 << work.sharer_shift < job.parts &&
         work.chunks << work.sharer_shift < kEnoughThreads)
    ++work.sharer_shift;
  const auto blocks = static_cast<unsigned>(ceil_div(work.chunks << work.sharer_shift, kThreads));
  Launch{queue.stream, queue.overlaps, blocks, kThreads}(finish, work);
}

}  // namespace blockscale::cuda
