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
  BLOCKSCALE_UNROLL for (int at = 0; at < kVectors; ++at) columns[at] = load_words(panel + at * kLanes);
  BLOCKSCALE_UNROLL for (int row = 0; row < kRows; ++row) {
    const Vector value = broadcast(strip[row * kStripPitch]);
    BLOCKSCALE_UNROLL for (int at = 0; at < kVectors; ++at)
      sums[row][at] = MultiplyAdd::apply(value, columns[at], sums[row][at]);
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
    hn::StoreU(accumulates ? hn::Add(sums[row][at], hn::LoadU(Tag(), out)) : sums[row][at], Tag(), out);
  });
}

template <class MultiplyAdd>
struct FloatTile {
  template <int kRows, int kVectors>
  static HWY_NOINLINE void multiply(const Products& p, const Word* panel, float* c) {
    RegisterTile<kRows, kVectors> sums;
    start_tile<kRows, kVectors>(p, sums, c);
    const int64_t width = p.width;
    const Word* end = p.strip + p.words;
#pragma GCC unroll 2
    for (const Word* strip = p.strip; strip != end; ++strip, panel += width)
      add_products<MultiplyAdd, kRows, kVectors>(sums, strip, panel);
    store_tile<kRows, kVectors>(p, sums, c);
  }
};

template <class Tile>
void multiply(const Products& p) {
  const Word* panel = p.panels;
  for (int column = 0; column < p.columns; column += p.width, panel += p.panel_size) {
    // Heights go in steps of two, and the strip has room for that.
    with_count<kTileRows / 2>((p.rows + 1) / 2, [&]<int kPairs>() {
      p.columns - column > kLanes ? Tile::template multiply<2 * kPairs, 2>(p, panel, p.sums + column)
                                  : Tile::template multiply<2 * kPairs, 1>(p, panel, p.sums + column);
    });
  }
}
