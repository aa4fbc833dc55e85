// The epilogue, and the elementwise problems but for quantize. Part of kernels.cpp.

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

// Calls visit(span) for each row's spans.
template <class Visit>
HWY_INLINE void for_each_span(const Patch& patch, const Visit& visit) {
  for (int64_t row = patch.first_row; row < patch.first_row + patch.rows; ++row) {
    for (int64_t done = 0; done < patch.columns; done += kSpanLength) {
      visit(Span{patch.batch, row, patch.first_column + done,
                 std::min<int64_t>(kSpanLength, patch.columns - done)});
    }
  }
}

void dequantize_run(const OperandMatrix& x, int64_t row, int64_t first, int count,
                    float* HWY_RESTRICT values) {
  HWY_ALIGN Floats scales;
  HWY_ALIGN Floats globals;
  load_line(x.data.row(row), first, count, values);
  load_line(x.scale.row(row), first, count, scales.data());
  load_line(x.global.row(row), first, count, globals.data());
  for (int i = 0; i < count; ++i) values[i] = dequantized(values[i], scales[i], globals[i]);
}

// The values change direction in squares. `x` has a row for each of the patch's columns.
void dequantize_across(const OperandMatrix& x, const Matrix& y, const Patch& patch) {
  constexpr int64_t kSide = 128;
  constexpr int64_t kBand = 16;
  HWY_ALIGN std::array<float, kBand * kSide> band;
  HWY_ALIGN std::array<float, kSide * kSide> square;
  const int64_t end_row = patch.first_row + patch.rows;
  const int64_t end = patch.first_column + patch.columns;
  for (int64_t first = patch.first_column; first < end; first += kSide) {
    const auto columns = static_cast<int>(std::min(kSide, end - first));
    for (int64_t row = patch.first_row; row < end_row; row += kSide) {
      const auto height = static_cast<int>(std::min(kSide, end_row - row));
      for (int64_t done = 0; done < columns; done += kBand) {
        const auto count = static_cast<int>(std::min(kBand, columns - done));
        for (int64_t at = 0; at < count; ++at) {
          prefetch_line(x.data.row(first + done + at + kBand), row, height);
          dequantize_run(x, first + done + at, row, height, &band[at * kSide]);
        }
        transpose(reinterpret_cast<const Word*>(band.data()), kSide,
                  reinterpret_cast<Word*>(&square[done]), kSide, count, height);
      }
      for (int64_t at = 0; at < height; ++at) {
        prefetch_line(y.row(row + at + kBand), first, columns);
        store_line(y.row(row + at), first, columns, &square[at * kSide]);
      }
    }
  }
}

void dequantize(const DequantizeProblem& problem, const Patch& patch) {
  const OperandMatrix x = matrix_at(problem.x, problem.shape, patch.batch);
  const Matrix y = matrix_at(problem.y, problem.shape, patch.batch);
  if (runs_across(problem.x.data, problem.shape)) {
    dequantize_across(x.transposed(), y, patch);
    return;
  }
  HWY_ALIGN Floats values;
  for_each_span(patch, [&](const Span& span) {
    dequantize_run(x, span.row, span.first, static_cast<int>(span.count), values.data());
    store_line(y.row(span.row), span.first, static_cast<int>(span.count), values.data());
  });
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

void pointwise(const PointwiseProblem& problem, const Patch& patch) {
  HWY_ALIGN std::array<Floats, 3> in;
  for_each_span(patch, [&](const Span& span) {
    for (size_t at = 0; at < in.size(); ++at)
      load_span(problem.in[at], problem.shape, span, in[at]);
    with_function(problem.op, [&in, count = span.count](auto function) {
      for (int64_t i = 0; i < count; ++i) in[0][i] = function(in[0][i], in[1][i], in[2][i]);
    });
    store_span(problem.out, problem.shape, span, in[0]);
  });
}

uint32_t largest_finite(const GlobalScaleProblem& problem, const Patch& patch) {
  const Matrix x = matrix_at(problem.x, problem.shape, patch.batch);
  HWY_ALIGN Floats values;
  uint32_t largest = 0;
  for_each_span(patch, [&](const Span& span) {
    prefetch_line(x.row(span.row), span.first + int64_t{4} * kSpanLength, span.count);
    load_line(x.row(span.row), span.first, static_cast<int>(span.count), values.data());
    uint32_t own = largest;
    for (int64_t i = 0; i < span.count; ++i) own = std::max(own, finite_magnitude_bits(values[i]));
    largest = own;
  });
  return largest;
}
