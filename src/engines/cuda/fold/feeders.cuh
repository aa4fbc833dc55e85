// The warps that fill the ring. One warp drives the copy engine. Three scout warps find each
// stage's exact steps, and gather the factors that those and the finished sums need.
#pragma once

#include "engines/cuda/fold/pipeline.cuh"

namespace blockscale::cuda::fold {

// The rows of one operand that a tile really has.
struct Rows {
  int first;
  int count;
};

struct TileRows {
  Tile tile;
  Rows tokens;
  Rows weights;  // Of the first half, if a gate pairs halves.

  BLOCKSCALE_DEVICE TileRows(const Product& p, int index) {
    const TilePlace place = p.schedule.place_of(index);
    tile = {place.batch, place.token_tile * kParts * p.part_width,
            (place.weight_tile * kClusterSize + block_in_cluster()) * kTileWeights};
    const auto rows = [&](const FoldedRows& side, int first, int64_t count, int most) {
      return Rows{static_cast<int>(batch_origin(side.first_row, p.shape, tile.batch)) + first,
                  min(static_cast<int>(count) - first, most)};
    };
    tokens = rows(p.tokens, tile.token, p.shape.rows(), kParts * p.part_width);
    const int halves = p.weight_rows.second_half == 0 ? 0 : 1;
    weights =
        rows(p.weights, tile.weight >> halves, p.shape.columns() >> halves, kTileWeights >> halves);
  }
};

template <int kWidth, int kWeightBits>
BLOCKSCALE_DEVICE void copy_stages(const Product& p, Shared<kWeightBits>& shared) {
  static_assert(kParts == kClusterSize, "each block loads one part for both");
  constexpr uint32_t kBytes = size_t{kParts} * kWidth * kStageDepth + sizeof shared.weights[0] +
                              sizeof shared.notes[0].shifts;
  // Tokens are read again by the next round of tiles, and weights are not.
  const uint64_t read_once = evict_first_policy();
  Cursor cursor;
  Work work;
  for (int index = 0; p.schedule.work_at(cluster_index(), index, work); ++index) {
    const TileRows rows(p, work.tile);
    const int token = rows.tokens.first + block_in_cluster() * kWidth;
    const int weight = rows.weights.first;
    if (index == 0) follow_previous_kernel();
#pragma unroll 1
    for (int stage = work.begin; stage < work.end; ++stage, cursor = cursor.after(1)) {
      const uint32_t slot = cursor.slot;
      Barrier& full = shared.full[slot];
      __syncwarp();
      shared.empty[slot].wait(cursor.parity ^ 1);
      if (!is_chosen_lane()) continue;
      full.arrive_expecting(kBytes);
      const int box_rows = p.weight_rows.box_rows();
      const auto load_weights = [&](int place, int row) {
        load_box(shared.weights[slot].data() + ptrdiff_t{place} * shared.kWeightRowBytes,
                 p.weight_map, stage * shared.kWeightRowBytes, row, full, read_once);
        load_bytes(&shared.notes[slot].shifts[place], p.weights.shifts(stage) + row, 4 * box_rows,
                   full);
      };
      load_weights(0, weight);
      if (box_rows < kTileWeights)
        load_weights(kTileWeights / 2, weight + p.weight_rows.second_half);
      broadcast_box(&shared.tokens[slot][size_t{kPartTokens} * kStageDepth * block_in_cluster()],
                    p.token_map, stage * kStageDepth, token, full);
    }
  }
}

constexpr uint32_t both_halves(int value) {
  return (static_cast<uint32_t>(value) & 0xffff) * 0x00010001U;
}

// Two powers of two as BF16, from their 16-bit exponents. The product reaches the subnormals, which
// end at 2^-133: the least scale of lifted FP4.
BLOCKSCALE_DEVICE uint32_t bf16_powers_of_two(uint32_t exponents) {
  const uint32_t normal = __viaddmax_s16x2(exponents, both_halves(127), both_halves(1));
  const uint32_t rest = __viaddmin_s16x2(exponents, both_halves(253), both_halves(127));
  return multiply_bf16(normal << 7, rest << 7);
}

// Four neighbouring rows of one operand, and what the fold recorded of them.
class FourRows {
 public:
  static constexpr int kCount = 4;

  // Places past the matrix read as plain rows.
  BLOCKSCALE_DEVICE FourRows(const FoldedRows& side, const Rows& rows, int place)
      : first_(rows.first + place) {
    const int count = rows.count - place;
    if (count <= 0) return;
    const uint64_t real = ~uint64_t{0} >> (16 * max(kCount - count, 0));
    infos_ =
        (*reinterpret_cast<const uint64_t*>(side.row_info() + first_) & real) | (infos_ & ~real);
  }

