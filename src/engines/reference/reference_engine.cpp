#include "engines/reference/reference_engine.hpp"

#include <algorithm>

#include "format/scale_rules.hpp"
#include "problem/groups.hpp"

namespace blockscale::reference {
namespace {

struct Index {
  int64_t batch;
  int64_t row;
  int64_t column;
};

template <class Visit>
void for_each_index(const Shape& shape, int64_t column_step, const Visit& visit) {
  for (int64_t batch = 0; batch < shape.batches(); ++batch) {
    for (int64_t row = 0; row < shape.rows(); ++row) {
      for (int64_t column = 0; column < shape.columns(); column += column_step) {
        visit(Index{batch, row, column});
      }
    }
  }
}

float load(const View& view, const Shape& shape, const Index& at) {
  return matrix_at(view, shape, at.batch).row(at.row).load(at.column);
}

void store_code(const View& view, const Shape& shape, const Index& at, uint32_t code) {
  const int64_t offset = matrix_at(view, shape, at.batch).row(at.row).offset(at.column);
  blockscale::store_code(view.base, offset, type_info(view.type).bits, code);
}

void store(const View& view, const Shape& shape, const Index& at, float value) {
  store_code(view, shape, at, encode(type_info(view.type), value));
}

void run(const DequantizeProblem& p) {
  for_each_index(p.shape, 1, [&](const Index& at) {
    store(p.y, p.shape, at,
          dequantized(load(p.x.data, p.shape, at), load(p.x.scale, p.shape, at),
                      load(p.x.global, p.shape, at)));
  });
}

void run(const QuantizeProblem& p) {
  for_each_index(p.shape, p.block_size(), [&](const Index& first) {
    const int64_t end = first.column + p.block_size();
    uint32_t amax = 0;
    for (Index at = first; at.column < end; ++at.column) {
      amax = std::max(amax, magnitude_bits(load(p.x, p.shape, at)));
    }
    const BlockScale scale = block_scale(type_info(p.y.type), type_info(p.scale.type), p.rule, amax,
                                         load(p.global, p.shape, first));
    store_code(p.scale, p.shape, first, scale.code);
    for (Index at = first; at.column < end; ++at.column) {
      store(p.y, p.shape, at, apply_scale(scale, load(p.x, p.shape, at)));
    }
  });
}

void run(const GlobalScaleProblem& p) {
  const Shape groups = p.groups();
  for_each_index(groups, 1, [&](const Index& at) { store(p.global, groups, at, 0); });
  for_each_index(p.shape, 1, [&](const Index& at) {
    const float magnitude = float_of(finite_magnitude_bits(load(p.x, p.shape, at)));
    store(p.global, p.shape, at, std::max(load(p.global, p.shape, at), magnitude));
  });
  for_each_index(groups, 1, [&](const Index& at) {
    const uint32_t amax = bits_of(load(p.global, groups, at));
    store(p.global, groups, at, global_scale(type_info(p.element), amax));
  });
}

void run(const PointwiseProblem& p) {
  for_each_index(p.shape, 1, [&](const Index& at) {
    const float x = load(p.in[0], p.shape, at);
    const float y = load(p.in[1], p.shape, at);
    const float z = load(p.in[2], p.shape, at);
    float result = 0;
    with_function(p.op, [&](auto function) { result = function(x, y, z); });
    store(p.out, p.shape, at, result);
  });
}

float product_at(const MatmulProblem& p, const Index& at) {
  const OperandMatrix a = matrix_at(p.a, p.shape, at.batch);
  const OperandMatrix b = matrix_at(p.b, p.shape, at.batch);
  double sum = p.bias.is_present() ? load(p.bias, p.shape, at) : 0;
  for (int64_t k = 0; k < p.k; ++k) sum += a.real_value(at.row, k) * b.real_value(at.column, k);
  return static_cast<float>(sum);
}

// `has_sums` is off for a row that no group takes.
void store_result(const MatmulProblem& p, const Index& at, bool has_sums) {
  const Epilogue& epilogue = p.epilogue;
  std::array<SumPair, 1> pairs{};
  for (int side = 0; side < (epilogue.is_gated() ? 2 : 1); ++side) {
    const Index sum{at.batch, at.row, epilogue.sum_column(at.column, side)};
    pairs[0][side] = (has_sums ? product_at(p, sum) : 0) * load(epilogue.scale, p.shape, sum) +
                     load(epilogue.bias, p.shape, sum);
  }
  activate(epilogue, pairs);
  store(p.c, p.shape, at, epilogue.with_last(pairs[0][0], load(epilogue.last, p.shape, at)));
}

void run(const MatmulProblem& p) {
  const Shape results = p.result_shape();
  if (!p.is_grouped()) {
    for_each_index(results, 1, [&](const Index& at) { store_result(p, at, true); });
    return;
  }
  const std::vector<int64_t> bounds = checked_group_bounds(p);
  for_each_index({2, {results.rows(), results.columns()}}, 1, [&](const Index& at) {
    const int64_t group = std::ranges::upper_bound(bounds, at.row) - bounds.begin() - 1;
    store_result(p, {group, at.row, at.column}, at.row < bounds.back());
  });
}

}  // namespace

Answer plan(const Problem& problem) {
  return std::visit(
      [](const auto& each) {
        return host_step("scalar", each, [](const auto& bound) { run(bound); });
      },
      problem);
}

}  // namespace blockscale::reference
