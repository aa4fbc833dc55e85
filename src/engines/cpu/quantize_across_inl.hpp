// Quantize where x runs across the blocks, so that each lane has a block of its own. Part of
// kernels.cpp.

template <DataType kElement>
class AcrossQuantizer {
  static constexpr int64_t kRows = 128;
  static constexpr int64_t kPitch = kRows + 16;
  // Codes change direction as words of four, for this many columns at a time.
  static constexpr int64_t kColumns = 128;
  static constexpr TypeInfo kInfo = type_info(kElement);

 public:
  AcrossQuantizer(const QuantizeProblem& problem, int64_t batch)
      : problem_(problem),
        size_(problem.block_size()),
        x_(matrix_at(problem.x, problem.shape, batch).transposed()),
        y_(matrix_at(problem.y, problem.shape, batch)),
        scale_(matrix_at(problem.scale, problem.shape, batch).transposed()),
        global_(matrix_at(problem.global, problem.shape, batch).transposed().row(0)) {}

  void run(const Patch& patch) {
    const bool turns_codes = !runs_across(problem_.y, problem_.shape);
    const int64_t end_row = patch.first_row + patch.rows;
    const int64_t end = patch.first_column + patch.columns;
    for (int64_t row = patch.first_row; row < end_row; row += kRows) {
      const auto rows = static_cast<int>(std::min(kRows, end_row - row));
      load_line(global_, row, rows, scales_.globals.data());
      for (int64_t first = patch.first_column; first < end; first += kColumns) {
        const auto columns = static_cast<int>(std::min(kColumns, end - first));
        for (int64_t done = 0; done < columns; done += size_) {
          find_scales(row, rows, first + done);
          for (int64_t at = 0; at < size_; at += 4) {
            for (int64_t more = 0; more < 4; ++more)
              prefetch_line(x_.row(first + done + size_ + at + more), row, rows);
            Word* words = &words_[(done + at) / 4 * kPitch];
            scales_.divides ? encode_four<true>(at, rows, words)
                            : encode_four<false>(at, rows, words);
            if (!turns_codes) store_columns(words, row, rows, first + done + at);
          }
        }
        if (turns_codes) store_rows(row, rows, first, columns);
      }
    }
  }

 private:
  // Loads one block of each row.
  void find_scales(int64_t row, int rows, int64_t column) {
    uint32_t* HWY_RESTRICT largest = scales_.largest.data();
    std::fill_n(largest, rows, 0);
    for (int64_t at = 0; at < size_; ++at) {
      float* HWY_RESTRICT values = &values_[at * kPitch];
      load_line(x_.row(column + at), row, rows, values);
      for (int i = 0; i < rows; ++i) largest[i] = std::max(largest[i], magnitude_bits(values[i]));
    }
    scales_.find(problem_, rows);
    store_scales(scale_.row(column), row, rows, scales_.codes.data());
  }

  // A byte for each of four of the block's columns.
  template <bool kDivides>
  HWY_INLINE void encode_four(int64_t first, int rows, Word* HWY_RESTRICT words) const {
    const float* values = &values_[first * kPitch];
    for (int i = 0; i < rows; ++i) {
      Word word = 0;
      BLOCKSCALE_UNROLL for (int at = 0; at < 4; ++at) word |=
          encode(kInfo, scales_.template scaled<kDivides>(i, values[at * kPitch + i])) << (8 * at);
      words[i] = word;
    }
  }

  void store_columns(const Word* words, int64_t row, int rows, int64_t first) const {
    HWY_ALIGN std::array<uint8_t, kRows> codes;
    for (int at = 0; at < 4; ++at) {
      for (int i = 0; i < rows; ++i) codes[i] = static_cast<uint8_t>(words[i] >> (8 * at));
      store_codes<kInfo.bits>(y_.transposed().row(first + at), row, rows, codes.data());
    }
  }

  void store_rows(int64_t row, int rows, int64_t first, int columns) const {
    constexpr int kBand = 16;
    HWY_ALIGN std::array<Word, kBand * kColumns / 4> band;
    for (int done = 0; done < rows; done += kBand) {
      const int count = std::min(kBand, rows - done);
      transpose(&words_[done], kPitch, band.data(), kColumns / 4, columns / 4, count);
      for (int64_t at = 0; at < count; ++at) {
        prefetch_line(y_.row(row + done + at + kBand), first, columns);
        store_codes<kInfo.bits>(y_.row(row + done + at), first, columns,
                                reinterpret_cast<const uint8_t*>(&band[at * kColumns / 4]));
      }
    }
  }

  const QuantizeProblem& problem_;
  int64_t size_;
  Matrix x_;  // It and the scales have a row for each column.
  Matrix y_;
  Matrix scale_;
  Line global_;
  BlockScales scales_;
  HWY_ALIGN std::array<float, kBlock * kPitch> values_;
  HWY_ALIGN std::array<Word, kColumns / 4 * kPitch> words_;
};

void quantize(const QuantizeProblem& problem, const Patch& patch) {
  const int64_t size = problem.block_size();
  const bool is_done = runs_across(problem.x, problem.shape) && size % 4 == 0 &&
                       kBlock % size == 0 &&
                       visit_element_type(problem.y.type, [&]<DataType kElement>() {
                         AcrossQuantizer<kElement>(problem, patch.batch).run(patch);
                       });
  if (!is_done) quantize_along(problem, patch);
}
