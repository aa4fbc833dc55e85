// The register tile of matmul, over any multiply-add of words. Part of kernels.cpp.

constexpr int kMostVectors = 2;
// The sums fill three quarters of the vector registers.
constexpr int kTileRows = kRegisters * 3 / 4 / kMostVectors;

template <int kRows, int kVectors>
using RegisterTile = std::array<std::array<Vector, kVectors>, kRows>;

template <int kRows, int kVectors, class Visit>
HWY_INLINE void for_each_register(const Visit& visit) {
  BLOCKSCALE_UNROLL for (int row = 0; row < kRows; ++row) {
    BLOCKSCALE_UNROLL for (int at = 0; at < kVectors; ++at) visit(row, at);
  }
}

// One word of K.
template <class MultiplyAdd, int kRows, int kVectors>
HWY_INLINE void add_products(RegisterTile<kRows, kVectors>& sums, const Word* strip,
                             const Word* panel) {
  std::array<Vector, kVectors> columns;
  BLOCKSCALE_UNROLL for (int at = 0; at < kVectors; ++at) columns[at] =
      load_words(panel + at * kLanes);
  BLOCKSCALE_UNROLL for (int row = 0; row < kRows; ++row) {
    const Vector value = broadcast(strip[row * kStripPitch]);
    BLOCKSCALE_UNROLL for (int at = 0; at < kVectors; ++at) sums[row][at] =
        MultiplyAdd::apply(value, columns[at], sums[row][at]);
  }
}

template <int kRows, int kVectors>
HWY_INLINE void start_tile(const Products& p, RegisterTile<kRows, kVectors>& sums, const float* c) {
  for_each_register<kRows, kVectors>([&](int row, int at) {
    sums[row][at] = hn::Zero(Tag());
    __builtin_prefetch(c + row * p.sums_pitch + at * kLanes, 1);
  });
}

template <int kRows, int kVectors>
HWY_INLINE void store_tile(const Products& p, const RegisterTile<kRows, kVectors>& sums, float* c) {
  const int64_t pitch = p.sums_pitch;
  const bool accumulates = p.accumulates;
  for_each_register<kRows, kVectors>([&](int row, int at) {
    float* out = c + row * pitch + at * kLanes;
    hn::StoreU(accumulates ? hn::Add(sums[row][at], hn::LoadU(Tag(), out)) : sums[row][at], Tag(),
               out);
  });
}

#if HWY_TARGET != HWY_SCALAR
HWY_INLINE std::array<Vector, 2> interleaved(const std::array<Vector, 2>& two) {
  return {hn::InterleaveLower(Tag(), two[0], two[1]), hn::InterleaveUpper(Tag(), two[0], two[1])};
}

// For a panel of one vector, where a load for each product would be the limit. Each load has two
// words of K instead, and each sum takes two neighbouring lanes.
template <class MultiplyAdd, int kRows>
HWY_INLINE void add_narrow_products(RegisterTile<kRows, 2>& sums, const Word* strip,
                                    const Word* panel, int64_t width) {
  const std::array columns = interleaved({load_words(panel), load_words(panel + width)});
  for_each_register<kRows, 2>([&](int row, int at) {
    const auto two =
        load_word<uint64_t>(reinterpret_cast<const uint8_t*>(strip + row * kStripPitch));
    const Vector values = hn::BitCast(Tag(), hn::Set(hn::Repartition<uint64_t, Tag>(), two));
    sums[row][at] = MultiplyAdd::apply(values, columns[at], sums[row][at]);
  });
}
#endif

