// The epilogue inside a matmul kernel, where a thread has two columns of a few rows. The problem
// has at most one batch axis, and its scale and bias are the same for all rows.
#pragma once

#include "engines/cuda/kernels/block_codes.cuh"
#include "problem/epilogue.hpp"

namespace blockscale::cuda {

// Where a thread's pairs lie among the results.
struct Spot {
  int batch;
  int row;
  int rows;                    // From there to the end.
  std::array<int, 2> columns;  // With a gate, the same twice.
  int count;                   // How many of the two there are. It may be any number.
};

BLOCKSCALE_DEVICE int bytes_of_each(const View& view) {
  return view.type == DataType::FLOAT ? 4 : 2;
}

BLOCKSCALE_DEVICE float wide_float(DataType type, uint32_t code) {
  if (type == DataType::HALF) return value_of<DataType::HALF>(code);
  return float_of(type == DataType::FLOAT ? code : code << 16);
}

BLOCKSCALE_DEVICE const uint8_t* operand_at(const View& view, int rank, int batch, int64_t column) {
  return view.base + ((rank == 2 ? 0 : batch * view.stride[0]) +
                      column * (rank == 2 ? view.stride[1] : view.stride[2])) *
                         bytes_of_each(view);
}

BLOCKSCALE_DEVICE int64_t row_bytes_of(const View& view, int rank) {
  return (rank == 2 ? view.stride[0] : view.stride[1]) * bytes_of_each(view);
}

// For the whole warp, whose columns start at `spot` and fill a sector.
BLOCKSCALE_DEVICE void prefetch_operands(const Epilogue& epilogue, int rank, const Spot& spot) {
  if (spot.count <= 0) return;
  for (const View* view : {&epilogue.scale, &epilogue.bias}) {
    if (view->base != nullptr) {
      prefetch_to_l2(operand_at(*view, rank, spot.batch,
                                epilogue.sum_column(spot.columns[0], lane_index() % 2)));
    }
  }
  if (epilogue.last.base == nullptr) return;
  const uint8_t* first = operand_at(epilogue.last, rank, spot.batch, spot.columns[0]);
#pragma unroll 1
  for (int row = 0; row < spot.rows; row += 32) {
    prefetch_to_l2(first + (spot.row + min(row + lane_index(), spot.rows - 1)) *
                               row_bytes_of(epilogue.last, rank));
  }
}

// The scale and the bias of a thread's two sums. They stay as stored, so that nothing waits for
// their loads.
struct ColumnTerms {
  std::array<uint32_t, 2> scale;
  std::array<uint32_t, 2> bias;
};

BLOCKSCALE_DEVICE ColumnTerms load_terms(const Epilogue& epilogue, int rank, const Spot& spot) {
  const auto load = [&](const View& view) {
    std::array<uint32_t, 2> codes{};
    if (view.base == nullptr) return codes;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const uint8_t* at =
          operand_at(view, rank, spot.batch, epilogue.sum_column(spot.columns[side], side));
      if (side < spot.count) {
        codes[side] = view.type == DataType::FLOAT
                          ? load_global(reinterpret_cast<const uint32_t*>(at))
                          : load_global(reinterpret_cast<const uint16_t*>(at));
      }
    }
    return codes;
  };
  return {load(epilogue.scale), load(epilogue.bias)};
}

