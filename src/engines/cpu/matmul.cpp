// The matmul driver. A task owns a tile of c. It packs a block of b, then streams rows of a past
// it, adding into FP32 sums that it rounds once at the end. If packing meets a value that the
// microkernel's type cannot hold, the task starts again in the next wider type.
#include "engines/cpu/matmul.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "base/parallel.hpp"
#include "blockscale/settings.hpp"
#include "engines/cpu/epilogue.hpp"
#include "engines/cpu/tiling.hpp"
#include "problem/groups.hpp"
#include "problem/widening.hpp"

namespace blockscale::cpu {
namespace {

// Rows of a that are packed at a time; every microkernel's height divides this.
constexpr int kRowChunk = 96;
// A microkernel may touch rows up to a multiple of this.
constexpr int kRowPadding = 32;
// One cache line. It is added to pitches so that rows fall into different cache sets.
constexpr int kLineWords = 16;

// Grows to the largest tile that its thread has met: about 4 MiB over all of a thread's buffers.
template <class Item>
class ThreadBuffer {
 public:
  Item* reserve(int64_t count) {
    if (std::ssize(items_) < count + kLineWords) items_.resize(count + kLineWords);
    const size_t past_line = reinterpret_cast<uintptr_t>(items_.data()) / 4 % kLineWords;
    return items_.data() + (kLineWords - past_line);
  }

 private:
  std::vector<Item> items_;
};

thread_local ThreadBuffer<Word> packed_a;
thread_local ThreadBuffer<Word> packed_b;
thread_local ThreadBuffer<Word> staging;
thread_local std::array<ThreadBuffer<float>, 2> tile_sums;

struct Tile {
  int64_t batch;
  int64_t first_row;
  int rows;
  int64_t first_column;
  int columns;
};

// The FP32 sums of a tile, which its constructor computes.
class TileSums {
 public:
  TileSums(const MatmulProblem& problem, const Kernels& kernels, int block_words, const Tile& tile,
           ThreadBuffer<float>& buffer)
      : problem_(problem),
        kernels_(kernels),
        a_(matrix_at(problem.a, problem.shape, tile.batch)),
        b_(matrix_at(problem.b, problem.shape, tile.batch)),
        bias_(matrix_at(problem.bias, problem.shape, tile.batch).row(0)),
        first_row_(tile.first_row),
        first_column_(tile.first_column),
        rows_(tile.rows),
        columns_(tile.columns),
        block_words_(block_words),
        sums_pitch_(round_up(columns_, kColumnStep) + kLineWords),
        sums_(buffer.reserve(round_up(rows_, kRowPadding) * sums_pitch_)) {
    const bool is_summed =
        (can_use_bf16(problem_, kernels_) && multiply(kernels_.bf16)) || multiply(kernels_.fp32);
    if (!is_summed) {
      multiply_in_fp64();
    } else if (has_late_globals()) {
      apply_late_globals();
    }
    if (problem_.bias.is_present()) add_bias();
  }

  float* row(int index) const { return sums_ + index * sums_pitch_; }

 private:
  bool has_late_globals() const {
    return defers_global(problem_.a, problem_.shape) || defers_global(problem_.b, problem_.shape);
  }

  static int words_of(const PackJob& job) {
    return static_cast<int>(ceil_div(job.depth, job.values_per_word));
  }
  static int64_t pitch_for(int words) {
    return round_up(words, int64_t{2} * kLineWords) + kLineWords;
  }

  static void clear(Word* words, int length, int64_t rows, int64_t pitch) {
    for (int64_t row = 0; length > 0 && row < rows; ++row)
      std::fill_n(words + row * pitch, length, 0);
  }

  // To words[row][k].
  bool pack_a(const PackJob& job, Word* words, int64_t pitch) const {
    if (runs_along_k(problem_.a, problem_.shape)) return kernels_.pack_along_k(job, words, pitch);
    Word* across = staging.reserve(round_up(words_of(job), 4) * kRowChunk);
    const bool fits = kernels_.pack_across_k(job, across, kRowChunk);
    kernels_.transpose(across, kRowChunk, words, pitch, words_of(job), job.rows);
    return fits;
  }

  // To panels[column / width][k][column % width]. Columns past the tile hold leftovers, whose sums
  // are never read.
  bool pack_b(const PackJob& job, int width, Word* panels, int64_t panel_size) const {
    const int words = words_of(job);
    bool fits = true;
    PackJob part = job;
    if (runs_along_k(problem_.b, problem_.shape)) {
      Word* along = staging.reserve(width * pitch_for(words));
      for (int column = 0; column < job.rows; column += width, panels += panel_size) {
        part.first_row = job.first_row + column;
        part.rows = std::min(width, job.rows - column);
        fits &= kernels_.pack_along_k(part, along, pitch_for(words));
        kernels_.transpose(along, pitch_for(words), panels, width, part.rows, words);
      }
      return fits;
    }
    constexpr int kStep = 16;
    Word* across = staging.reserve(kStep * sums_pitch_);
    for (int word = 0; word < words; word += kStep) {
      const int k = word * job.values_per_word;
      part.first_k = job.first_k + k;
      part.depth = std::min(kStep * job.values_per_word, job.depth - k);
      fits &= kernels_.pack_across_k(part, across, sums_pitch_);
      for (int column = 0; column < job.rows; column += width) {
        Word* out = panels + column / width * panel_size + int64_t{word} * width;
        for (int at = 0; at < words_of(part); ++at) {
          std::copy_n(across + at * sums_pitch_ + column, width, out + int64_t{at} * width);
        }
      }
    }
    return fits;
  }

