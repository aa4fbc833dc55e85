// A summing warpgroup: 64 weights, held in registers, times a tile's tokens in shared memory.
#pragma once

#include "engines/cuda/fold/fp8.cuh"
#include "engines/cuda/fold/pipeline.cuh"

namespace blockscale::cuda::fold {

// A product's sums must fit in the registers beside the tile's, so a stage is multiplied part by
// part. A thread has two weights, and two of every 8 tokens.
using TileSums = std::array<Sums, kParts>;

BLOCKSCALE_DEVICE int summing_warp() { return static_cast<int>(threadIdx.x / 32); }
BLOCKSCALE_DEVICE int own_weight(const WeightRows& rows) {
  return summing_warp() * rows.each_warp + static_cast<int>(threadIdx.x % 32 / 4) * rows.each_lane;
}

// The factors of a thread's share of kTokens tokens from `first`, in pairs.
template <int kTokens>
using TokenFactors = std::array<uint32_t, kTokens / 8>;

template <int kTokens>
BLOCKSCALE_DEVICE TokenFactors<kTokens> token_factors(const Notes& notes, int step, int first) {
  const auto* mine =
      reinterpret_cast<const uint4*>(&notes.token_factors[step][first]) + threadIdx.x % 4;
  TokenFactors<kTokens> pairs;
#pragma unroll
  for (size_t at = 0; at < pairs.size(); at += 4) {
    const uint4 four = mine[at];
    pairs[at] = four.x;
    pairs[at + 1] = four.y;
    pairs[at + 2] = four.z;
    pairs[at + 3] = four.w;
  }
  return pairs;
}

// For the sum at this index of a Sums.
BLOCKSCALE_DEVICE int weight_of_sum(int at) { return at / 2 % 2; }

// Four of FP4's magnitudes, lifted, as E4M3 codes.
constexpr uint32_t fp4_magnitudes(uint32_t first) {
  constexpr DataType kFp4 = DataType::FP4_E2M1;
  uint32_t codes = 0;
  for (uint32_t at = 0; at < 4; ++at) {
    codes |= encode(type_info(folded_type(kFp4)),
                    decode(type_info(kFp4), first + at) * power_of_two(lift_of(kFp4)))
             << (8 * at);
  }
  return codes;
}

// Eight FP4 codes of each of a thread's two rows. A byte permute looks four magnitudes up at once.
// They all stay normal, so a shift is one subtraction from each code in the table but zero's.
BLOCKSCALE_DEVICE Fragment decode_fp4(const std::array<uint32_t, 2>& codes,
                                      const std::array<uint32_t, 2>& shifts) {
  static_assert(kShiftUnit == 1 << type_info(DataType::FP8_E4M3).mantissa_bits);
  constexpr uint32_t kLow = fp4_magnitudes(0);
  constexpr uint32_t kHigh = fp4_magnitudes(4);
  Fragment fragment;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const uint32_t low = kLow - shifts[row] * 0x01010100U;
    const uint32_t high = kHigh - every_byte(shifts[row]);
    const uint32_t indices = codes[row] & 0x77777777U;
    const uint32_t even_signs = codes[row] << 4;
    fragment[row] = permute(low, high, indices) |
                    (__byte_perm(even_signs, codes[row], 0x5140) & every_byte(0x80));
    fragment[row + 2] = permute(low, high, indices >> 16) |
                        (__byte_perm(even_signs, codes[row], 0x7362) & every_byte(0x80));
  }
  return fragment;
}

template <DataType kWeights, DataType kTokens, int kWidth>
class Summer {
  static constexpr bool kIsFp4 = kWeights == DataType::FP4_E2M1;
  static constexpr DataType kFolded = folded_type(kWeights);
  using Memory = Shared<type_info(kWeights).bits>;
  using Fragments = std::array<Fragment, kSteps>;

  // What a warp reads of a stage before it folds the weights.
  struct Stored {
    std::array<Fragment, 2> fp4_codes;
    std::array<uint32_t, 2> shifts;
    uint32_t control;  // For FP8, with all of the warp's shifts or'd in.
  };

