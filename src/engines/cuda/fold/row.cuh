// What folding tokens and folding weights share. A thread block takes a row, and a thread a block
// of 32 elements at a time.
#pragma once

#include <algorithm>

#include "engines/cuda/fold/fp8.cuh"
#include "engines/cuda/fold/launchers.hpp"
#include "engines/cuda/fold/proof.hpp"
#include "engines/cuda/kernels/block_codes.cuh"

namespace blockscale::cuda::fold {

constexpr int kMostRowThreads = 256;
// A thread keeps this many blocks in registers, which spreads the cost of a row's reductions.
constexpr int kHeldBlocks = 2;
constexpr int kNanScale = 255;

// A RowSource with its last two axes spelt out, since each warp would otherwise look them up.
struct RowJob : RowSource {
  uint32_t rows = shape.rows();
  int64_t data_pitch = data.stride[shape.rank - 2];
  int64_t scale_pitch = scale.stride[shape.rank - 2];
  int64_t scale_step = scale.stride[shape.rank - 1];
  uint32_t rows_a_scale = std::min<int64_t>(scale.block[shape.rank - 2], rows);
  uint32_t blocks_a_scale = std::min(scale.block[shape.rank - 1], shape.columns()) / kFoldBlock;
};

struct Block {
  Words words;  // As FP8, lifted.
  int scale;
  uint32_t nonzero;  // 0 also past the end of the row.
};

// Placed in an E4M3's fields, a narrower code reads as its value times a power of two.
template <DataType kType>
BLOCKSCALE_DEVICE uint32_t lifted_codes(uint32_t packed) {
  constexpr TypeInfo kInfo = type_info(kType);
  constexpr uint32_t kPair = ((1U << (2 * kInfo.bits)) - 1);
  constexpr uint32_t kOne = ((1U << kInfo.bits) - 1) * 0x00010001U;
  const uint32_t pairs = (packed & kPair) | ((packed << (16 - 2 * kInfo.bits)) & (kPair << 16));
  const uint32_t bytes = (pairs & kOne) | ((pairs << (8 - kInfo.bits)) & (kOne << 8));
  const uint32_t magnitudes = (bytes & every_byte(codec::sign_bit(kInfo) - 1))
                              << (3 - kInfo.mantissa_bits);
  const uint32_t signs = (bytes << (8 - kInfo.bits)) & every_byte(0x80);
  return scale_codes<DataType::FP8_E4M3>(signs | magnitudes,
                                         shift_factor(kInfo.bias - 7 - lift_of(kType)));
}

// A block as it is stored.
template <DataType kType>
struct Packed {
  static constexpr int kBits = type_info(kType).bits;
  struct alignas(kBits == 6 ? 8 : 16) Codes {
    std::array<uint32_t, kBits> words;
  };
  Codes codes;
  int scale;
};

template <DataType kType>
BLOCKSCALE_DEVICE Block unpack(const Packed<kType>& packed) {
  constexpr int kBits = Packed<kType>::kBits;
  Words words;
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    const int word = at * 4 * kBits / 32;
    words[at] = packed.codes.words[word];
    if constexpr (kBits < 8) {
      words[at] = lifted_codes<kType>(__funnelshift_r(
          words[at], packed.codes.words[min(word + 1, kBits - 1)], at * 4 * kBits % 32));
    }
  }
  return {words, packed.scale, count_nonzero(words)};
}

template <DataType kFolded>
BLOCKSCALE_DEVICE Words shifted(Words words, int shift) {
  const uint32_t factor = shift_factor(shift);
#pragma unroll
  for (uint32_t& word : words) word = scale_codes<kFolded>(word, factor);
  return words;
}

// Over the blocks of a row that are not zero.
struct Survey {
  int highest;
  int lowest;
  int typical;
  bool is_empty;
  bool has_nan_scale;
  bool has_infinity;  // Which the fold's conversions would saturate.
};

template <DataType kType, bool kQuantizes = false>
class Row {
 public:
  static constexpr DataType kFolded = folded_type(kType);
  static constexpr int64_t kBlockBytes = kFoldBlock * type_info(kType).bits / 8;