  BLOCKSCALE_DEVICE uint32_t info(int row) const { return infos_ >> (16 * row) & 0xffff; }
  BLOCKSCALE_DEVICE uint32_t scale_pair(int row) const {
    return infos_ >> (16 * row) & both_halves(0xff);
  }
  BLOCKSCALE_DEVICE uint32_t marks() const { return info(0) | info(1) | info(2) | info(3); }

  // One word for each row; zeros, without a load, unless some row has one of `marks`.
  BLOCKSCALE_DEVICE Fragment words(const uint32_t* entries, uint32_t needed) const {
    const uint4 four =
        (marks() & needed) != 0 ? *reinterpret_cast<const uint4*>(entries + first_) : uint4{};
    return {four.x, four.y, four.z, four.w};
  }

  BLOCKSCALE_DEVICE uint32_t kept(const FoldedRows& side, int word) const {
    const Fragment four = words(side.kept(word), kKeepingRow);
    uint32_t bits = 0;
#pragma unroll
    for (int row = 0; row < kCount; ++row) bits |= (info(row) & kKeepingRow) != 0 ? four[row] : 0;
    return bits;
  }

 private:
  int first_;
  uint64_t infos_ = 127 * 0x0001000100010001U;
};

// A scout thread's share of a tile: two warps take the tokens, and one the weights.
class ScoutRows {
  static constexpr int kTokenScouts = kTileTokens / FourRows::kCount;

 public:
  BLOCKSCALE_DEVICE ScoutRows(const Product& p, int scout, const TileRows& tile)
      : is_tokens_(uniform(scout < kTokenScouts) != 0),
        side_(is_tokens_ ? p.tokens : p.weights),
        place_(scout % kTokenScouts * FourRows::kCount),
        rows_(side_, is_tokens_ ? tile.tokens : weights_at(p, tile.weights, place_),
              is_tokens_ ? token_at(place_, p.part_width)
                         : place_ & (p.weight_rows.box_rows() - 1)) {}

  BLOCKSCALE_DEVICE uint32_t marks() const { return rows_.marks(); }
  BLOCKSCALE_DEVICE uint32_t kept(int word) const { return rows_.kept(side_, word); }

  // For each row, the scale bytes of a stage's four blocks.
  BLOCKSCALE_DEVICE Fragment scales(int stage) const {
    Fragment words = rows_.words(side_.shifts(stage), is_tokens_ ? kKeepingRow : kRealRow);
#pragma unroll
    for (int row = 0; row < FourRows::kCount; ++row) {
      const uint32_t info = rows_.info(row);
      if ((info & (is_tokens_ ? kKeepingRow : kWildRow)) != 0) continue;
      const uint32_t shifts = is_tokens_ || (info & kRealRow) == 0 ? 0 : words[row];
      const uint32_t distances = shifts / kShiftUnit & every_byte(kShiftToZero);
      const uint32_t loud = (shifts & every_byte(kLoudShift)) * 0xff;
      words[row] = every_byte(info & 0xff) - distances + 2 * (distances & loud);
    }
    return words;
  }

  // A tame tile sums in folded units, and a wild one in true units.
  BLOCKSCALE_DEVICE void write_step_factors(Notes& notes, int warp, const Fragment& scales,
                                            bool is_wild) const {
    uint32_t largest = both_halves(-255);
    uint32_t least = both_halves(255);
#pragma unroll
    for (int row = 0; row < FourRows::kCount; row += 2) {
      const uint32_t units = is_wild ? both_halves(true_unit()) : rows_.scale_pair(row);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint32_t bytes =
            __byte_perm(scales[row], scales[row + 1], 0x0400 + 0x0101 * step) & both_halves(0xff);
        const uint32_t exponents = __vsub2(bytes, units);
        largest = __vmaxs2(largest, exponents);
        least = __vmins2(least, exponents);
        factor_pair(notes, step, row) =
            is_tokens_
                ? exponent_word(static_cast<int16_t>(exponents), static_cast<int>(exponents) >> 16)
                : exponents;
      }
    }
    const auto over_warp = [](uint32_t pair) {
      return static_cast<int16_t>(__reduce_max_sync(
          kWholeWarp, max(int{static_cast<int16_t>(pair)}, static_cast<int>(pair) >> 16)));
    };
    const std::array<int16_t, 2> reach{over_warp(largest), over_warp(__vneg2(least))};
    if (threadIdx.x % 32 == 0) notes.reach[warp] = reach;
  }

  BLOCKSCALE_DEVICE void write_final_factors(Notes& notes, bool is_wild) const {
#pragma unroll
    for (int row = 0; row < FourRows::kCount; row += 2) {
      const auto nan = [&](int at) { return (rows_.info(at) & kNanRow) != 0 ? 0x7fffU : 0; };
      const uint32_t exponents =
          is_wild ? 0 : __vsub2(rows_.scale_pair(row), both_halves(true_unit()));
      factor_pair(notes, kFinalFactors, row) =
          bf16_powers_of_two(exponents) | nan(row) | nan(row + 1) << 16;
    }
  }

