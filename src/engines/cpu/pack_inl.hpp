// From an operand in any format and layout to the words that microkernels read. Part of
// kernels.cpp.

HWY_INLINE uint32_t multiply_run(float* HWY_RESTRICT values, const float* HWY_RESTRICT factors,
                                 int count, float smallest) {
  uint32_t unfit = 0;
  for (int i = 0; i < count; ++i)
    values[i] = checked_product(values[i], factors[i], unfit, smallest);
  return unfit;
}

// Widens runs of the rows of one matrix. Neighbouring rows often share their scales, so it keeps
// the last ones that it loaded.
class RunWidener {
 public:
  RunWidener(const PackJob& job, const OperandMatrix& matrix)
      : matrix_(matrix),
        smallest_(job.smallest),
        splits_global_(job.operand.global.across.stride == 0),
        scales_data_(matrix.scale.type != DataType::NOT_SET || needs_check(job)) {}

  bool all_fit() const { return unfit_ == 0; }

  void widen(int64_t row, int64_t first, int count, float* values) {
    load_line(matrix_.data.row(row), first, count, values);
    if (scales_data_) {
      scales_.refresh(matrix_.scale.row(row), first, count);
      unfit_ |= multiply_run(values, scales_.values.data(), count, smallest_);
    }
    if (matrix_.global.type == DataType::NOT_SET) return;
    const Line line = matrix_.global.row(row);
    if (globals_.refresh(line, first, count) && splits_global_) {
      float* globals = globals_.values.data();
      if (line.axis.stride == 0) {
        std::fill_n(globals, count, split_global(globals[0]).early);
      } else {
        for (int i = 0; i < count; ++i) globals[i] = split_global(globals[i]).early;
      }
    }
    unfit_ |= multiply_run(values, globals_.values.data(), count, smallest_);
  }

 private:
  // Of data with no scale.
  static bool needs_check(const PackJob& job) {
    return !visit_element_type(job.operand.data.type, []<DataType>() {}) &&
           checks_plain_values(job);
  }

  struct Factors {
    HWY_ALIGN Floats values;
    int64_t origin = 0;
    int64_t first = 0;
    int count = 0;

    // Returns whether it had to load.
    bool refresh(const Line& line, int64_t new_first, int new_count) {
      if (line.axis.stride == 0) new_first = 0;
      if (line.origin == origin && new_first == first && new_count == count) return false;
      origin = line.origin;
      first = new_first;
      count = new_count;
      load_line(line, first, count, values.data());
      return true;
    }
  };

  Factors scales_;
  Factors globals_;
  OperandMatrix matrix_;
  float smallest_;
  bool splits_global_;
  bool scales_data_;
  uint32_t unfit_ = 0;
};

// The values are exact in BF16, so dropping the low bits loses nothing.
HWY_INLINE Word bf16_pair(float low, float high) {
  return (bits_of(low) >> 16) | (bits_of(high) & 0xffff0000U);
}

bool pack_along_k(const PackJob& job, Word* words, int64_t pitch) {
#if HWY_TARGET == HWY_AVX3
  if (PairCopier::takes(job, job.operand)) return PairCopier().along_k(job, words, pitch);
#endif
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  if (can_copy_floats(job)) return copy_floats(job, words, pitch, 0);
#endif
  RunWidener widener(job, job.operand);
  HWY_ALIGN std::array<float, kSpanLength + 1> values;
  for (int row = 0; row < job.rows; ++row) {
    for (int k = 0; k < job.depth; k += kSpanLength) {
      const int count = static_cast<int>(std::min<int64_t>(kSpanLength, job.depth - k));
      widener.widen(job.first_row + row, job.first_k + k, count, values.data());
      Word* HWY_RESTRICT out = words + row * pitch + words_for(job.packing, k);
      if (job.packing == Packing::kFloats) {
        for (int i = 0; i < count; ++i) out[i] = bits_of(values[i]);
      } else {
        values[count] = 0;
        for (ptrdiff_t i = 0; i < (count + 1) / 2; ++i)
          out[i] = bf16_pair(values[2 * i], values[2 * i + 1]);
      }
    }
  }
  return widener.all_fit();
}

// For up to kSpanLength rows.
bool pack_across_k(const PackJob& job, Word* words, int64_t pitch) {
#if HWY_TARGET == HWY_AVX3
  if (PairCopier::takes(job, job.operand.transposed()))
    return PairCopier().across_k(job, words, pitch);
#endif
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  // Lines lie too far apart for the processor to foresee.
  if (const PackJob lines = job.transposed(); can_copy_floats(lines))
    return copy_floats(lines, words, pitch, 4);
#endif
  RunWidener widener(job, job.operand.transposed());
  HWY_ALIGN Floats low;
  HWY_ALIGN Floats high;
  const auto rows = static_cast<int>(job.rows);
  for (int k = 0; k < job.depth; k += job.packing == Packing::kPairs ? 2 : 1) {
    Word* HWY_RESTRICT out = words + words_for(job.packing, k) * pitch;
    widener.widen(job.first_k + k, job.first_row, rows, low.data());
    if (job.packing == Packing::kFloats) {
      for (int i = 0; i < rows; ++i) out[i] = bits_of(low[i]);
      continue;
    }
    if (k + 1 < job.depth) {
      widener.widen(job.first_k + k + 1, job.first_row, rows, high.data());
    } else {
      high.fill(0);
    }
    for (int i = 0; i < rows; ++i) out[i] = bf16_pair(low[i], high[i]);
  }
  return widener.all_fit();
}

void copy_panel(const Word* from, int64_t pitch, Word* to, int width, int words) {
  for (int64_t word = 0; word < words; ++word, from += pitch, to += width) {
    store_words(load_words(from), to);
    if (width > kLanes) store_words(load_words(from + kLanes), to + kLanes);
  }
}
