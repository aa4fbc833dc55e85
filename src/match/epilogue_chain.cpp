#include "match/epilogue_chain.hpp"

#include <algorithm>
#include <optional>

#include "graph/nodes.hpp"

namespace blockscale {
namespace {

using graph::Node;
using graph::TensorPtr;
using Link = EpilogueChain::Link;

TensorPtr output_of(const Link& link) { return outputs_of(*link.node).front(); }

class ChainFinder {
 public:
  ChainFinder(const Edges& edges, const std::unordered_set<const Node*>& free_nodes)
      : edges_(edges), free_nodes_(free_nodes) {}

  EpilogueChain from(const TensorPtr& sums) const {
    EpilogueChain chain{sums};
    extend(chain, kBothSides);
    if (const std::optional<EpilogueChain> gated = with_gate(chain)) {
      chain = *gated;
      extend(chain, 1);
    }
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

  std::optional<Link> link_after(const TensorPtr& tensor, uint8_t sides) const {
    const std::vector<const Node*> readers = readers_of(tensor);
    const auto* node = readers.size() == 1
                           ? std::get_if<graph::PointwiseAttributes>(&readers[0]->attributes)
                           : nullptr;
    if (node == nullptr || !with_epilogue_function({node->get_mode()}, [](const auto&) {}))
      return std::nullopt;
    // The binary modes among them commute.
    const TensorPtr operand =
        node->get_input_0() == tensor ? node->get_input_1() : node->get_input_0();
    const DataType type = edges_.storage_type(node->get_output_0());
    if (node->get_output_0()->get_dim() != tensor->get_dim() ||
        (!is_wide_float(type) && type != DataType::FP8_E4M3 && type != DataType::FP8_E5M2) ||
        (operand && !operand->get_value() && !is_wide_float(operand->get_data_type())))
      return std::nullopt;
    return Link{readers[0], operand, sides};
  }

  static bool fits(const std::vector<Link>& links) {
    const auto has_buffer = [](const Link& link) {
      return link.operand && !link.operand->get_value();
    };
    return links.size() <= Epilogue::kMostStages &&
           std::ranges::count_if(links, has_buffer) <= Epilogue::kMostOperands;
  }

  void extend(EpilogueChain& chain, uint8_t sides) const {
    while (const std::optional<Link> link = link_after(chain.output, sides)) {
      chain.links.push_back(*link);
      if (!fits(chain.links)) {
        chain.links.pop_back();
        return;
      }
      chain.output = output_of(*link);
    }
  }

  // Two slices that take every column once between them, as halves or by turns.
  bool add_slices(EpilogueChain& chain) const {
    chain.slices = readers_of(chain.output);
    const auto slice_at = [&](int side) {
      return std::get_if<graph::SliceAttributes>(&chain.slices[side]->attributes);
    };
    if (chain.slices.size() != 2 || slice_at(0) == nullptr || slice_at(1) == nullptr) return false;
    if (slice_at(0)->get_start() != 0) std::swap(chain.slices[0], chain.slices[1]);
    graph::Dims dims = chain.output->get_dim();
    if (dims.back() % 2 != 0) return false;
    dims.back() /= 2;
    const int64_t step = slice_at(0)->get_step().value_or(1);
    chain.gate_step = step == 2 ? 2 : 1;
    chain.gate_distance = step == 2 ? 1 : dims.back();
    const auto is_side = [&](int side) {
      const graph::SliceAttributes& slice = *slice_at(side);
      return slice.get_y()->get_dim() == dims && slice.get_start() == side * chain.gate_distance &&
             slice.get_step().value_or(1) == chain.gate_step;
    };
    return is_side(0) && is_side(1);
  }

  // Each side may have stages of its own, until one node takes both.
  std::optional<EpilogueChain> with_gate(EpilogueChain chain) const {
    if (!add_slices(chain)) return std::nullopt;
    for (Link& link : chain.links) link.is_before_gate = true;
    std::array<std::vector<Link>, 2> sides;
    for (int side = 0; side < 2; ++side) {
      TensorPtr tensor = outputs_of(*chain.slices[side]).front();
      for (std::optional<Link> link;
           sides[side].size() < Epilogue::kMostStages && (link = link_after(tensor, 1 << side));
           tensor = output_of(*link))
        sides[side].push_back(*link);
    }
    const auto join = std::ranges::find_first_of(sides[0], sides[1], {}, &Link::node, &Link::node);
    if (join == sides[0].end()) return std::nullopt;
    const Node* joining = join->node;
    for (const std::vector<Link>& links : sides)
      chain.links.insert(chain.links.end(), links.begin(),
                         std::ranges::find(links, joining, &Link::node));
    chain.links.push_back({.node = joining, .sides = 1, .joins_sides = true});
    chain.output = output_of(chain.links.back());
    return fits(chain.links) ? std::optional(chain) : std::nullopt;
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
