// Quantize. Blocks are divided by their scales as FP32, and then stored as any values are. Part of
// kernels.cpp.

HWY_INLINE uint32_t largest_magnitude(const float* values, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, magnitude_bits(values[i]));
  return largest;
}

// Of kBlocks neighbouring blocks, each in kLanes / kBlocks lanes.
template <int64_t kSize, int64_t kBlocks>
HWY_INLINE hn::Vec<WordTag> largest_magnitudes(const float* values) {
  const WordTag d;
  if constexpr (kBlocks == 1) {
    auto largest = hn::Zero(d);
    BLOCKSCALE_UNROLL for (int64_t at = 0; at < kSize; at += kLanes) largest =
        hn::Max(largest, hn::BitCast(d, hn::Abs(hn::LoadU(Tag(), values + at))));
    return largest;
  } else {
    const auto low = largest_magnitudes<kSize, kBlocks / 2>(values);
    const auto high = largest_magnitudes<kSize, kBlocks / 2>(values + kSize * kBlocks / 2);
    return hn::Max(ConcatEven(d, high, low), ConcatOdd(d, high, low));
  }
}

// Many blocks' scales, which are worked out in vectors.
struct BlockScales {
  using Words = std::array<uint32_t, kSpanLength>;
  HWY_ALIGN Words largest;
  HWY_ALIGN Floats globals;
  // What find() makes of those.
  HWY_ALIGN Words codes;
  HWY_ALIGN Floats operands;
  HWY_ALIGN Words kept;  // A mask, which clears the values of a NaN block.
  bool divides;

  template <class Rule>
  HWY_INLINE void find_each(int64_t count, const Rule& rule) {
#pragma GCC unroll 1
    for (int64_t at = 0; at < count; ++at) {
      // If it were constant, GCC might keep it in memory and not vectorise.
      BlockScale scale = rule(largest[at], globals[at]);
      codes[at] = scale.code;
      operands[at] = scale.operand;
      kept[at] = scale.is_nan ? 0 : ~0U;
    }
  }

  void find(const QuantizeProblem& problem, int64_t count) {
    TypeInfo element = type_info(problem.y.type);
    const ScaleRule rule = problem.rule;
    divides = problem.scale.type != DataType::FP8_E8M0;
    if (!divides) {
      find_each(count,
                [&](uint32_t amax, float) { return power_of_two_scale(element, rule, amax); });
    } else if (problem.scale.type == DataType::FP8_E4M3) {
      find_each(count, [&](uint32_t amax, float global) {
        return two_level_scale(element, amax, global);
      });
    } else {
      const TypeInfo type = type_info(problem.scale.type);
      find_each(count, [&](uint32_t amax, float) { return float_scale(element, type, amax); });
    }
  }

  template <bool kDivides>
  HWY_INLINE float scaled(int64_t block, float value) const {
    return float_of(bits_of(apply_scale({0, kDivides, operands[block]}, value)) & kept[block]);
  }
};

template <int64_t kSize, bool kDivides>
HWY_NOINLINE void scale_named_blocks(const QuantizeProblem& problem, float* values, int64_t blocks,
                                     BlockScales& scales) {
  // This reads values past the last block.
  for (int64_t first = 0; first < blocks; first += kLanes)
    hn::Store(largest_magnitudes<kSize, kLanes>(values + first * kSize), WordTag(),
              &scales.largest[first]);
  scales.find(problem, round_up(blocks, kLanes));
  for (int64_t block = 0; block < blocks; ++block) {
    const Vector operand = hn::Set(Tag(), scales.operands[block]);
    const Vector kept = broadcast(scales.kept[block]);
    BLOCKSCALE_UNROLL for (int64_t at = 0; at < kSize; at += kLanes, values += kLanes) {
      const Vector x = hn::LoadU(Tag(), values);
      hn::StoreU(hn::And(kDivides ? hn::Div(x, operand) : hn::Mul(x, operand), kept), Tag(),
                 values);
    }
  }
}

// For up to kSpanLength values, in room for that many.
void scale_blocks(const QuantizeProblem& problem, float* values, int64_t blocks,
                  BlockScales& scales) {
  const int64_t size = problem.block_size();
  const bool is_mx = size == 32 && problem.scale.type == DataType::FP8_E8M0;
  if (is_mx || (size == 16 && problem.scale.type == DataType::FP8_E4M3)) {
    (is_mx ? scale_named_blocks<32, false> : scale_named_blocks<16, true>)(problem, values, blocks,
                                                                           scales);
    return;
  }
  for (int64_t block = 0; block < blocks; ++block)
    scales.largest[block] = largest_magnitude(values + block * size, size);
  scales.find(problem, blocks);
  for (int64_t block = 0; block < blocks; ++block, values += size) {
    for (int64_t at = 0; at < size; ++at)
      values[at] = scales.divides ? scales.scaled<true>(block, values[at])
                                  : scales.scaled<false>(block, values[at]);
  }
}

