#include "match/epilogue_chain.hpp"

#include <algorithm>
#include <optional>

#include "graph/nodes.hpp"
#include "match/attributes.hpp"

namespace blockscale {
namespace {

using graph::Node;
using graph::TensorPtr;
using enum PointwiseMode;

// A pointwise node, seen from the input that the sums reach.
struct Link {
  const Node* node;
  PointwiseOp op;
  TensorPtr operand;
  TensorPtr output;

  std::optional<float> constant() const {
    return operand && operand->get_value() ? std::optional(constant_of(*operand)) : std::nullopt;
  }
};

// False if the link is no step that the side can take next.
bool add_step(EpilogueSide& side, const Link& link) {
  const PointwiseOp& op = link.op;
  const std::optional<float> constant = link.constant();
  if (side.shift != 0) return false;
  if (op.mode == ADD && constant) {
    side.shift = *constant;
    return true;
  }
  if (side.activation != IDENTITY) return false;
  if (with_activation(op.mode, op.coefficient, [](const auto&) {})) {
    side.activation = op.mode;
    side.beta = op.coefficient;
    return true;
  }
  const EpilogueSide open;
  std::pair bounds(op.lower_clip, op.upper_clip);
  if (constant && (op.mode == MAX || op.mode == MIN)) {
    bounds = op.mode == MAX ? std::pair(*constant, open.upper) : std::pair(open.lower, *constant);
  } else if (op.mode != RELU_FWD || op.slope != 0) {
    return false;
  }
  const auto [lower, upper] = bounds;
  if (!(lower <= upper)) return false;
  side.lower = clamped(side.lower, lower, upper);
  side.upper = clamped(side.upper, lower, upper);
  side.clamps = true;
  return true;
}

class ChainFinder {
 public:
  ChainFinder(const Edges& edges, const std::unordered_set<const Node*>& free_nodes)
      : edges_(edges), free_nodes_(free_nodes) {}

  EpilogueChain from(const TensorPtr& sums) const {
    EpilogueChain chain{sums};
    Epilogue& epilogue = chain.epilogue;
    chain.scale = take_operand(chain, MUL);
    chain.bias = take_operand(chain, ADD);
    take_steps(chain, epilogue.sides[0]);
    epilogue.sides[1] = epilogue.sides[0];
    chain = with_gate(chain).value_or(chain);
    chain.last = take_operand(chain, MUL);
    epilogue.last_multiplies = chain.last != nullptr;
    if (!chain.last) chain.last = take_operand(chain, ADD);
    epilogue.is_present = !chain.nodes.empty();
    return chain;
  }

 private:
  // None if the values must be stored, or rounded.
  std::vector<const Node*> readers_of(const TensorPtr& tensor) const {
    const std::vector<const Node*> readers = edges_.only_readers(tensor);
    const bool are_free =
        std::ranges::all_of(readers, [&](const Node* node) { return free_nodes_.contains(node); });
    return are_free && edges_.storage_type(tensor) == DataType::FLOAT ? readers
                                                                      : std::vector<const Node*>();
  }

  std::optional<Link> link_after(const TensorPtr& tensor) const {
    const std::vector<const Node*> readers = readers_of(tensor);
    const auto* node = readers.size() == 1
                           ? std::get_if<graph::PointwiseAttributes>(&readers[0]->attributes)
                           : nullptr;
    if (node == nullptr) return std::nullopt;
    // The binary modes that an epilogue has all commute.
    const TensorPtr operand =
        node->get_input_0() == tensor ? node->get_input_1() : node->get_input_0();
    const DataType type = edges_.storage_type(node->get_output_0());
    if (node->get_output_0()->get_dim() != tensor->get_dim() ||
        (!is_wide_float(type) && type != DataType::FP8_E4M3 && type != DataType::FP8_E5M2) ||
        (operand && !operand->get_value() && !is_wide_float(operand->get_data_type())))
      return std::nullopt;
    return Link{readers[0], op_of(*node), operand, node->get_output_0()};
  }

  static void take(EpilogueChain& chain, const Link& link) {
    chain.nodes.push_back(link.node);
    chain.output = link.output;
  }

  // Null unless the next node has this mode.
  TensorPtr take_operand(EpilogueChain& chain, PointwiseMode mode) const {
    const std::optional<Link> link = link_after(chain.output);
    if (!link || link->op.mode != mode) return nullptr;
    take(chain, *link);
    return link->operand;
  }

  void take_steps(EpilogueChain& chain, EpilogueSide& side) const {
    while (const std::optional<Link> link = link_after(chain.output)) {
      if (!add_step(side, *link)) return;
      take(chain, *link);
    }
  }

  // Two slices that take every column once between them, as halves or by turns, then each side's
  // own steps, then their product.
  std::optional<EpilogueChain> with_gate(EpilogueChain chain) const {
    std::vector<const Node*> slices = readers_of(chain.output);
    const auto slice_at = [&](int side) {
      return std::get_if<graph::SliceAttributes>(&slices[side]->attributes);
    };
    graph::Dims dims = chain.output->get_dim();
    if (slices.size() != 2 || slice_at(0) == nullptr || slice_at(1) == nullptr ||
        dims.back() % 2 != 0)
      return std::nullopt;
    if (slice_at(0)->get_start() != 0) std::swap(slices[0], slices[1]);
    dims.back() /= 2;
    Epilogue& epilogue = chain.epilogue;
    const bool alternates = slice_at(0)->get_step() == 2;
    epilogue.gate_step = alternates ? 2 : 1;
    epilogue.gate_distance = alternates ? 1 : dims.back();
    std::array<TensorPtr, 2> ends;
    for (int side = 0; side < 2; ++side) {
      const graph::SliceAttributes& slice = *slice_at(side);
      if (slice.get_y()->get_dim() != dims || slice.get_start() != side * epilogue.gate_distance ||
          slice.get_step().value_or(1) != epilogue.gate_step)
        return std::nullopt;
      chain.nodes.push_back(slices[side]);
      chain.output = slice.get_y();
      take_steps(chain, epilogue.sides[side]);
      ends[side] = chain.output;
    }
    if (!link_after(ends[0]) || take_operand(chain, MUL) != ends[0]) return std::nullopt;
    return chain;
  }

  const Edges& edges_;
  const std::unordered_set<const Node*>& free_nodes_;
};

}  // namespace

EpilogueChain find_epilogue(const Edges& edges, const TensorPtr& sums,
                            const std::unordered_set<const Node*>& free_nodes) {
  return ChainFinder(edges, free_nodes).from(sums);
}

}  // namespace blockscale
