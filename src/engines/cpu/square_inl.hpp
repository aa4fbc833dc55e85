// Where input and output run along different axes, values change direction in a square of FP32
// numbers. Part of kernels.cpp.

constexpr int64_t kColumnsAhead = 16;

// Only for contiguous lines, which may end before `first`.
HWY_INLINE void prefetch_line(const Line& line, int64_t first, int64_t count) {
  if (line.axis.stride != 1 || line.axis.block != 1) return;
  const int bits = type_info(line.type).bits;
  const int64_t end = end_byte(line.origin + first + count - 1, bits);
  for (int64_t at = first_byte(line.origin + first, bits); at < end; at += 64)
    prefetch_to_l2(line.base, at);
}

template <class Visit>
HWY_INLINE void for_each_square(const Patch& patch, const Visit& visit) {
  for (int64_t column = 0; column < patch.columns; column += kSquareSide) {
    for (int64_t row = 0; row < patch.rows; row += kSquareSide) {
      visit(Patch{patch.batch, patch.first_row + row, std::min(kSquareSide, patch.rows - row),
                  patch.first_column + column, std::min(kSquareSide, patch.columns - column)});
    }
  }
}

class Square {
 public:
  float* row(int64_t index) { return &values_[index * kSquareSide]; }

  // load(column, values) gives the patch's part of a column.
  template <class Load>
  HWY_INLINE void fill_by_columns(const Patch& patch, const Load& load) {
    for (int64_t first = 0; first < patch.columns; first += kBand) {
      const int64_t count = std::min(kBand, patch.columns - first);
      for (int64_t at = 0; at < count; ++at)
        load(patch.first_column + first + at, &band_[at * kSquareSide]);
      turn(band_.data(), &values_[first], count, patch.rows);
    }
  }

  // By rows or by columns, as `to` runs.
  void store(const Matrix& to, const Patch& patch) {
    if (std::abs(to.across.stride) <= std::abs(to.down.stride) || patch.rows == 1) {
      for (int64_t at = 0; at < patch.rows; ++at) {
        prefetch_line(to.row(patch.first_row + at + kColumnsAhead), patch.first_column,
                      patch.columns);
        store_line(to.row(patch.first_row + at), patch.first_column,
                   static_cast<int>(patch.columns), row(at));
      }
      return;
    }
    for (int64_t first = 0; first < patch.columns; first += kBand) {
      const int64_t count = std::min(kBand, patch.columns - first);
      turn(&values_[first], band_.data(), patch.rows, count);
      for (int64_t at = 0; at < count; ++at) {
        store_line(to.transposed().row(patch.first_column + first + at), patch.first_row,
                   static_cast<int>(patch.rows), &band_[at * kSquareSide]);
      }
    }
  }

 private:
  static constexpr int64_t kBand = 16;

  static void turn(const float* from, float* to, int64_t rows, int64_t columns) {
    transpose(reinterpret_cast<const Word*>(from), kSquareSide, reinterpret_cast<Word*>(to),
              kSquareSide, static_cast<int>(rows), static_cast<int>(columns));
  }

  HWY_ALIGN std::array<float, kSquareSide * kSquareSide> values_;
  HWY_ALIGN std::array<float, kBand * kSquareSide> band_;
};