 private:
  // The token that has this place in the parts' room; past the tile if none does.
  BLOCKSCALE_DEVICE static int token_at(int place, int part_width) {
    return place % kPartTokens < part_width ? place / kPartTokens * part_width + place % kPartTokens
                                            : kTileTokens;
  }

  BLOCKSCALE_DEVICE static Rows weights_at(const Product& p, const Rows& first_half, int place) {
    return {first_half.first + (place >= kTileWeights / 2 ? p.weight_rows.second_half : 0),
            first_half.count};
  }

  // The scale byte under which a lifted code is its own value.
  BLOCKSCALE_DEVICE int true_unit() const { return 127 + side_.lift; }

  BLOCKSCALE_DEVICE uint32_t& factor_pair(Notes& notes, int step, int row) const {
    return *reinterpret_cast<uint32_t*>(is_tokens_
                                            ? &notes.token_factors[step][factor_place(place_ + row)]
                                            : &notes.weight_factors[step][place_ + row]);
  }

  bool is_tokens_;
  const FoldedRows& side_;
  int place_;
  FourRows rows_;
};

// The OR over all scouts, who each call it equally often. Turns alternate between two rows of
// shared words, so that one barrier a turn is enough.
template <int kWeightBits>
BLOCKSCALE_DEVICE uint32_t pool(Shared<kWeightBits>& shared, int scout, uint32_t bits,
                                uint32_t& turn) {
  auto& words = shared.pooled[turn ^= 1];
  bits = uniform(bits);
  if (scout % 32 == 0) words[scout / 32] = bits;
  sync_scouts();
  return uniform(words[0] | words[1] | words[2]);
}

template <int kWeightBits>
BLOCKSCALE_DEVICE void scout_stages(const Product& p, Shared<kWeightBits>& shared, int scout) {
  constexpr int kStagesAWord = 32 / kSteps;
  constexpr uint32_t kAllSteps = (1U << kSteps) - 1;
  Cursor cursor;
  const auto send = [&](uint32_t control, const auto& write_notes) {
    Notes& notes = shared.notes[cursor.slot];
    shared.empty[cursor.slot].wait(cursor.parity ^ 1);
    write_notes(notes);
    if (scout == 0) notes.control = control;
    shared.full[cursor.slot].arrive();
    cursor = cursor.after(1);
  };
  uint32_t turn = 0;
  Tally tally;
  Work work;
  for (int index = 0; p.schedule.work_at(cluster_index(), index, work); ++index) {
    const TileRows rows(p, work.tile);
    if (index == 0) follow_previous_kernel();
#pragma unroll 1
    for (int warp = scout / 32; p.has_epilogue && warp < kSummingWarps; warp += kScoutWarps)
      prefetch_operands(p.epilogue, unhoisted(p.shape.rank), spot_in(p, rows.tile, warp, 0, 0));
    __syncwarp();
    const ScoutRows mine(p, scout, rows);
    const uint32_t marks = pool(shared, scout, mine.marks(), turn);
    const bool is_wild = (marks & kWildRow) != 0;

    int stage = work.begin;
    if ((marks & (kWildRow | kKeepingRow)) == 0) {
#pragma unroll 1
      for (; stage < work.end - 1; ++stage) send(0, [](Notes&) {});
    }
    int exact_count = 0;
#pragma unroll 1
    for (uint32_t kept = 0; stage < work.end; ++stage) {
      if ((marks & kKeepingRow) != 0 && (stage == work.begin || stage % kStagesAWord == 0)) {
        kept = pool(shared, scout, mine.kept(stage / kStagesAWord), turn);
      }
      const uint32_t exact =
          is_wild ? kAllSteps : kept >> (stage % kStagesAWord * kSteps) & kAllSteps;
      exact_count += min(__popc(exact), p.tokens.blocks - stage * kSteps);
      const bool ends = stage == work.end - 1;
      const Fragment scales = exact != 0 ? mine.scales(stage) : Fragment{};
      send((exact * 0x00204081U & kExactSteps) | (ends ? kEndsWork : 0), [&](Notes& notes) {
        if (exact != 0) mine.write_step_factors(notes, scout / 32, scales, is_wild);
        if (ends) mine.write_final_factors(notes, is_wild);
        if (ends && scout == 0) {
          Work next;
          notes.ending = {
              rows.tile, static_cast<uint16_t>(p.schedule.first_sharer(cluster_index(), work)),
              work.end < p.schedule.stages, !p.schedule.work_at(cluster_index(), index + 1, next)};
        }
      });
    }
    const int steps = min(work.end * kSteps, p.tokens.blocks) - work.begin * kSteps;
    if (rows.weights.count > 0) tally = {tally.fast + steps - exact_count, tally.all + steps};
  }
  if (scout == 0) p.tallies[blockIdx.x] = tally;
}

}  // namespace blockscale::cuda::fold