template <class MultiplyAdd>
struct FloatTile {
  template <int kRows, int kVectors>
  static HWY_NOINLINE void multiply(const Products& p, const Word* panel, float* c,
                                    Lookahead& lookahead) {
    const int64_t width = p.width;
    const auto for_each_two_words = [&](const auto& add) BLOCKSCALE_INLINED {
      const Word* end = p.strip + p.words;
      Lookahead own = lookahead;
      for (const Word* strip = p.strip; strip != end; strip += 2, panel += 2 * width) {
        own.ask(1);
        add(strip);
      }
      lookahead = own;
    };
    RegisterTile<kRows, kVectors> sums;
    start_tile<kRows, kVectors>(p, sums, c);
#if HWY_TARGET != HWY_SCALAR
    if constexpr (kVectors == 1) {
      RegisterTile<kRows, 2> halves;
      for_each_register<kRows, 2>([&](int row, int at) { halves[row][at] = hn::Zero(Tag()); });
      for_each_two_words([&](const Word* strip) BLOCKSCALE_INLINED {
        add_narrow_products<MultiplyAdd, kRows>(halves, strip, panel, width);
      });
      for_each_register<kRows, 1>([&](int row, int) {
        const auto [first, second] = interleaved(interleaved(halves[row]));
        sums[row][0] = hn::Add(first, second);
      });
      return store_tile<kRows, 1>(p, sums, c);
    }
#endif
    for_each_two_words([&](const Word* strip) BLOCKSCALE_INLINED {
      add_products<MultiplyAdd, kRows, kVectors>(sums, strip, panel);
      add_products<MultiplyAdd, kRows, kVectors>(sums, strip + 1, panel + width);
    });
    store_tile<kRows, kVectors>(p, sums, c);
  }
};

template <class Tile>
void multiply(const Products& p, Lookahead& lookahead) {
  const Word* panel = p.panels;
  for (int column = 0; column < p.columns; column += p.width, panel += p.panel_size) {
    // Heights go in steps of two, and the strip has room for that.
    with_count<kTileRows / 2>((p.rows + 1) / 2, [&]<int kPairs>() {
      with_count<kMostVectors>(p.columns - column > kLanes ? 2 : 1, [&]<int kVectors>() {
        Tile::template multiply<2 * kPairs, kVectors>(p, panel, p.sums + column, lookahead);
      });
    });
  }
}

// Of the vectors that visit(row, column) returns for a matrix, leaving out lanes past its edge.
template <class Visit>
HWY_INLINE bool are_all_finite(int rows, int columns, const Visit& visit) {
  const WordTag words;
  auto largest = hn::Zero(words);
  const auto note = [&](Vector values) BLOCKSCALE_INLINED {
    largest = hn::Max(largest, hn::BitCast(words, hn::Abs(values)));
  };
  const int64_t whole = columns / kLanes * kLanes;
  const auto last = lanes_below(Tag(), columns - whole);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = 0; at < whole; at += kLanes) note(visit(row, at));
    if (whole < columns) note(hn::IfThenElseZero(last, visit(row, whole)));
  }
  return hn::AllTrue(words, hn::Lt(largest, hn::Set(words, kInfinityBits)));
}

bool add_scaled(const ScaledSums& job) {
  const Tag d;
  const auto add_to = [job, d](const auto& earlier) BLOCKSCALE_INLINED {
    return are_all_finite(job.rows, job.columns, [&](int64_t row, int64_t at) BLOCKSCALE_INLINED {
      float* sums = job.sums + row * job.sums_pitch + at;
      const Vector factor =
          hn::Mul(hn::Set(d, job.of_rows[row]), hn::LoadU(d, job.of_columns + at));
      const Vector total =
          hn::MulAdd(hn::LoadU(d, job.values + row * job.pitch + at), factor, earlier(sums));
      hn::StoreU(total, d, sums);
      return total;
    });
  };
  if (job.accumulates)
    return add_to([d](const float* sums) BLOCKSCALE_INLINED { return hn::LoadU(d, sums); });
  return add_to([d](const float*) BLOCKSCALE_INLINED { return hn::Zero(d); });
}

bool scale_sums(Sums sums, int rows, int columns, const float* factors) {
  const Tag d;
  return are_all_finite(rows, columns, [&](int64_t row, int64_t at) BLOCKSCALE_INLINED {
    const Vector values = hn::LoadU(d, sums.row(row) + at);
    hn::StoreU(hn::Mul(values, hn::LoadU(d, factors + at)), d, sums.row(row) + at);
    return values;
  });
}
