#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/failure.hpp"
#include "graph/nodes.hpp"
#include "graph/strides.hpp"

namespace blockscale::graph {
namespace {

// 0 for a mode that is not supported.
size_t arity(PointwiseMode mode) {
  using enum PointwiseMode;
  constexpr std::array kUnary{ABS,         CEIL,     ELU_FWD,  ERF,      EXP,
                              FLOOR,       GELU_FWD, IDENTITY, LOG,      GELU_APPROX_TANH_FWD,
                              LOGICAL_NOT, NEG,      RSQRT,    RELU_FWD, RECIPROCAL,
                              SIGMOID_FWD, SIN,      SQRT,     TAN,      SOFTPLUS_FWD,
                              SWISH_FWD,   TANH_FWD};
  constexpr std::array kBinary{ADD,        ADD_SQUARE, CMP_EQ,  CMP_GE, CMP_GT,
                               CMP_LE,     CMP_LT,     CMP_NEQ, DIV,    LOGICAL_AND,
                               LOGICAL_OR, MAX,        MIN,     MUL,    SUB};
  if (std::ranges::count(kUnary, mode) > 0) return 1;
  if (std::ranges::count(kBinary, mode) > 0) return 2;
  return mode == BINARY_SELECT ? 3 : 0;
}

void check_parameters(const PointwiseAttributes& node) {
  using enum PointwiseMode;
  const auto check = [&](const char* name, const auto& value, PointwiseMode owner) {
    if (!value) return;
    if (node.get_mode() != owner) {
      fail_invalid(describe_node(node), " sets ", name, " to ", *value, ", but its mode ",
                   node.get_mode(), " does not use it");
    }
    if (std::isnan(*value)) fail_invalid(describe_node(node), " sets ", name, " to NaN");
  };
  check("relu_lower_clip", node.get_relu_lower_clip(), RELU_FWD);
  check("relu_upper_clip", node.get_relu_upper_clip(), RELU_FWD);
  check("relu_lower_clip_slope", node.get_relu_lower_clip_slope(), RELU_FWD);
  check("swish_beta", node.get_swish_beta(), SWISH_FWD);
  check("elu_alpha", node.get_elu_alpha(), ELU_FWD);
  check("softplus_beta", node.get_softplus_beta(), SOFTPLUS_FWD);
  check("axis", node.get_axis(), GEN_INDEX);
  const float lower = node.get_relu_lower_clip().value_or(0.F);
  const float upper = node.get_relu_upper_clip().value_or(lower);
  if (upper < lower) {
    fail_invalid(describe_node(node), " has relu_upper_clip ", upper, " below its lower clip ",
                 lower);
  }
  if (node.get_softplus_beta() == 0.F) fail_invalid(describe_node(node), " has softplus_beta 0");
}

std::vector<TensorPtr> checked_inputs(const PointwiseAttributes& node) {
  if (node.get_mode() == PointwiseMode::NOT_SET) fail_unset(describe_node(node), " has no mode");
  const size_t count = arity(node.get_mode());
  if (count == 0) {
    fail(ErrorCode::GRAPH_NOT_SUPPORTED, describe_node(node), " has mode ", node.get_mode(),
         "; only forward arithmetic, comparison and activation modes are supported");
  }
  std::vector<TensorPtr> inputs{node.get_input_0(), node.get_input_1(), node.get_input_2()};
  for (size_t at = 0; at < inputs.size(); ++at) {
    if ((inputs[at] != nullptr) != (at < count)) {
      fail_invalid(describe_node(node), " has mode ", node.get_mode(), ", which takes ", count,
                   " input(s), but input ", at, at < count ? " is missing" : " is set");
    }
  }
  inputs.resize(count);
  return inputs;
}

Dims common_dims(const std::vector<TensorPtr>& inputs) {
  Dims common;
  for (const TensorPtr& input : inputs) {
    const Dims& dims = input->get_dim();
    if (dims.size() > common.size()) common.insert(common.begin(), dims.size() - common.size(), 1);
    const Dims before = common;
    std::ranges::transform(
        std::views::reverse(dims), std::views::reverse(common), common.rbegin(),
        [](int64_t extent, int64_t so_far) { return so_far == 1 ? extent : so_far; });
    if (!broadcasts_to(dims, common)) {
      fail_invalid(describe(*input), " has dims ", dims, ", which do not broadcast with ", before);
    }
  }
  return common;
}

}  // namespace

void infer(const PointwiseAttributes& node) {
  const std::vector<TensorPtr> inputs = checked_inputs(node);
  check_parameters(node);
  TensorAttributes& output = *node.get_output_0();
  infer_dims(output, common_dims(inputs), "the inputs of " + describe_node(node));
  if (!output.get_stride().empty()) return;
  const auto like = std::ranges::find(inputs, output.get_dim(), &TensorAttributes::get_dim);
  if (like == inputs.end()) {
    fail_unset(describe(output), " needs strides, since no input has its dims ", output.get_dim());
  }
  output.set_stride((*like)->get_stride());
}

}  // namespace blockscale::graph