 public:
  BLOCKSCALE_DEVICE Summer(Memory& shared, const WeightRows& rows)
      : shared_(shared),
        rows_(rows),
        first_tokens_(uniform((shared_address(&shared.tokens) & 0x3ffff) / 16)) {
    const uint32_t row = summing_warp() * rows.each_warp + threadIdx.x % 8 * rows.each_lane +
                         threadIdx.x / 8 % 2 * rows.second;
    const uint32_t swizzle = kIsFp4 ? row / 2 % 4 : row % 8;
    weight_offset_ = row * Memory::kWeightRowBytes + ((threadIdx.x / 16 % 2 ^ swizzle) << 4);
  }

  // Adds up the next work. Its last stage stays held, for its notes, until release().
  BLOCKSCALE_DEVICE void add_work(TileSums& sums) {
    sums = {};
    while (true) {
      wait_for(cursor_);
      uint32_t control = uniform(notes().control);
      const uint32_t exact = control & kExactSteps;
      if (exact != 0) {
        has_extreme_factors() ? add_extreme_steps(exact, sums) : add_exact_steps(exact, sums);
      }
      if (exact != kExactSteps) control = add_folded_stages(sums);
      if ((control & kEndsWork) != 0) return;
      release();
    }
  }

  BLOCKSCALE_DEVICE const Notes& notes() const { return shared_.notes[cursor_.slot]; }

  // The other block's copies write into this block's stage too, so both blocks are told.
  BLOCKSCALE_DEVICE void release() {
    shared_.empty[cursor_.slot].arrive();
    shared_.empty[cursor_.slot].arrive_at_twin(block_in_cluster() ^ 1);
    cursor_ = cursor_.after(1);
  }

 private:
  // 32 bytes of each row: one step of FP8, or two of FP4.
  BLOCKSCALE_DEVICE Fragment load_codes(const Cursor& stage, uint32_t index) const {
    return load_matrices(shared_address(&shared_.weights[stage.slot]) +
                         (weight_offset_ ^ (index << 5)));
  }

  BLOCKSCALE_DEVICE Stored load(const Cursor& stage, int weight) const {
    const auto& notes = shared_.notes[stage.slot];
    Stored stored;
    stored.shifts = {notes.shifts[weight], notes.shifts[weight + rows_.second]};
    const uint32_t control = notes.control;
    if constexpr (kIsFp4) stored.fp4_codes = {load_codes(stage, 0), load_codes(stage, 1)};
    // Rows past the matrix have any bytes for shifts, which must not reach the control bits.
    const uint32_t shifts =
        (stored.shifts[0] | stored.shifts[1]) & every_byte(kShiftToZero * kShiftUnit);
    stored.control = uniform(kIsFp4 ? control : control | shifts);
    return stored;
  }

  BLOCKSCALE_DEVICE void wait_for(const Cursor& stage) const {
    shared_.full[stage.slot].wait(stage.parity);
  }

