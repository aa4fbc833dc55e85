// Turns matrices of words. Part of kernels.cpp.

#if HWY_TARGET == HWY_SCALAR
constexpr int kSquare = 1;

HWY_INLINE void transpose_columns(const Word* from, int64_t, Word* to, int64_t) { *to = *from; }
#else
constexpr int kSquare = 4;

// Four words from every fourth row, as many as fill the vector.
template <class D>
HWY_INLINE hn::Vec<D> load_fours(D d, const Word* from, int64_t pitch) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_fours(half, from + int64_t{hn::MaxLanes(half)} * pitch, pitch),
                       load_fours(half, from, pitch));
  }
}

// Four columns of kLanes rows.
HWY_INLINE void transpose_columns(const Word* from, int64_t from_pitch, Word* to,
                                  int64_t to_pitch) {
  const WordTag d;
  const auto row = [&](int at) { return load_fours(d, from + at * from_pitch, from_pitch); };
  const std::array rows{row(0), row(1), row(2), row(3)};
  const auto low02 = hn::InterleaveLower(d, rows[0], rows[2]);
  const auto low13 = hn::InterleaveLower(d, rows[1], rows[3]);
  const auto high02 = hn::InterleaveUpper(d, rows[0], rows[2]);
  const auto high13 = hn::InterleaveUpper(d, rows[1], rows[3]);
  hn::StoreU(hn::InterleaveLower(d, low02, low13), d, to);
  hn::StoreU(hn::InterleaveUpper(d, low02, low13), d, to + to_pitch);
  hn::StoreU(hn::InterleaveLower(d, high02, high13), d, to + 2 * to_pitch);
  hn::StoreU(hn::InterleaveUpper(d, high02, high13), d, to + 3 * to_pitch);
}
#endif

void transpose(const Word* from, int64_t from_pitch, Word* to, int64_t to_pitch, int rows,
               int columns) {
  constexpr int kLine = 16;
  for (int64_t left = 0; left < columns; left += kLine) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      for (int64_t column = left; column < std::min<int64_t>(columns, left + kLine);
           column += kSquare)
        transpose_columns(from + row * from_pitch + column, from_pitch,
                          to + column * to_pitch + row, to_pitch);
    }
  }
}
