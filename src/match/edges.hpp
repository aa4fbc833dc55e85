// Who writes and who reads each tensor of a valid graph.
#pragma once

#include <unordered_map>
#include <vector>

#include "format/type_table.hpp"
#include "graph/model.hpp"

namespace blockscale {

class Edges {
 public:
  explicit Edges(const graph::Model& model) {
    for (const graph::Node& node : model.nodes) {
      for (const graph::TensorPtr& output : outputs_of(node)) producers_[output] = &node;
      for (const graph::TensorPtr& input : inputs_of(node)) readers_[input].push_back(&node);
    }
  }

  // Null for an input of the graph.
  const graph::Node* producer(const graph::TensorPtr& tensor) const {
    const auto found = producers_.find(tensor);
    return found == producers_.end() ? nullptr : found->second;
  }

  // Null also if the producer is of another kind.
  template <class Attributes>
  const Attributes* producer_as(const graph::TensorPtr& tensor) const {
    const graph::Node* node = producer(tensor);
    return node == nullptr ? nullptr : std::get_if<Attributes>(&node->attributes);
  }

  // An entry for each port that reads the tensor. A real tensor has the caller as well, and lists
  // none.
  std::vector<const graph::Node*> only_readers(const graph::TensorPtr& tensor) const {
    const auto found = readers_.find(tensor);
    if (!tensor->get_is_virtual() || found == readers_.end()) return {};
    return found->second;
  }

  // A virtual float tensor's type forces no rounding, unless it holds quantized data.
  DataType storage_type(const graph::TensorPtr& tensor) const {
    const bool is_unrounded = tensor->get_is_virtual() && is_wide_float(tensor->get_data_type()) &&
                              producer_as<graph::BlockScaleQuantizeAttributes>(tensor) == nullptr;
    return is_unrounded ? DataType::FLOAT : tensor->get_data_type();
  }

 private:
  std::unordered_map<graph::TensorPtr, const graph::Node*> producers_;
  std::unordered_map<graph::TensorPtr, std::vector<const graph::Node*>> readers_;
};

}  // namespace blockscale