  BLOCKSCALE_DEVICE void fold(const Cursor& stage, const Stored& stored, Fragments& weights) const {
    const auto shift = [&](int row, int step) {
      return __byte_perm(stored.shifts[row], 0, 0x4440 + step);
    };
    if constexpr (kIsFp4) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Fragment& codes = stored.fp4_codes[step / 2];
        const int first = step % 2 * 2;
        weights[step] =
            decode_fp4({codes[first], codes[first + 1]}, {shift(0, step), shift(1, step)});
      }
    } else {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) weights[step] = load_codes(stage, step);
      // Nearly all FP8 blocks were folded beforehand.
      if (stored.control < kShiftUnit) return;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if ((stored.control >> (8 * step) & kShiftToZero * kShiftUnit) == 0) continue;
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          weights[step][at] = scale_codes<kFolded>(
              weights[step][at], shift_factor(static_cast<int>(shift(at % 2, step) / kShiftUnit)));
        }
      }
    }
  }

  BLOCKSCALE_DEVICE uint64_t tokens_at(const Cursor& stage, int token, int step) const {
    return matrix_descriptor(
        first_tokens_ + stage.slot * (sizeof shared_.tokens[0] / 16) +
        static_cast<uint32_t>(token * (kStageDepth / 16) + step * (kFoldBlock / 16)));
  }

  // A zero that the assembler cannot see through. If it knew that the old sums are dead, it would
  // start the next products in other registers, of which there are none, and spill.
  BLOCKSCALE_DEVICE uint32_t hidden_zero() const { return first_tokens_ >> 31; }

  BLOCKSCALE_DEVICE void start(Sums& product, const Fragments& weights, const Cursor& stage,
                               int part) const {
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      multiply<kFolded, kTokens, kWidth>(product, weights[step],
                                         tokens_at(stage, part * kPartTokens, step),
                                         step == 0 ? hidden_zero() : 1);
    }
    commit_products();
  }

  BLOCKSCALE_DEVICE static void add_when_done(Sums& product, Sums& sums) {
    finish_products(product);
#pragma unroll
    for (int at = 0; at < kWidth / 2; ++at) sums[at] += product[at];
    pin(sums);
  }

  // The usual loop. The other warpgroup's products last just long enough for this one to add its
  // sums and start again, so all else is done while this one's own products are running. It stops
  // at the work's end or before a stage with exact steps, and returns its last stage's control
  // word.
  BLOCKSCALE_DEVICE uint32_t add_folded_stages(TileSums& sums) {
    Sums product{};
    // Through a shuffle, so that it is kept rather than worked out again at each stage.
    const int weight = __shfl_xor_sync(kWholeWarp, own_weight(rows_), 1);
    const Stored first = load(cursor_, weight);
    uint32_t control = first.control;
    // Starts with a stage's first part running, and goes on to that point of the next if it may.
    const auto advance = [&](const Fragments& weights, Fragments& next_weights) {
      const bool ends = (control & kEndsWork) != 0;
      const Cursor next = cursor_.after(ends ? 0 : 1);
      wait_for(next);
      const Stored stored = load(next, weight);
      add_when_done(product, sums[0]);
      start(product, weights, cursor_, 1);
      // The assembler moves nothing across these two branches, which keeps the folding between the
      // products' start and the wait for them.
      if (ends) return false;
      fold(next, stored, next_weights);
#pragma unroll
      for (Fragment& fragment : next_weights) pin(fragment);
      if ((stored.control & kExactSteps) != 0) return false;
      control = stored.control;
      add_when_done(product, sums[1]);
      start(product, next_weights, next, 0);
      release();
      return true;
    };

    Fragments even;
    Fragments odd;
    fold(cursor_, first, even);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if ((control & kExactSteps & 0xffU << (8 * step)) != 0) even[step] = {};
      pin(even[step]);
    }
    start(product, even, cursor_, 0);
    while (advance(even, odd) && advance(odd, even)) {
    }
    add_when_done(product, sums[1]);
    return control;
  }

  // Whether a token's factor times a weight's may lie outside FP32's normal range.
  BLOCKSCALE_DEVICE bool has_extreme_factors() const {
    const auto& reach = notes().reach;
    const auto furthest = [&](int side) {
      return max(int{reach[0][side]}, int{reach[1][side]}) + reach[2][side];
    };
    return uniform(max(furthest(0), furthest(1)) > 125) != 0;
  }

  BLOCKSCALE_DEVICE static int first_step(uint32_t steps) {
    return __ffs(static_cast<int>(steps)) >> 3;
  }

  BLOCKSCALE_DEVICE Fragment unshifted_weights(int step) const {
    const Fragment stored = load_codes(cursor_, kIsFp4 ? step >> 1 : step);
    if constexpr (!kIsFp4) return stored;
    const bool is_even = (step & 1) == 0;
    Fragment weights =
        decode_fp4({is_even ? stored[0] : stored[2], is_even ? stored[1] : stored[3]}, {0, 0});
    pin(weights);
    return weights;
  }

  BLOCKSCALE_DEVICE std::array<int, 2> weight_exponents(int step) const {
    const uint16_t* exponents = &notes().weight_factors[step][own_weight(rows_)];
    return {static_cast<int16_t>(exponents[0]), static_cast<int16_t>(exponents[rows_.second])};
  }

  // Each block's products, unshifted, times the factors of both sides. Scaling is most of the work,
  // so the products come in narrow pieces, each running while the one before it is scaled.
  BLOCKSCALE_DEVICE void add_exact_steps(uint32_t steps, TileSums& sums) const {
    constexpr int kPieceTokens = 64;
    constexpr int kPieces = kTileTokens / kPieceTokens;
    constexpr int kCount = kPieceTokens / 2;
    std::array<Sums, 2> products{};
    const auto start_piece = [&](const Fragment& weights, int step, int piece) {
      begin_products();
      multiply<kFolded, kTokens, kPieceTokens>(products[piece % 2], weights,
                                               tokens_at(cursor_, piece * kPieceTokens, step),
                                               hidden_zero());
      commit_products();
    };
    int step = first_step(steps);
    Fragment weights = unshifted_weights(step);
    start_piece(weights, step, 0);
    finish_products(products[0]);
#pragma unroll 1
    while (steps != 0) {
      steps &= steps - 1;
      const int next = steps != 0 ? first_step(steps) : step;
      const std::array exponents = weight_exponents(step);
      const std::array factors{static_cast<uint32_t>(exponents[0] + 127) << 23,
                               static_cast<uint32_t>(exponents[1] + 127) << 23};
      const Fragment next_weights = unshifted_weights(next);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        Sums& product = products[piece % 2];
        const auto tokens = token_factors<kPieceTokens>(notes(), step, piece * kPieceTokens);
        piece < 3 ? start_piece(weights, step, piece + 1) : start_piece(next_weights, next, 0);
        finish_products<1>(product);
#pragma unroll
        for (int at = 0; at < kCount; ++at) {
          float& sum = sums[piece / 2][piece % 2 * kCount + at];
          const uint32_t token = at % 2 == 0 ? tokens[at / 4] << 23 : tokens[at / 4];
          sum = fmaf(product[at], float_of(token + factors[weight_of_sum(at)]), sum);
        }
        pin(sums[piece / 2]);
      }
      // The assembler would run all products one by one if any outlasted an iteration.
      finish_products(products[0]);
      weights = next_weights;
      pin(weights);
      step = next;
    }
  }

  // The same with each joint factor in two halves, which FP32 holds wherever it holds the result.
  BLOCKSCALE_DEVICE void add_extreme_steps(uint32_t steps, TileSums& sums) const {
    Sums product{};
#pragma unroll 1
    for (; steps != 0; steps &= steps - 1) {
      const int step = first_step(steps);
      const Fragment weights = unshifted_weights(step);
      const std::array exponents = weight_exponents(step);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        begin_products();
        multiply<kFolded, kTokens, kWidth>(
            product, weights, tokens_at(cursor_, part * kPartTokens, step), hidden_zero());
        commit_products();
        finish_products(product);
        const auto tokens = token_factors<kPartTokens>(notes(), step, part * kPartTokens);
#pragma unroll
        for (int at = 0; at < kWidth / 2; ++at) {
          const int joint =
              max(exponent_in(tokens[at / 4], at % 2) + exponents[weight_of_sum(at)], -252);
          const auto power = [](int exponent) { return float_of((exponent + 127) << 23); };
          sums[part][at] =
              fmaf(product[at] * power(joint >> 1), power(joint - (joint >> 1)), sums[part][at]);
        }
        pin(sums[part]);
      }
    }
  }

  Memory& shared_;
  const WeightRows& rows_;
  Cursor cursor_;
  uint32_t first_tokens_;
  uint32_t weight_offset_;
};

}  // namespace blockscale::cuda::fold