  BLOCKSCALE_DEVICE Row(const RowJob& source, const FoldedRows& folded)
      : source_(source), folded_(folded) {
    uint32_t row = blockIdx.x;
    int64_t data_origin = 0;
    scales_ = source.scale.base;
    index_ = 0;
    if (source.shape.rank > 2) {
      const uint32_t batch = row / source.rows;
      row -= batch * source.rows;
      data_origin = batch_origin(source.data, source.shape, batch);
      scales_ += batch_origin(source.scale, source.shape, batch);
      index_ = static_cast<uint32_t>(batch_origin(folded.first_row, source.shape, batch));
    }
    index_ += row;
    data_ = source.data.base + first_byte(data_origin + row * source.data_pitch,
                                          kQuantizes ? value_bits() : type_info(kType).bits);
    scales_ += (source.rows_a_scale == 1 ? row : row / source.rows_a_scale) * source.scale_pitch;
    follow_previous_kernel();
    if (kQuantizes && number_of(1) < folded.blocks) prefetch_to_l2(values_at(number_of(1)));
    // All loads go out before the first use.
    std::array<Packed<kType>, kHeldBlocks> packed;
#pragma unroll
    for (int at = 0; at < kHeldBlocks; ++at) packed[at] = fetch(number_of(at));
#pragma unroll
    for (int at = 0; at < kHeldBlocks; ++at) held_[at] = unpack(packed[at]);
  }

  BLOCKSCALE_DEVICE int64_t index() const { return index_; }
  BLOCKSCALE_DEVICE const uint8_t* source(int block) const { return data_ + block * kBlockBytes; }

  // Whole warps call visit(number, block). Most rows are short enough to stay in registers.
  template <class Visit>
  BLOCKSCALE_DEVICE void for_each_block(const Visit& visit) const {
    const auto warp_has = [&](int at) { return (number_of(at) & ~31) < folded_.blocks; };
#pragma unroll
    for (int at = 0; at < kHeldBlocks; ++at) {
      if (!warp_has(at)) return;
      visit(number_of(at), held_[at]);
    }
#pragma unroll 1
    for (int at = kHeldBlocks; warp_has(at); ++at)
      visit(number_of(at), unpack(fetch(number_of(at))));
  }

  BLOCKSCALE_DEVICE Survey survey() const {
    // Two maxima, two sums.
    uint32_t highest = 0;
    uint32_t depth = 0;
    uint32_t sum = 0;
    uint32_t count = 0;
    for_each_block([&](int, const Block& block) {
      if (block.scale == kNanScale) highest = kNanScale;
      if (block.nonzero == 0) return;
      highest = max(highest, block.scale);
      depth = max(depth, has_infinity(block) ? 256 : 255 - block.scale);
      sum += block.scale;
      ++count;
    });
    // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory has no initializer.
    __shared__ std::array<uint4, kMostRowThreads / 32> parts;
    const auto reduce = [](const uint4& part) {
      return uint4{__reduce_max_sync(kWholeWarp, part.x), __reduce_max_sync(kWholeWarp, part.y),
                   __reduce_add_sync(kWholeWarp, part.z), __reduce_add_sync(kWholeWarp, part.w)};
    };
    const uint4 mine = reduce({highest, depth, sum, count});
    if (lane() == 0) parts[threadIdx.x / 32] = mine;
    __syncthreads();
    const uint4 all = reduce(lane() < blockDim.x / 32 ? parts[lane()] : uint4{});
    return {static_cast<int>(all.x),
            255 - static_cast<int>(all.y),
            static_cast<int>(
                __fdividef(static_cast<float>(all.z) + 0.5F, static_cast<float>(max(all.w, 1U)))),
            all.w == 0,
            all.x == kNanScale,
            all.y == 256};
  }

