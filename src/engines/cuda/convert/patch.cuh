// A thread's patch: where it lies, and how it moves between memory and registers.
#pragma once

#include "engines/cuda/convert/launchers.hpp"
#include "engines/cuda/kernels/block_codes.cuh"

namespace blockscale::cuda::convert {

template <bool kIsAlong, PatchSize kSize>
class Patch {
 public:
  static constexpr int kPieces = kSize.pieces;
  static constexpr int kRun = kSize.run;
  using Values = std::array<std::array<float, kRun>, kPieces>;

  BLOCKSCALE_DEVICE explicit Patch(const Job& job) : job_(job) {
    uint32_t line = blockIdx.z * gridDim.y + blockIdx.y;
    if (line >= job.lines) {
      batch_ = line / job.lines;
      line -= batch_ * job.lines;
    }
    if constexpr (kIsAlong) {
      row_ = line * blockDim.y + threadIdx.y;
      run_ = blockIdx.x * kPieces * blockDim.x + threadIdx.x;
    } else {
      row_ = (blockIdx.x * blockDim.y + threadIdx.y) * kPieces;
      run_ = (line * blockDim.z + threadIdx.z) * blockDim.x + threadIdx.x;
    }
    const auto rows = static_cast<int>(job.shape.dims[1] - row_);
    const auto runs = static_cast<int>(job.runs - run_);
    const bool is_inside = (kIsAlong ? rows : runs) > 0 && int64_t{batch_} < job.shape.dims[0];
    room_ = is_inside ? (kIsAlong ? runs : rows) : 0;
  }

  BLOCKSCALE_DEVICE bool has(int piece) const {
    return (kIsAlong ? piece * static_cast<int>(blockDim.x) : piece) < room_;
  }

  BLOCKSCALE_DEVICE int64_t scale_offset(int piece) const {
    return offset(job_.scale, row(piece) >> job_.row_shift) +
           (run(piece) >> job_.run_shift) * job_.scale.stride[2];
  }

  BLOCKSCALE_DEVICE float* global_at(int piece) const {
    return reinterpret_cast<float*>(job_.global.base) + offset(job_.global, row(piece));
  }
  BLOCKSCALE_DEVICE float global(int piece) const {
    const int first = kIsAlong ? 0 : piece;
    return job_.global.base == nullptr || !has(first) ? job_.global.constant : *global_at(first);
  }

  // Pieces that the patch lacks are zero.
  BLOCKSCALE_DEVICE Values load_values() const {
    Values values{};
    const View& from = job_.values;
    with_value_type(from.type, [&]<DataType kType>() {
      if (moves_in_lines()) return load<kType, kIsAlong>(from, values);
      using Word = std::conditional_t<kType == DataType::FLOAT, uint32_t, uint16_t>;
      for_each_value<Word>(from, values,
                           [](const Word* at, float& value) { value = value_of<kType>(*at); });
    });
    return values;
  }

  BLOCKSCALE_DEVICE void store_values(Values& values) const {
    const View& to = job_.values;
    with_value_type(to.type, [&]<DataType kType>() {
      constexpr int kBits = type_info(kType).bits;
      if (moves_in_lines()) {
        store<kBits, kIsAlong>(to, values, [](const auto& line) { return rounded<kType>(line); });
        return;
      }
      using Word = std::conditional_t<kBits == 32, uint32_t, uint16_t>;
      for_each_value<Word>(to, values, [](Word* at, float value) {
        *at = static_cast<Word>(rounded<kType>(std::array{value, value}).units[0]);
      });
    });
  }

  // A line is a piece, or with kInPieces off, one column of all pieces. It must be aligned.
  template <DataType kType, bool kInPieces>
  BLOCKSCALE_DEVICE void load(const View& from, Values& values) const {
    constexpr int kCount = kInPieces ? kRun : kPieces;
    using Packed = PackedChunk<type_info(kType).bits, kCount>;
    std::array<Packed, kInPieces ? kPieces : kRun> lines{};
    for_each_line<Packed, kInPieces>(from, [&](int line, const Packed* at, bool is_real) {
      if (is_real) lines[line] = *at;
    });
#pragma unroll
    for (int at = 0; at < kPieces * kRun; ++at) {
      item<kInPieces>(values, at / kCount, at % kCount) =
          value_of<kType>(lines[at / kCount].code(at % kCount));
    }
  }

