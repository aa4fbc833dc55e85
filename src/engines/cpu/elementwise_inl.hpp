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

void apply_epilogue(const MatmulProblem& problem, const Span& span,
                    const std::array<float*, 2>& sides) {
  const Epilogue& epilogue = problem.epilogue;
  const auto count = static_cast<int>(span.count);
  HWY_ALIGN Floats loaded;
  const auto combine = [count](float* values, const float* others, const auto& function) {
    for (int i = 0; i < count; ++i) values[i] = function(values[i], others[i]);
  };
  for (int side = 0; side < (epilogue.is_gated() ? 2 : 1); ++side) {
    float* values = sides[side];
    const auto apply_term = [&](const View& view, const auto& function) {
      if (!view.is_present()) return;
      load_line(epilogue.side_of(line_of(view, problem.shape, span), side), span.first, count,
                loaded.data());
      combine(values, loaded.data(), function);
    };
    apply_term(epilogue.scale, std::multiplies());
    apply_term(epilogue.bias, std::plus());
    epilogue.sides[side].for_each_step([values, count](auto step) {
      for (int i = 0; i < count; ++i) values[i] = step(values[i]);
    });
  }
  if (epilogue.is_gated()) combine(sides[0], sides[1], std::multiplies());
  if (!epilogue.last.is_present()) return;
  load_span(epilogue.last, problem.shape, span, loaded);
  combine(sides[0], loaded.data(), [&](float x, float y) { return epilogue.with_last(x, y); });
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

// Writes the scales of a span's blocks in turn.
class ScaleWriter {
 public:
  HWY_INLINE ScaleWriter(const QuantizeProblem& problem, const Span& span)
      : element_(type_info(problem.y.type)),
        type_(type_info(problem.scale.type)),
        rule_(problem.rule),
        global_(line_of(problem.global, problem.shape, span).load(0)),
        scales_(line_of(problem.scale, problem.shape, span)),
        offset_(scales_.offset(span.first)) {}

  HWY_INLINE BlockScale write(uint32_t amax) {
    const BlockScale scale = block_scale(element_, type_, rule_, amax, global_);
    store_whole_code(scales_.base, offset_, type_.bits, scale.code);
    offset_ += scales_.axis.stride;
    return scale;
  }

 private:
  TypeInfo element_;
  TypeInfo type_;
  ScaleRule rule_;
  float global_;
  Line scales_;
  int64_t offset_;
};

void quantize_values(const QuantizeProblem& problem, const Span& span, float* values) {
  ScaleWriter scales(problem, span);
  with_block_size(problem.block_size(), [&](auto block) {
    for (int64_t at = 0; at < span.count; at += block)
      scale_values(scales.write(largest_magnitude(&values[at], block)), &values[at], block);
  });
  store_line(line_of(problem.y, problem.shape, span), span.first, static_cast<int>(span.count),
             values);
}

void quantize(const QuantizeProblem& problem, const Span& span) {
  const Shape& shape = problem.shape;
  HWY_ALIGN Floats values;
  if (span.count <= kSpanLength) {
    load_span(problem.x, shape, span, values);
    quantize_values(problem, span, values.data());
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
  const BlockScale scale = ScaleWriter(problem, span).write(amax);
  for_each_piece([&](const Span& piece) {
    scale_values(scale, values.data(), piece.count);
    store_span(problem.y, shape, piece, values);
  });
}
