// A summing warpgroup: 64 weights, held in registers, times a tile's tokens in shared memory.
#pragma once

#include "engines/cuda/fold/fp8.cuh"
#include "engines/cuda/fold/pipeline.cuh"

namespace blockscale::cuda::fold {

// A product's sums must fit in the registers beside the tile's, so a stage is multiplied in parts.
constexpr int kParts = 2;
constexpr int kPartTokens = kTileTokens / kParts;

// A thread has two weights, 8 rows apart, and two of every 8 tokens.
using TileSums = std::array<Sums, kParts>;

BLOCKSCALE_DEVICE int summing_warp() { return static_cast<int>(threadIdx.x / 32); }
BLOCKSCALE_DEVICE int own_weight() {
  return summing_warp() * 16 + static_cast<int>(threadIdx.x % 32 / 4);
}

// The factors of a thread's share of a part's tokens, as pairs of BF16.
using TokenFactors = std::array<uint32_t, kPartTokens / 8>;

BLOCKSCALE_DEVICE TokenFactors token_factors(const Notes& notes, int step, int first) {
  const auto* mine =
      reinterpret_cast<const uint4*>(&notes.token_factors[step][first]) + threadIdx.x % 4;
  TokenFactors pairs;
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
BLOCKSCALE_DEVICE float token_factor(const TokenFactors& pairs, int at) {
  return float_of(at % 2 == 0 ? pairs[at / 4] << 16 : pairs[at / 4] & 0xffff0000U);
}
BLOCKSCALE_DEVICE int weight_of_sum(int at) { return at / 2 % 2; }

using WeightFactors = std::array<float, 2>;

BLOCKSCALE_DEVICE WeightFactors weight_factors(const Notes& notes, int step) {
  const uint16_t* factors = &notes.weight_factors[step][own_weight()];
  return {float_of(uint32_t{factors[0]} << 16), float_of(uint32_t{factors[8]} << 16)};
}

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

template <DataType kWeights, DataType kTokens>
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
  BLOCKSCALE_DEVICE explicit Summer(Memory& shared)
      : shared_(shared), first_tokens_(uniform((shared_address(&shared.tokens) & 0x3ffff) / 16)) {
    const uint32_t row = summing_warp() * 16 + threadIdx.x % 16;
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
      if (exact != 0) add_exact_steps(exact, sums);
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
    stored.shifts = {notes.shifts[weight], notes.shifts[weight + 8]};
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
    return matrix_descriptor(first_tokens_ + stage.slot * (sizeof shared_.tokens[0] / 16) +
                             token * (kStageDepth / 16) + step * (kFoldBlock / 16));
  }

  // A zero that the assembler cannot see through. If it knew that the old sums are dead, it would
  // start the next products in other registers, of which there are none, and spill.
  BLOCKSCALE_DEVICE uint32_t hidden_zero() const { return first_tokens_ >> 31; }

  BLOCKSCALE_DEVICE void start(Sums& product, const Fragments& weights, const Cursor& stage,
                               int part) const {
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      multiply<kFolded, kTokens>(product, weights[step], tokens_at(stage, part * kPartTokens, step),
                                 step == 0 ? hidden_zero() : 1);
    }
    commit_products();
  }

  BLOCKSCALE_DEVICE static void add_when_done(Sums& product, Sums& sums) {
    finish_products(product);
#pragma unroll
    for (size_t at = 0; at < sums.size(); ++at) sums[at] += product[at];
    pin(sums);
  }

