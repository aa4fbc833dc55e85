// One span of each elementwise problem. Part of kernels.cpp.

using Floats = std::array<float, kSpanLength>;

HWY_INLINE Line line_of(const View& view, const Shape& shape, const Span& span) {
  return matrix_at(view, shape, span.batch).row(span.row);
}

HWY_INLINE void load_span(const View& view, const Shape& shape, const Span& span, Floats& values) {
  load_line(line_of(view, shape, span), span.first, static_cast<int>(span.count), values.data());
}

HWY_INLINE void store_span(const View& view, const Shape& shape, const Span& span,
                           const Floats& values) {
  store_line(line_of(view, shape, span), span.first, static_cast<int>(span.count), values.data());
}

void dequantize(const DequantizeProblem& problem, const Span& span) {
  HWY_ALIGN Floats values;
  HWY_ALIGN Floats scales;
  HWY_ALIGN Floats globals;
  load_span(problem.x.data, problem.shape, span, values);
  load_span(problem.x.scale, problem.shape, span, scales);
  load_span(problem.x.global, problem.shape, span, globals);
  for (int64_t i = 0; i < span.count; ++i)
    values[i] = dequantized(values[i], scales[i], globals[i]);
  store_span(problem.y, problem.shape, span, values);
}

void apply(const PointwiseOp& op, float* x, const float* y, int count) {
  with_epilogue_function(op, [&](auto function) {
    for (int i = 0; i < count; ++i) x[i] = function(x[i], y[i], 0.F);
  });
}

void pointwise(const PointwiseProblem& problem, const Span& span) {
  HWY_ALIGN std::array<Floats, 3> in;
  for (size_t at = 0; at < in.size(); ++at) load_span(problem.in[at], problem.shape, span, in[at]);
  with_function(problem.op, [&in, count = span.count](auto function) {
    for (int64_t i = 0; i < count; ++i) in[0][i] = function(in[0][i], in[1][i], in[2][i]);
  });
  store_span(problem.out, problem.shape, span, in[0]);
}

uint32_t largest_finite(const GlobalScaleProblem& problem, const Span& span) {
  HWY_ALIGN Floats values;
  load_span(problem.x, problem.shape, span, values);
  uint32_t largest = 0;
  for (int64_t i = 0; i < span.count; ++i)
    largest = std::max(largest, finite_magnitude_bits(values[i]));
  return largest;
}

template <class Count>
HWY_INLINE uint32_t largest_magnitude(const float* values, Count count) {
  uint32_t largest = 0;
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < static_cast<int64_t>(count); ++i) {
    const uint32_t magnitude = magnitude_bits(values[i]);
    largest = magnitude > largest ? magnitude : largest;
  }
  return largest;
}

template <class Count>
HWY_INLINE void scale_values(BlockScale scale, float* values, Count count) {
#pragma omp simd
  for (int64_t i = 0; i < static_cast<int64_t>(count); ++i)
    values[i] = apply_scale(scale, values[i]);
}

void quantize(const QuantizeProblem& problem, const Span& span) {
  const Shape& shape = problem.shape;
  const TypeInfo element = type_info(problem.y.type);
  const TypeInfo scale_type = type_info(problem.scale.type);
  const float global = line_of(problem.global, shape, span).load(0);
  const Line scales = line_of(problem.scale, shape, span);
  int64_t scale_offset = scales.offset(span.first);
  const auto write_next_scale = [&](uint32_t amax) __attribute__((always_inline)) {
    const BlockScale scale = block_scale(element, scale_type, problem.rule, amax, global);
    store_whole_code(scales.base, scale_offset, scale_type.bits, scale.code);
    scale_offset += scales.axis.stride;
    return scale;
  };

  HWY_ALIGN Floats values;
  if (span.count <= kSpanLength) {
    load_span(problem.x, shape, span, values);
    with_block_size(problem.block_size(), [&](auto block) {
      for (int64_t at = 0; at < span.count; at += block) {
        scale_values(write_next_scale(largest_magnitude(&values[at], block)), &values[at], block);
      }
    });
    store_span(problem.y, shape, span, values);
    return;
  }

  // One long block, read twice.
  const auto for_each_piece = [&](const auto& use) {
    for (int64_t at = 0; at < span.count; at += kSpanLength) {
      const Span piece{span.batch, span.row, span.first + at,
                       std::min<int64_t>(kSpanLength, span.count - at)};
      load_span(problem.x, shape, piece, values);
      use(piece);
    }
  };
  uint32_t amax = 0;
  for_each_piece([&](const Span& piece) {
    amax = std::max(amax, largest_magnitude(values.data(), piece.count));
  });
  const BlockScale scale = write_next_scale(amax);
  for_each_piece([&](const Span& piece) {
    scale_values(scale, values.data(), piece.count);
    store_span(problem.y, shape, piece, values);
  });
}
