#include "engines/cpu/panel_product.hpp"

#include <algorithm>

#include "engines/cpu/late_scales.hpp"
#include "engines/cpu/tiling.hpp"

namespace blockscale::cpu {
namespace {

// Rows that are packed at a time if they run across K. Every microkernel's height divides this.
constexpr int kRowsAcross = 96;
// A stream's packed rows stay in the second cache.
constexpr int kStreamDepth = 16384;

thread_local ThreadBuffer<Word> strip_buffer;
thread_local ThreadBuffer<Word> panel_buffer;
thread_local ThreadBuffer<Word> staging;

Side part_of(Side side, int64_t first, int64_t count, int64_t first_k, int64_t depth) {
  PackJob& job = side.job;
  job.first_row += first;
  job.rows = std::min(count, job.rows - first);
  job.first_k += first_k;
  job.depth = std::min(depth, job.depth - first_k);
  return side;
}

int rows_of(const Side& side) { return static_cast<int>(side.job.rows); }

int words_of(const Side& side) {
  return words_for(side.job.packing, static_cast<int>(side.job.depth));
}

// Empty for a part past the tile, and unless rows are contiguous.
Lookahead lookahead_for(const Side& side) {
  const PackJob& job = side.job;
  const Matrix& data = job.operand.data;
  if (data.base == nullptr || data.across.stride != 1) return {};
  const int bits = type_info(data.type).bits;
  const uintptr_t first = reinterpret_cast<uintptr_t>(data.base) +
                          first_byte(data.row(job.first_row).offset(job.first_k), bits);
  const int64_t bytes = end_byte(job.depth - 1, bits);
  return {first / 64 * 64, first + bytes, bytes, first_byte(data.down.stride, bits), rows_of(side)};
}

// To words[k][row].
bool pack_across(const Kernels& kernels, const Side& side, Word* words, int64_t pitch) {
  if (!side.is_decoded) return kernels.pack_across_k(job_to_pack(side), words, pitch);
  kernels.decode_across_k(side.job, words, pitch);
  return true;
}

// To words[row][k].
bool pack_rows(const Kernels& kernels, const Side& side, Word* words, int64_t pitch) {
  if (side.runs_along_k) {
    if (!side.is_decoded) return kernels.pack_along_k(job_to_pack(side), words, pitch);
    kernels.decode(job_to_pack(side), words, pitch);
    return true;
  }
  Word* across = staging.reserve(round_up(words_of(side), kPadding) * kRowsAcross);
  const bool fits = pack_across(kernels, side, across, kRowsAcross);
  kernels.transpose(across, kRowsAcross, words, pitch, words_of(side), rows_of(side));
  return fits;
}

// For one strip's depth. Rows past the tile are zero, though their sums are never read: leftovers
// may be subnormal, and Intel's processors multiply those very slowly.
bool pack_panels(const Kernels& kernels, const Side& side, int width, Word* panels,
                 int64_t panel_size) {
  const int words = words_of(side);
  bool fits = true;
  if (side.runs_along_k) {
    Word* along = staging.reserve(width * kStripPitch);
    for (int row = 0; row < side.job.rows; row += width, panels += panel_size) {
      const Side part = part_of(side, row, width, 0, side.job.depth);
      fits &= pack_rows(kernels, part, along, kStripPitch);
      const int64_t read_rows = std::min<int64_t>(width, round_up(part.job.rows, kLineWords));
      for (int64_t past = part.job.rows; past < read_rows; ++past)
        std::fill_n(along + past * kStripPitch, words, 0);
      kernels.transpose(along, kStripPitch, panels, width, rows_of(part), words);
    }
    return fits;
  }
  // One panel needs no copy.
  if (side.job.rows <= width) {
    if (side.job.rows < width) std::fill_n(panels, words * width, 0);
    return pack_across(kernels, side, panels, width);
  }
  constexpr int kDepth = 32;
  const int64_t pitch = round_up(side.job.rows, kPadding) + kLineWords;
  Word* across = staging.reserve(kDepth * pitch);
  for (Word* line = across; line != across + kDepth * pitch; line += pitch)
    std::fill(line + side.job.rows, line + round_up(side.job.rows, width), 0);
  for (int k = 0; k < side.job.depth; k += kDepth) {
    const Side part = part_of(side, 0, side.job.rows, k, kDepth);
    fits &= pack_across(kernels, part, across, pitch);
    for (int row = 0; row < side.job.rows; row += width) {
      Word* out =
          panels + row / width * panel_size + int64_t{words_for(side.job.packing, k)} * width;
      kernels.copy_panel(across + row, pitch, out, width, words_of(part));
    }
  }
  return fits;
}

}  // namespace

bool multiply_panels(const Kernels& kernels, const Microkernel& kernel, const Side& strips,
                     const Side& panels, const Sums& sums) {
  const int columns = rows_of(panels);
  const int64_t depth = panels.job.depth;
  const int width = columns > kernel.lanes ? 2 * kernel.lanes : kernel.lanes;
  const int64_t step = kernel.strip_depth;
  const int64_t block_depth = std::min(panel_depth(kernel, columns, panel_bytes()), depth);
  const int64_t panel_size =
      round_up(words_of(part_of(panels, 0, 1, 0, step)), kPadding) * width + kLineWords;
  const int64_t layer_size = ceil_div(columns, width) * panel_size;  // All panels, for one strip.
  Word* layers = panel_buffer.reserve(ceil_div(block_depth, step) * layer_size);
  const int height = strips.runs_along_k ? kernel.rows : kRowsAcross;
  Word* strip = strip_buffer.reserve(height * kStripPitch);

  for (int64_t block = 0; block < depth; block += block_depth) {
    // Calls visit(where it starts along K, its layer, its words) for each strip's depth.
    const auto all_layers = [&](const auto& visit) {
      Word* layer = layers;
      for (int64_t k = block; k < std::min(depth, block + block_depth);
           k += step, layer += layer_size) {
        const int words = words_of(part_of(panels, 0, 1, k, step));
        if (!visit(k, layer, words, static_cast<int>(round_up(words, kernel.word_step))))
          return false;
      }
      return true;
    };
    const bool panels_fit = all_layers([&](int64_t k, Word* layer, int words, int padded) {
      if (!pack_panels(kernels, part_of(panels, 0, columns, k, step), width, layer, panel_size))
        return false;
      for (Word* panel = layer; panel != layer + layer_size; panel += panel_size) {
        std::fill(panel + int64_t{words} * width, panel + int64_t{padded} * width, 0);
        if (kernel.finish_panel != nullptr) kernel.finish_panel(panel, words, width);
      }
      return true;
    });
    if (!panels_fit) return false;

    for (int first = 0; first < strips.job.rows; first += height) {
      const bool strips_fit = all_layers([&](int64_t k, const Word* layer, int words, int padded) {
        const Side part = part_of(strips, first, height, k, step);
        if (!pack_rows(kernels, part, strip, kStripPitch)) return false;
        for (int64_t row = 0; padded > words && row < part.job.rows; ++row)
          std::fill_n(strip + row * kStripPitch + words, padded - words, 0);
        if (part.job.rows % 2 != 0) std::fill_n(strip + part.job.rows * kStripPitch, padded, 0);
        Lookahead lookahead = lookahead_for(part_of(strips, first + height, height, k, step));
        for (int row = 0; row < part.job.rows; row += kernel.rows) {
          const Products products{std::min(kernel.rows, rows_of(part) - row),
                                  columns,
                                  padded,
                                  strip + row * kStripPitch,
                                  layer,
                                  width,
                                  panel_size,
                                  sums.row(first + row),
                                  sums.pitch,
                                  k > 0};
          if (!strips.defers_scales && !panels.defers_scales) {
            kernel.multiply(products, lookahead);
          } else if (!multiply_with_late_scales(kernels, kernel, products,
                                                part_of(part, row, kernel.rows, 0, step),
                                                part_of(panels, 0, columns, k, step), lookahead)) {
            return false;
          }
        }
        return true;
      });
      if (!strips_fit) return false;
    }
  }
  return true;
}

bool multiply_streamed(const Kernels& kernels, const Microkernel& kernel, const Side& decoded,
                       const Side& packed, const Sums& sums, bool is_turned) {
  for (int64_t k = 0; k < packed.job.depth; k += kStreamDepth) {
    const Side part = part_of(packed, 0, packed.job.rows, k, kStreamDepth);
    const int64_t pitch = round_up(part.job.depth, int64_t{4} * kBlock);
    Word* rows = strip_buffer.reserve(kMostStreamRows * pitch);
    if (part.is_decoded) {
      kernels.decode(part.job, rows, pitch);
    } else if (!kernels.pack_along_k(part.job, rows, pitch)) {
      return false;
    }
    kernel.stream({part_of(decoded, 0, decoded.job.rows, k, kStreamDepth).job, rows_of(part), rows,
                   pitch, panel_buffer.reserve(kMostStreamRows * pitch), sums.first,
                   is_turned ? sums.pitch : 1, is_turned ? 1 : sums.pitch, k > 0});
  }
  return true;
}

}  // namespace blockscale::cpu