// What is worked out from it stays inside a loop, where it takes no registers from the sums.
template <class Integer>
BLOCKSCALE_DEVICE Integer unhoisted(Integer value) {
  if constexpr (sizeof value == 8) {  // NOLINT(bugprone-branch-clone)
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// Branches cost more than arithmetic here, so callers pass all the sums that they have at once.
template <size_t kCount>
BLOCKSCALE_DEVICE void apply_terms_and_activate(const Epilogue& epilogue, const ColumnTerms& terms,
                                                std::array<SumPair, kCount>& pairs) {
  const auto value = [](const View& view, uint32_t code) {
    return view.base == nullptr ? view.constant : wide_float(view.type, code);
  };
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float scale = value(epilogue.scale, terms.scale[side]);
    const float bias = value(epilogue.bias, terms.bias[side]);
#pragma unroll
    for (SumPair& pair : pairs) pair[side] = fmaf(pair[side], scale, bias);
  }
  activate(epilogue, pairs);
}

// For any last operand. row_of(index) is how far that pair lies below the spot. It is compiled for
// a few pairs only, and the others move up to their places.
template <size_t kCount, class RowOf>
BLOCKSCALE_DEVICE void apply_last(const Epilogue& epilogue, int rank, Spot spot,
                                  std::array<SumPair, kCount>& pairs, const RowOf& row_of) {
  constexpr int kFew = kCount == 8 || kCount >= 64 ? 8 : std::gcd(kCount, 4);
  const View& last = epilogue.last;
  if (!last.is_present()) return;
  const int sides = last.base == nullptr ? 0 : min(spot.count, epilogue.is_gated() ? 1 : 2);
#pragma unroll 1
  for (int done = 0; done < int{kCount}; done += kFew) {
    const auto pitch = unhoisted(static_cast<int>(row_bytes_of(last, rank)));
    std::array<std::array<uint32_t, 2>, kFew> codes;
    codes.fill({bits_of(last.constant), bits_of(last.constant)});
    const auto load = [&]<class Code>() {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const uint8_t* first = operand_at(last, rank, spot.batch, unhoisted(spot.columns[side])) +
                               int64_t{spot.row} * pitch;
#pragma unroll
        for (int at = 0; at < kFew; ++at) {
          if (side < sides && row_of(at) < spot.rows)
            codes[at][side] =
                load_global(reinterpret_cast<const Code*>(first + int64_t{row_of(at)} * pitch));
        }
      }
    };
    last.type == DataType::FLOAT ? load.template operator()<uint32_t>()
                                 : load.template operator()<uint16_t>();
    const std::array<SumPair, kCount> old = pairs;
#pragma unroll
    for (int at = 0; at < int{kCount}; ++at) pairs[at] = old[(at + kFew) % kCount];
#pragma unroll
    for (int at = 0; at < 2 * kFew; ++at) {
      float& result = pairs[kCount - kFew + at / 2][at % 2];
      result = epilogue.with_last(result, wide_float(last.type, codes[at / 2][at % 2]));
    }
    spot.row += row_of(kFew);
    spot.rows -= row_of(kFew);
  }
}

// A word of the last operand, to two results.
BLOCKSCALE_DEVICE void add_last_word(const Epilogue& epilogue, uint32_t word, float& first,
                                     float& second) {
  const bool is_half = epilogue.last.type == DataType::HALF;
  first += is_half ? value_of<DataType::HALF>(word) : float_of(word << 16);
  second += is_half ? value_of<DataType::HALF>(word >> 16) : float_of(word & 0xffff0000U);
}

// The tensor cores leave two of every 8 rows with a thread, in fours: two rows of each column.
struct AccumulatorRows {
  BLOCKSCALE_DEVICE int operator()(int index) const { return index / 2 * 8 + index % 2; }
};

template <size_t kCount>
BLOCKSCALE_DEVICE float& accumulator(std::array<SumPair, kCount>& pairs, int index) {
  return pairs[index / 4 * 2 + index % 2][index / 2 % 2];
}

// Calls use.operator()<index>(), for loops that stay rolled though they take registers in turn.
template <int kCount, int kFirst = 0, class Use>
BLOCKSCALE_DEVICE void with_index(int index, const Use& use) {
  if constexpr (kCount == 1) {
    asm volatile("");  // Keeps the branches.
    use.template operator()<kFirst>();
  } else if (index < kFirst + kCount / 2) {
    with_index<kCount / 2, kFirst>(index, use);
  } else {
    with_index<kCount - kCount / 2, kFirst + kCount / 2>(index, use);
  }
}

}  // namespace blockscale::cuda