  // Adds each entry over the thread block. Lane i of every warp gets the total of entry i.
  template <size_t kCount>
  BLOCKSCALE_DEVICE static uint32_t totals(const std::array<uint32_t, kCount>& entries) {
    // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory has no initializer.
    __shared__ std::array<std::array<uint32_t, 32>, kMostRowThreads / 32> parts;
    uint32_t mine = 0;
#pragma unroll
    for (size_t at = 0; at < kCount; ++at) {
      const uint32_t total = __reduce_add_sync(kWholeWarp, entries[at]);
      mine = lane() == at ? total : mine;
    }
    parts[threadIdx.x / 32][lane()] = mine;
    __syncthreads();
    uint32_t total = 0;
#pragma unroll 2
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) total += parts[warp][lane()];
    return total;
  }

  // Neighbours trade halves, so that each store fills whole sectors.
  BLOCKSCALE_DEVICE void store_words(int number, const Words& words) const {
    const bool is_odd = (number & 1) != 0;
    const auto trade = [&](int at) {
      return __shfl_xor_sync(kWholeWarp, is_odd ? words[at] : words[at + 4], 1);
    };
    const uint4 theirs{trade(0), trade(1), trade(2), trade(3)};
    auto* pair = reinterpret_cast<uint4*>(folded_.codes) +
                 2 * (index() * folded_.blocks + (number & ~1)) + is_odd;
    if ((number & ~1) < folded_.blocks)
      pair[0] = is_odd ? theirs : uint4{words[0], words[1], words[2], words[3]};
    if ((number | 1) < folded_.blocks)
      pair[2] = is_odd ? uint4{words[4], words[5], words[6], words[7]} : theirs;
  }

  BLOCKSCALE_DEVICE void store_kept(int number, bool is_kept) const {
    const uint32_t kept = __ballot_sync(kWholeWarp, is_kept);
    if (lane() == 0) folded_.kept(number / 32)[index_] = kept;
  }

  BLOCKSCALE_DEVICE void store_shift(int number, uint32_t byte) const {
    uint32_t four = byte << (8 * (number % 4));
    four |= __shfl_xor_sync(kWholeWarp, four, 1);
    four |= __shfl_xor_sync(kWholeWarp, four, 2);
    if (number % 4 == 0 && number < folded_.blocks) folded_.shifts(number / 4)[index_] = four;
  }

  BLOCKSCALE_DEVICE static bool is_tame_scale(int scale) {
    return abs(scale - 127 - lift_of(kType)) <= kTameScale;
  }

  BLOCKSCALE_DEVICE void store_info(int scale, bool keeps, bool is_wild, bool is_nan) const {
    if (threadIdx.x != 0) return;
    folded_.row_info()[index_] = scale | kRealRow | (keeps ? kKeepingRow : 0) |
                                 (is_wild ? kWildRow : 0) | (is_nan ? kNanRow : 0);
  }

  BLOCKSCALE_DEVICE static unsigned lane() { return threadIdx.x % 32; }

 private:
  BLOCKSCALE_DEVICE static int number_of(int at) {
    return static_cast<int>(at * blockDim.x + threadIdx.x);
  }

  BLOCKSCALE_DEVICE int value_bits() const {
    return source_.data.type == DataType::FLOAT ? 32 : 16;
  }
  BLOCKSCALE_DEVICE const uint8_t* values_at(int number) const {
    return data_ + int64_t{number} * (kFoldBlock / 8 * value_bits());
  }

  BLOCKSCALE_DEVICE Packed<kType> fetch(int number) const {
    if (number >= folded_.blocks) return {};
    if constexpr (kQuantizes) {
      auto values = load_values<kFoldBlock>(source_.data.type, values_at(number), 0);
      const uint32_t amax = largest_magnitude(values);
      const BlockScale scale = power_of_two_scale(type_info(kType), source_.rule, amax);
      apply_scale(scale, amax, values);
      return {{pack_codes<kType>(values).units}, static_cast<int>(scale.code)};
    }
    const uint32_t place = source_.blocks_a_scale == 1 ? number : number / source_.blocks_a_scale;
    return {*reinterpret_cast<const Packed<kType>::Codes*>(source(number)),
            scales_[place * source_.scale_step]};
  }

  // Or NaN.
  BLOCKSCALE_DEVICE static bool has_infinity(const Block& block) {
    if constexpr (kFolded != DataType::FP8_E5M2) return false;
    uint32_t carries = 0;
#pragma unroll
    for (const uint32_t word : block.words) carries |= (word & every_byte(0x7f)) + every_byte(0x04);
    return (carries & every_byte(0x80)) != 0;
  }

  const RowJob& source_;
  const FoldedRows& folded_;
  const uint8_t* data_;
  const uint8_t* scales_;
  uint32_t index_;
  std::array<Block, kHeldBlocks> held_;
};

// `kernel_for` maps an element type's tag to its kernel.
template <class KernelFor, class... Arguments>
void launch_rows(const KernelFor& kernel_for, cudaStream_t stream, const RowSource& source,
                 const Arguments&... arguments) {
  const int64_t warps = ceil_div(source.shape.columns(), int64_t{32} * kFoldBlock * kHeldBlocks);
  const auto threads = static_cast<int>(std::min<int64_t>(32 * warps, kMostRowThreads));
  using enum DataType;
  visit_type<FP8_E4M3, FP8_E5M2, FP6_E2M3, FP6_E3M2, FP4_E2M1>(
      source.element, [&]<DataType kType>() {
        launch_overlapped(kernel_for(TypeTag<kType>()),
                          source.shape.batches() * source.shape.rows(), threads, 0, stream,
                          RowJob{source}, arguments...);
      });
}

}  // namespace blockscale::cuda::fold
