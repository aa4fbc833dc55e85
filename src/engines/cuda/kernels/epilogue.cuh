// The epilogue inside a matmul kernel, where a thread has two columns of a few rows. The problem
// has at most one batch axis.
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

BLOCKSCALE_DEVICE const uint8_t* operand_at(const Epilogue& epilogue, const EpilogueStage& stage,
                                            int rank, const Spot& spot, int side) {
  const View& view = epilogue.operands[stage.input];
  const int64_t column =
      stage.is_before_gate ? epilogue.sum_column(spot.columns[side], side) : spot.columns[side];
  const int64_t element = spot.batch * view.stride[0] + spot.row * view.stride[rank - 2] +
                          column * view.stride[rank - 1];
  return view.base + element * (view.type == DataType::FLOAT ? 4 : 2);
}

// For the whole warp, whose columns start at `spot` and fill a sector.
BLOCKSCALE_DEVICE void prefetch_operands(const Epilogue& epilogue, int rank, Spot spot) {
  spot.row += lane_index();
  spot.rows -= lane_index();
#pragma unroll 1
  for (int at = 0; at < 2 * epilogue.count; ++at) {
    const EpilogueStage& stage = epilogue.stages[at / 2];
    if (stage.input < 0 || (at % 2 == 1 && !stage.is_before_gate)) continue;
    const View& view = epilogue.operands[stage.input];
    const int64_t pitch = view.stride[rank - 2] * (view.type == DataType::FLOAT ? 4 : 2);
    const uint8_t* first = operand_at(epilogue, stage, rank, spot, at % 2);
    const int rows = spot.count <= 0 ? 0 : (pitch == 0 ? min(spot.rows, 1) : spot.rows);
#pragma unroll 1
    for (int row = 0; row < rows; row += 32) prefetch_to_l2(first + row * pitch);
    __syncwarp();
  }
}

// row_of(index) is how far that pair lies below the spot.
template <size_t kCount, class RowOf>
BLOCKSCALE_DEVICE void apply_epilogue(const Epilogue& epilogue, int rank, const Spot& spot,
                                      std::array<SumPair, kCount>& pairs, const RowOf& row_of) {
  apply_epilogue(epilogue, pairs, [&](const EpilogueStage& stage, auto& inputs) {
    const View& view = epilogue.operands[stage.input];
    const int64_t pitch = view.stride[rank - 2];
    // All loads go out before the first use.
    const auto load = [&]<class Word, size_t kRows>(const auto& value_from) {
      std::array<std::array<uint32_t, 2>, kRows> words{};
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const auto* first =
            reinterpret_cast<const Word*>(operand_at(epilogue, stage, rank, spot, side));
        const int rows = side < spot.count && (stage.sides >> side & 1) != 0 ? spot.rows : 0;
#pragma unroll
        for (int at = 0; at < int{kRows}; ++at) {
          if (row_of(at) < rows) words[at][side] = load_global(first + row_of(at) * pitch);
        }
      }
#pragma unroll
      for (size_t at = 0; at < kCount; ++at)
        inputs[at] = {value_from(words[at % kRows][0]), value_from(words[at % kRows][1])};
    };
    const auto load_rows = [&]<size_t kRows>() {
      if (view.type == DataType::FLOAT)
        return load.template operator()<uint32_t, kRows>(
            [](uint32_t word) { return float_of(word); });
      load.template operator()<uint16_t, kRows>([&](uint32_t word) {
        return view.type == DataType::HALF ? value_of<DataType::HALF>(word)
                                           : value_of<DataType::BFLOAT16>(word);
      });
    };
    pitch == 0 ? load_rows.template operator()<1>() : load_rows.template operator()<kCount>();
  });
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

// How the tensor cores leave a thread's rows: two of every 8.
struct AccumulatorRows {
  BLOCKSCALE_DEVICE int operator()(int index) const { return index / 2 * 8 + index % 2; }
};

}  // namespace blockscale::cuda