  // `pack` turns a line's values into a PackedChunk.
  template <int kBits, bool kInPieces, class Pack>
  BLOCKSCALE_DEVICE void store(const View& to, Values& values, const Pack& pack) const {
    constexpr int kCount = kInPieces ? kRun : kPieces;
    using Packed = PackedChunk<kBits, kCount>;
    for_each_line<Packed, kInPieces>(to, [&](int line, Packed* at, bool is_real) {
      std::array<float, kCount> own;
#pragma unroll
      for (int index = 0; index < kCount; ++index)
        own[index] = item<kInPieces>(values, line, index);
      if constexpr (kBits == 6 && kInPieces && !kIsAlong) {
        const Packed packed = pack(own);
        if (job_.has_whole_quads) return store_by_quads(at, packed.units, is_real);
        if (is_real) *at = packed;
      } else if (is_real) {
        *at = pack(own);
      }
    });
  }

 private:
  BLOCKSCALE_DEVICE uint32_t row(int piece) const { return row_ + (kIsAlong ? 0 : piece); }
  BLOCKSCALE_DEVICE uint32_t run(int piece) const {
    return run_ + (kIsAlong ? piece * blockDim.x : 0);
  }
  BLOCKSCALE_DEVICE int64_t offset(const View& view, uint32_t row) const {
    return batch_ * view.stride[0] + row * view.stride[1];
  }

  BLOCKSCALE_DEVICE bool moves_in_lines() const {
    return job_.has_aligned_values && (kIsAlong || has(kPieces - 1));
  }

  template <bool kInPieces>
  BLOCKSCALE_DEVICE static float& item(Values& values, int line, int index) {
    return kInPieces ? values[line][index] : values[index][line];
  }

  // Four neighbours with three words each store them as three times four, which fills whole
  // sectors.
  BLOCKSCALE_DEVICE static void store_by_quads(void* own_place, const std::array<uint32_t, 3>& own,
                                               bool is_real) {
    const auto next = [&](int at) { return __shfl_down_sync(kWholeWarp, own[at], 1); };
    const std::array six{own[0], own[1], own[2], next(0), next(1), next(2)};
    const unsigned place = threadIdx.x % 4;
    const auto word = [&](int at) {
      return place == 0 ? six[at] : (place == 1 ? six[at + 1] : six[at + 2]);
    };
    if (is_real && place < 3)
      *reinterpret_cast<uint4*>(static_cast<uint32_t*>(own_place) + place) = {word(0), word(1),
                                                                              word(2), word(3)};
  }

  // The same codes as encode() gives.
  template <DataType kType, size_t kCount>
  BLOCKSCALE_DEVICE static auto rounded(const std::array<float, kCount>& values) {
    PackedChunk<type_info(kType).bits, kCount> packed;
#pragma unroll
    for (size_t at = 0; at < packed.units.size(); ++at) {
      if constexpr (kType == DataType::FLOAT) {
        packed.units[at] = encode(type_info(kType), values[at]);
      } else {
        packed.units[at] = round_pair<kType>(values[2 * at], values[2 * at + 1]);
      }
    }
    return packed;
  }

  template <class Packed, bool kInPieces, class Visit>
  BLOCKSCALE_DEVICE void for_each_line(const View& view, const Visit& visit) const {
    constexpr int kBits = 8 * sizeof(Packed) / (kInPieces ? kRun : kPieces);
    const int64_t column = int64_t{run_} * kRun;
    const int64_t start =
        kInPieces ? offset(view, row_) + column : offset(view, 0) + row_ + column * view.stride[2];
    const int64_t step =
        !kInPieces ? view.stride[2] : (kIsAlong ? int64_t{kRun} * blockDim.x : view.stride[1]);
    const auto bytes = [](int64_t count) {
      return kBits % 8 == 0 ? count * (kBits / 8) : first_byte(count, kBits);
    };
    uint8_t* at = view.base + bytes(start);
#pragma unroll
    for (int line = 0; line < (kInPieces ? kPieces : kRun); ++line, at += bytes(step))
      visit(line, reinterpret_cast<Packed*>(at), has(kInPieces ? line : 0));
  }

  template <class Word, class Visit>
  BLOCKSCALE_DEVICE void for_each_value(const View& view, Values& values,
                                        const Visit& visit) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (!has(piece)) break;
      Word* at = reinterpret_cast<Word*>(view.base) + offset(view, row(piece)) +
                 int64_t{run(piece)} * kRun * view.stride[2];
#pragma unroll
      for (int index = 0; index < kRun; ++index, at += view.stride[2])
        visit(at, values[piece][index]);
    }
  }

  const Job& job_;
  uint32_t batch_ = 0;
  uint32_t row_;
  uint32_t run_;
  int room_;  // The runs, or across the rows, from the patch's first to the matrix's end.
};

// Lifts a direction to a compile-time one.
template <class Choose>
Kernel kernel_for(Direction direction, const Choose& choose) {
  using enum Direction;
  if (direction == kAlong) return choose.template operator()<kAlong>();
  return direction == kValuesAcross ? choose.template operator()<kValuesAcross>()
                                    : choose.template operator()<kBothAcross>();
}

}  // namespace blockscale::cuda::convert