  // Returns false, leaving the sums undefined, if a value does not fit the kernel's type.
  bool multiply(const Microkernel& kernel) {
    // BF16 dot products flush subnormal sums, which late global scales could have made normal.
    const float smallest = kernel.values_per_word > 1 && has_late_globals() ? 0x1p-62F : 0x1p-126F;
    const int64_t block_depth = int64_t{block_words_} * kernel.values_per_word;
    for (int64_t k = 0; k < problem_.k; k += block_depth) {
      const auto depth = static_cast<int>(std::min(block_depth, problem_.k - k));
      const PackJob b_job{b_, first_column_, columns_, k, depth, kernel.values_per_word, smallest};
      const int filled = words_of(b_job);
      const auto words = static_cast<int>(round_up(filled, kernel.word_step));
      const int64_t panel_size = round_up(words, 4) * kernel.columns + kLineWords;
      Word* panels = packed_b.reserve(ceil_div(columns_, kernel.columns) * panel_size);
      if (!pack_b(b_job, kernel.columns, panels, panel_size)) return false;
      clear(panels + int64_t{filled} * kernel.columns, (words - filled) * kernel.columns,
            ceil_div(columns_, kernel.columns), panel_size);

      for (int chunk = 0; chunk < rows_; chunk += kRowChunk) {
        const int rows = std::min(kRowChunk, rows_ - chunk);
        const int64_t pitch = pitch_for(words);
        Word* a = packed_a.reserve(round_up(rows, kRowPadding) * pitch);
        if (!pack_a({a_, first_row_ + chunk, rows, k, depth, kernel.values_per_word, smallest}, a,
                    pitch))
          return false;
        clear(a + filled, words - filled, rows, pitch);
        for (int row = 0; row < rows; row += kernel.rows) {
          const Word* panel = panels;
          for (int column = 0; column < columns_; column += kernel.columns, panel += panel_size) {
            kernel.multiply(rows - row, words, a + row * pitch, pitch, panel,
                            sums_ + (chunk + row) * sums_pitch_ + column, sums_pitch_, k > 0);
          }
        }
      }
    }
    return true;
  }

  void apply_late_globals() {
    std::array<float, kSpanLength> of_columns;
    for (int column = 0; column < columns_; ++column) {
      of_columns[column] = late_global(b_.global, first_column_ + column);
    }
    for (int row = 0; row < rows_; ++row) {
      const float of_row = late_global(a_.global, first_row_ + row);
      float* sums = sums_ + row * sums_pitch_;
      for (int column = 0; column < columns_; ++column) sums[column] *= of_row * of_columns[column];
    }
  }

  void add_bias() {
    std::array<float, kSpanLength> bias;
    kernels_.load(bias_, first_column_, columns_, bias.data());
    for (int row = 0; row < rows_; ++row) {
      float* sums = sums_ + row * sums_pitch_;
      for (int column = 0; column < columns_; ++column) sums[column] += bias[column];
    }
  }

  // Real values for any scales: values[i * step] for i below `count`.
  void load_real(const OperandMatrix& operand, int64_t row, int64_t k, int count, double* values,
                 int64_t step) const {
    std::array<std::array<float, kSpanLength>, 3> factors;
    kernels_.load(operand.data.row(row), k, count, factors[0].data());
    kernels_.load(operand.scale.row(row), k, count, factors[1].data());
    kernels_.load(operand.global.row(row), k, count, factors[2].data());
    for (int i = 0; i < count; ++i)
      values[i * step] = static_cast<double>(factors[0][i]) * factors[1][i] * factors[2][i];
  }

  void multiply_in_fp64() {
    constexpr int kDepth = 64;
    const int64_t width = columns_;
    std::vector<double> sums(rows_ * width);
    std::vector<double> b(kDepth * width);
    std::array<double, kDepth> a;
    for (int64_t k = 0; k < problem_.k; k += kDepth) {
      const auto depth = static_cast<int>(std::min<int64_t>(kDepth, problem_.k - k));
      for (int column = 0; column < width; ++column)
        load_real(b_, first_column_ + column, k, depth, &b[column], width);
      for (int row = 0; row < rows_; ++row) {
        load_real(a_, first_row_ + row, k, depth, a.data(), 1);
        for (int at = 0; at < depth; ++at) {
          for (int column = 0; column < width; ++column)
            sums[row * width + column] += a[at] * b[at * width + column];
        }
      }
    }
    for (int row = 0; row < rows_; ++row) {
      std::transform(&sums[row * width], &sums[row * width] + width, sums_ + row * sums_pitch_,
                     [](double sum) { return static_cast<float>(sum); });
    }
  }