HWY_INLINE void store_scales(const Line& line, int64_t first, int64_t count,
                             const uint32_t* codes) {
  const int bits = type_info(line.type).bits;
  const int64_t start = line.offset(first);
  uint8_t* HWY_RESTRICT base = line.base;
  if (bits == 8 && line.axis.stride == 1) {
    for (int64_t at = 0; at < count; ++at) base[start + at] = static_cast<uint8_t>(codes[at]);
    return;
  }
  for (int64_t at = 0; at < count; ++at)
    store_whole_code(base, start + at * line.axis.stride, bits, codes[at]);
}

// Quantizes the spans of one row.
class RowQuantizer {
 public:
  RowQuantizer(const QuantizeProblem& problem, const Span& span)
      : problem_(problem),
        codes_(line_of(problem.y, problem.shape, span)),
        scale_line_(line_of(problem.scale, problem.shape, span)) {
    const int64_t blocks = std::max<int64_t>(kSpanLength / problem.block_size(), kLanes);
    std::fill_n(scales_.globals.begin(), blocks,
                line_of(problem.global, problem.shape, span).load(0));
  }

  // `values` has room for kSpanLength, and is overwritten.
  void run(int64_t first, int count, float* values) {
    const int64_t blocks = quotient(count, problem_.block_size());
    scale_blocks(problem_, values, blocks, scales_);
    store_scales(scale_line_, first, blocks, scales_.codes.data());
    store_line(codes_, first, count, values);
  }

  // It is read twice.
  void run_long_block(const Line& x, int64_t first) {
    HWY_ALIGN Floats values;
    const auto for_each_piece = [&](const auto& use) {
      for (int64_t at = first; at < first + problem_.block_size(); at += kSpanLength) {
        const auto count =
            static_cast<int>(std::min<int64_t>(kSpanLength, first + problem_.block_size() - at));
        load_line(x, at, count, values.data());
        use(at, count);
      }
    };
    uint32_t amax = 0;
    for_each_piece([&](int64_t, int count) {
      amax = std::max(amax, largest_magnitude(values.data(), count));
    });
    const BlockScale scale = block_scale(type_info(codes_.type), type_info(scale_line_.type),
                                         problem_.rule, amax, scales_.globals[0]);
    store_scales(scale_line_, first, 1, &scale.code);
    for_each_piece([&](int64_t at, int count) {
      for (int i = 0; i < count; ++i) values[i] = apply_scale(scale, values[i]);
      store_line(codes_, at, count, values.data());
    });
  }

 private:
  const QuantizeProblem& problem_;
  Line codes_;
  Line scale_line_;
  BlockScales scales_;
};

// Short rows share the vectors in which scales are worked out.
void quantize_rows(const QuantizeProblem& problem, const Patch& patch, const float* values,
                   int64_t pitch) {
  const Matrix codes = matrix_at(problem.y, problem.shape, patch.batch);
  const Matrix scale_rows = matrix_at(problem.scale, problem.shape, patch.batch);
  const int64_t count = patch.columns;
  const int64_t blocks = count / problem.block_size();
  const int64_t together = kSpanLength / count;
  HWY_ALIGN Floats rows{};
  BlockScales scales;
  scales.globals.fill(1);
  Patch part = patch;
  for (int64_t done = 0; done < patch.rows; done += together) {
    part.first_row = patch.first_row + done;
    part.rows = std::min(together, patch.rows - done);
    for (int64_t row = 0; row < part.rows; ++row)
      std::copy_n(values + (done + row) * pitch, count, &rows[row * count]);
    scale_blocks(problem, rows.data(), part.rows * blocks, scales);
    for (int64_t row = 0; row < part.rows; ++row) {
      store_scales(scale_rows.row(part.first_row + row), patch.first_column, blocks,
                   &scales.codes[row * blocks]);
    }
    store_rows(codes, part, rows.data(), count);
  }
}

void quantize_along(const QuantizeProblem& problem, const Patch& patch) {
  const int64_t size = problem.block_size();
  HWY_ALIGN Floats values{};
  const int64_t step = std::max<int64_t>(kSpanLength / size, 1) * size;
  const int64_t end = patch.first_column + patch.columns;
  for (Span row{patch.batch, patch.first_row}; row.row < patch.first_row + patch.rows; ++row.row) {
    const Line x = line_of(problem.x, problem.shape, row);
    RowQuantizer quantizer(problem, row);
    for (int64_t first = patch.first_column; first < end; first += step) {
      if (size > kSpanLength) {
        quantizer.run_long_block(x, first);
        continue;
      }
      const auto count = static_cast<int>(std::min(step, end - first));
      prefetch_line(x, first + 4 * step, count);
      load_line(x, first, count, values.data());
      quantizer.run(first, count, values.data());
    }
  }
}