  // The usual loop. The other warpgroup's products last just long enough for this one to add its
  // sums and start again, so all else is done while this one's own products are running. It stops
  // at the work's end or before a stage with exact steps, and returns its last stage's control
  // word.
  BLOCKSCALE_DEVICE uint32_t add_folded_stages(TileSums& sums) {
    Sums product{};
    // Through a shuffle, so that it is kept rather than worked out again at each stage.
    const int weight = __shfl_xor_sync(kWholeWarp, own_weight(), 1);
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

  BLOCKSCALE_DEVICE Fragment unshifted_weights(int step) const {
    Fragment weights = load_codes(cursor_, kIsFp4 ? step >> 1 : step);
    if constexpr (kIsFp4) {
      const bool is_even = (step & 1) == 0;
      weights = decode_fp4({is_even ? weights[0] : weights[2], is_even ? weights[1] : weights[3]},
                           {0, 0});
      pin(weights);
    }
    return weights;
  }

  BLOCKSCALE_DEVICE static int first_step(uint32_t steps) {
    return __ffs(static_cast<int>(steps)) >> 3;
  }

  // BF16 holds any code times a factor within 2^±kReach. One power of two may move from all of a
  // stage's token factors to its weight factors, which brings opposed scales within that.
  BLOCKSCALE_DEVICE void add_exact_steps(uint32_t steps, TileSums& sums) const {
    constexpr int kReach = 110;
    const auto& reach = notes().reach;
    const auto furthest = [&](int side) {
      return max(max(int{reach[0][side]}, int{reach[1][side]}), int{reach[2][1 - side]});
    };
    if (uniform(furthest(0) + furthest(1) <= 2 * kReach) != 0) {
      const int moved = min(max((furthest(0) - furthest(1)) / 2, -126), 126);
      add_widened_steps(steps, static_cast<int>(uniform(moved)), sums);
      return;
    }
    for (; steps != 0; steps &= steps - 1) add_extreme_step(first_step(steps), sums);
  }

  // Both sides times their factors, as BF16, on the BF16 tensor cores. The two warpgroups widen a
  // step's tokens together while the step before it is multiplied. They borrow the room of the
  // results, as rows of 128 bytes whose halves take turns.
  BLOCKSCALE_DEVICE void add_widened_steps(uint32_t steps, int moved, TileSums& sums) const {
    static_assert(sizeof shared_.results >= size_t{kPartTokens} * 128);
    constexpr uint32_t kPlace = offsetof(Memory, results) / 16;
    // Through a shuffle, so that nothing below is worked out early and kept through the usual loop.
    const uint32_t thread = __shfl_xor_sync(kWholeWarp, threadIdx.x ^ 1, 1);
    const auto factor = [](uint16_t stored, int exponent) {
      return multiply_bf16(stored * 0x10001U, ((127 + exponent) << 7) * 0x10001U);
    };
    // Of each 16 codes, the first pairs of all words go before the second pairs, on both sides.
    const auto widen_tokens = [&](int part, int step, uint32_t turn) {
      const uint32_t token = thread % kPartTokens;
      const uint32_t half = thread / kPartTokens;
      const auto piece = [&](uint32_t index) { return token * 8 + (index ^ token % 8); };
      const uint4 words = reinterpret_cast<const uint4*>(
          &shared_.tokens[cursor_.slot])[part * kPartTokens * 8 + piece(2 * step + half)];
      const uint32_t scale =
          factor(notes().token_factors[step][part * kPartTokens + factor_place(token)], -moved);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const auto real = [&](uint32_t word) {
          return multiply_bf16(widen_pair<kTokens>(word, pair), scale);
        };
        reinterpret_cast<uint4*>(&shared_.results)[piece(turn + 2 * half + pair)] = {
            real(words.x), real(words.y), real(words.z), real(words.w)};
      }
      publish_to_copy_engine();
    };
    const auto widen_weights = [&](int step) {
      const Fragment codes = unshifted_weights(step);
      const uint16_t* stored = &notes().weight_factors[step][thread / 32 * 16 + thread % 32 / 4];
      const std::array scales{factor(stored[0], moved), factor(stored[8], moved)};
      std::array<Fragment, 2> weights;
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        weights[at / 4][at % 4] = multiply_bf16(
            widen_pair<kFolded>(codes[at / 4 * 2 + at % 2], at / 2 % 2), scales[at % 2]);
      }
      for (Fragment& fragment : weights) pin(fragment);
      return weights;
    };

    wait_for_stores<0>();
    sync_summers();
    widen_tokens(0, first_step(steps), 0);
    Sums product{};
    uint32_t turn = 0;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      uint32_t left = steps;
#pragma unroll 1
      do {
        const std::array<Fragment, 2> weights = widen_weights(first_step(left));
        sync_summers();
        begin_products();
#pragma unroll
        for (int at = 0; at < 2; ++at) {
          multiply<DataType::BFLOAT16, DataType::BFLOAT16>(
              product, weights[at], matrix_descriptor(first_tokens_ + kPlace + turn + 2 * at),
              at == 0 ? left != steps : 1);
        }
        commit_products();
        turn ^= 4;
        left &= left - 1;
        if (left != 0 || part == 0)
          widen_tokens(left != 0 ? part : 1, first_step(left != 0 ? left : steps), turn);
        finish_products(product);
      } while (left != 0);
      add_when_done(product, sums[part]);
    }
    sync_summers();
  }

  // One block's products, times the factors in FP32. A weight's is applied in two parts around the
  // token's. In that order no product leaves FP32's range unless the true one does.
  BLOCKSCALE_DEVICE void add_extreme_step(int step, TileSums& sums) const {
    const Fragment weights = unshifted_weights(step);
    const WeightFactors weight = weight_factors(notes(), step);
    const auto early = [&](int which) { return fminf(fmaxf(weight[which], 0x1p-80F), 0x1p80F); };
    const auto late = [&](int which) {
      return weight[which] * power_of_two(-exponent_of(early(which)));
    };
    Sums product{};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      begin_products();
      multiply<kFolded, kTokens>(product, weights, tokens_at(cursor_, part * kPartTokens, step),
                                 hidden_zero());
      commit_products();
      finish_products(product);
      const TokenFactors tokens = token_factors(notes(), step, part * kPartTokens);
#pragma unroll
      for (int at = 0; at < std::tuple_size_v<Sums>; ++at) {
        const int which = weight_of_sum(at);
        sums[part][at] = fmaf(product[at] * early(which) * token_factor(tokens, at), late(which),
                              sums[part][at]);
      }
      pin(sums[part]);
    }
  }

  Memory& shared_;
  Cursor cursor_;
  uint32_t first_tokens_;
  uint32_t weight_offset_;
};

}  // namespace blockscale::cuda::fold
