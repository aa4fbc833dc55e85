#include "graph/validate.hpp"

#include <set>
#include <unordered_map>

#include "base/failure.hpp"
#include "base/indices.hpp"
#include "base/sizes.hpp"
#include "graph/nodes.hpp"
#include "graph/strides.hpp"

namespace blockscale::graph {
namespace {

using Producers = std::unordered_map<TensorPtr, size_t>;

std::string describe(const Node& node) {
  return std::visit([](const auto& attributes) { return describe_node(attributes); },
                    node.attributes);
}

template <class Attributes>
void check_ports(const Attributes& node) {
  for (const auto& port : Kind<Attributes>::kPorts) {
    if (port.is_required() && !(node.*port.get)()) {
      fail_unset(describe_node(node), " has no tensor ", port.name);
    }
  }
}

void check_uids(const Model& model) {
  TensorsByUid owners;
  for (const TensorPtr& tensor : tensors_of(model)) {
    if (tensor->has_uid()) add_tensor(owners, tensor);
  }
}

Producers find_producers(const std::vector<Node>& nodes) {
  Producers producers;
  for (size_t at = 0; at < nodes.size(); ++at) {
    for (const TensorPtr& output : outputs_of(nodes[at])) {
      const auto [first, is_new] = producers.emplace(output, at);
      if (!is_new) {
        fail_invalid(graph::describe(*output), " is written twice, by ",
                     describe(nodes[first->second]), " and by ", describe(nodes[at]));
      }
    }
  }
  return producers;
}

// Keeps the user's order wherever the edges allow.
void sort_topologically(std::vector<Node>& nodes) {
  const Producers producers = find_producers(nodes);
  std::vector<std::vector<size_t>> consumers(nodes.size());
  std::vector<int> waiting(nodes.size());
  std::set<size_t> ready;
  for (size_t at = 0; at < nodes.size(); ++at) {
    for (const TensorPtr& input : inputs_of(nodes[at])) {
      if (!producers.contains(input)) continue;
      consumers[producers.at(input)].push_back(at);
      ++waiting[at];
    }
    if (waiting[at] == 0) ready.insert(at);
  }
  std::vector<Node> sorted;
  while (!ready.empty()) {
    const size_t at = ready.extract(ready.begin()).value();
    sorted.push_back(nodes[at]);
    for (const size_t consumer : consumers[at]) {
      if (--waiting[consumer] == 0) ready.insert(consumer);
    }
  }
  for (size_t at = 0; at < nodes.size(); ++at) {
    if (waiting[at] > 0)
      fail_invalid("the graph has a cycle, on which ", describe(nodes[at]), " depends");
  }
  nodes = std::move(sorted);
}

// Two nodes are connected if they share a tensor.
void check_connected(const std::vector<Node>& nodes) {
  std::vector<size_t> parent = indices(nodes.size());
  const auto root = [&](size_t at) {
    while (parent[at] != at) at = parent[at] = parent[parent[at]];
    return at;
  };
  Producers first_user = find_producers(nodes);
  for (size_t at = 0; at < nodes.size(); ++at) {
    for (const TensorPtr& input : inputs_of(nodes[at])) {
      parent[root(at)] = root(first_user.emplace(input, at).first->second);
    }
  }
  for (size_t at = 1; at < nodes.size(); ++at) {
    if (root(at) != root(0)) {
      fail_invalid("the graph is not connected: nothing links ", describe(nodes[at]), " to ",
                   describe(nodes[0]));
    }
  }
}

void fill_type(TensorAttributes& tensor, const DefaultTypes& types) {
  if (tensor.get_data_type() == DataType::NOT_SET) {
    tensor.set_data_type(tensor.get_is_virtual() ? types.intermediate : types.io);
  }
}

void check_computable(const TensorAttributes& tensor) {
  const DataType type = tensor.get_data_type();
  const bool is_scalar = tensor.get_value().has_value() && bit_width(type) > 0;
  if (type != DataType::NOT_SET && type_info(type).encoding == Encoding::kUnsupported &&
      !is_scalar) {
    fail(ErrorCode::GRAPH_NOT_SUPPORTED, graph::describe(tensor), " has type ", type,
         ", which the compute type, float, cannot hold");
  }
}

bool is_group_offsets(const Node& node, const TensorPtr& input) {
  const auto* matmul = std::get_if<MatmulAttributes>(&node.attributes);
  return matmul != nullptr && matmul->get_group_offsets() == input;
}

void check_graph_input(const TensorAttributes& tensor) {
  throw_if_bad(tensor.validate());
  if (tensor.get_is_virtual()) {
    fail_invalid(graph::describe(tensor), " is virtual, but no node writes it");
  }
}

void check_output(const TensorAttributes& tensor) {
  throw_if_bad(tensor.validate());
  if (tensor.get_value())
    fail_invalid(graph::describe(tensor), " is an output but has a scalar value");
  if (!tensor.get_is_virtual() && !has_distinct_elements(tensor.get_dim(), tensor.get_stride())) {
    fail_invalid(graph::describe(tensor), " is an output whose axes overlap: dims ",
                 tensor.get_dim(), ", strides ", tensor.get_stride());
  }
}

template <class Attributes>
void check_compute_type(Attributes& node, const DefaultTypes& types) {
  if (node.get_compute_data_type() == DataType::NOT_SET) node.set_compute_data_type(types.compute);
  const DataType type = node.get_compute_data_type();
  if (type == DataType::NOT_SET) {
    fail_unset(describe_node(node), " has no compute type, and the graph gave it none");
  }
  if (type != DataType::FLOAT) {
    fail_invalid(describe_node(node), " has compute type ", type, "; expected float");
  }
}

}  // namespace

void validate(Model& model) {
  check_node_count(model.nodes.size());
  for (const Node& node : model.nodes) {
    std::visit([](const auto& attributes) { check_ports(attributes); }, node.attributes);
  }
  check_uids(model);
  sort_topologically(model.nodes);
  check_connected(model.nodes);

  const Producers producers = find_producers(model.nodes);
  for (Node& node : model.nodes) {
    for (const TensorPtr& input : inputs_of(node)) {
      if (producers.contains(input)) continue;
      fill_type(*input, node.types);
      if (!is_group_offsets(node, input)) check_computable(*input);
      check_graph_input(*input);
    }
    const std::vector<TensorPtr> outputs = outputs_of(node);
    for (const TensorPtr& output : outputs) {
      fill_type(*output, node.types);
      check_computable(*output);
    }
    std::visit(
        [&](auto& attributes) {
          infer(attributes);
          check_compute_type(attributes, node.types);
        },
        node.attributes);
    for (const TensorPtr& output : outputs) check_output(*output);
  }
}

void require_real_output(const Model& model) {
  if (model.nodes.empty()) fail_invalid("the graph has no nodes");
  for (const Node& node : model.nodes) {
    for (const TensorPtr& output : outputs_of(node)) {
      if (!output->get_is_virtual()) return;
    }
  }
  fail_invalid(
      "the graph has no real output: ", graph::describe(*outputs_of(model.nodes.back())[0]),
      " is virtual like all the others; call set_output(true) on a result");
}

}  // namespace blockscale::graph