  const MatmulProblem& problem_;
  const Kernels& kernels_;
  OperandMatrix a_;
  OperandMatrix b_;
  Line bias_;
  int64_t first_row_;
  int64_t first_column_;
  int rows_;
  int columns_;
  int block_words_;
  int64_t sums_pitch_;
  float* sums_;
};

// With a gate, the tile's columns count both sides of its results.
void run_tile(const MatmulProblem& problem, const Kernels& kernels, const Tiling& tiling,
              int64_t batch, int64_t first_row, int64_t end_row, int64_t first_column) {
  const Epilogue& epilogue = problem.epilogue;
  Tile tile{batch, first_row, static_cast<int>(std::min<int64_t>(tiling.rows, end_row - first_row)),
            first_column,
            static_cast<int>(std::min<int64_t>(tiling.columns, problem.n() - first_column))};
  const int64_t first = epilogue.results(first_column);
  const auto count = static_cast<int>(epilogue.results(tile.columns));
  std::optional<TileSums> second_half;
  if (epilogue.pairs_halves()) {
    tile.first_column = epilogue.sum_column(first, 1);
    tile.columns = count;
    second_half.emplace(problem, kernels, tiling.words, tile, tile_sums[1]);
    tile.first_column = first;
  }
  const TileSums sums(problem, kernels, tiling.words, tile, tile_sums[0]);
  std::array<float, kSpanLength> odd;
  for (int row = 0; row < tile.rows; ++row) {
    float* values = sums.row(row);
    for (ptrdiff_t at = 0; epilogue.gate_step == 2 && at < count; ++at) {
      odd[at] = values[2 * at + 1];
      values[at] = values[2 * at];
    }
    finish_span(problem, kernels, {batch, first_row + row, first, count},
                {values, second_half ? second_half->row(row) : odd.data()});
  }
}

// Each group is tiled for its own rows, and the tasks of all groups share the threads.
void run_groups(const MatmulProblem& problem, const Kernels& kernels) {
  const std::vector<int64_t> bounds = checked_group_bounds(problem);
  const int64_t groups = problem.shape.batches();
  int64_t busy_groups = 0;
  for (int64_t group = 0; group < groups; ++group) busy_groups += bounds[group + 1] > bounds[group];
  std::vector<Tiling> tilings(groups);
  std::vector<int64_t> first_tasks(groups + 1);
  for (int64_t group = 0; group < groups; ++group) {
    first_tasks[group + 1] = first_tasks[group];
    const int64_t rows = bounds[group + 1] - bounds[group];
    if (rows == 0) continue;
    const Tiling& tiling = tilings[group] =
        choose_tiling(busy_groups, rows, problem.n(), problem.k, get_num_threads());
    first_tasks[group + 1] += ceil_div(rows, tiling.rows) * ceil_div(problem.n(), tiling.columns);
  }
  parallel_for(first_tasks.back(), [&](int64_t task) {
    const int64_t group = std::ranges::upper_bound(first_tasks, task) - first_tasks.begin() - 1;
    const Tiling& tiling = tilings[group];
    const int64_t across = ceil_div(problem.n(), tiling.columns);
    task -= first_tasks[group];
    run_tile(problem, kernels, tiling, group, bounds[group] + task / across * tiling.rows,
             bounds[group + 1], task % across * tiling.columns);
  });
  const int64_t results = problem.epilogue.results(problem.n());
  for (int64_t row = bounds.back(); row < problem.m(); ++row) {
    for (int64_t first = 0; first < results; first += kSpanLength) {
      std::array<std::array<float, kSpanLength>, 2> zeros{};
      finish_span(problem, kernels,
                  {0, row, first, std::min<int64_t>(kSpanLength, results - first)},
                  {zeros[0].data(), zeros[1].data()});
    }
  }
}

}  // namespace

bool can_use_bf16(const MatmulProblem& problem, const Kernels& kernels) {
  return kernels.bf16.multiply != nullptr &&
         significant_bits(problem.a, problem.shape) <= kBfloat16Bits &&
         significant_bits(problem.b, problem.shape) <= kBfloat16Bits;
}

void run(const MatmulProblem& problem, const Kernels& kernels) {
  if (problem.is_grouped()) {
    run_groups(problem, kernels);
    return;
  }
  const int64_t batches = problem.shape.batches();
  const Tiling tiling =
      choose_tiling(batches, problem.m(), problem.n(), problem.k, get_num_threads());
  const int64_t down = ceil_div(problem.m(), tiling.rows);
  const int64_t across = ceil_div(problem.n(), tiling.columns);
  parallel_for(batches * down * across, [&](int64_t task) {
    run_tile(problem, kernels, tiling, task / (down * across), task / across % down * tiling.rows,
             problem.m(), task % across * tiling.columns);
  });
}

}  // namespace blockscale::cpu
