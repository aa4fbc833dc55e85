#include "graph/model.hpp"

#include <unordered_set>

#include "base/failure.hpp"
#include "base/sizes.hpp"

namespace blockscale::graph {
namespace {

std::vector<TensorPtr> attached(const Node& node, bool outputs) {
  std::vector<TensorPtr> tensors;
  std::visit(
      [&]<class Attributes>(const Attributes& attributes) {
        for (const auto& port : Kind<Attributes>::kPorts) {
          const TensorPtr& tensor = (attributes.*port.get)();
          if (tensor && port.is_output() == outputs) tensors.push_back(tensor);
        }
      },
      node.attributes);
  return tensors;
}

}  // namespace

std::vector<TensorPtr> inputs_of(const Node& node) { return attached(node, false); }
std::vector<TensorPtr> outputs_of(const Node& node) { return attached(node, true); }

std::vector<TensorPtr> tensors_of(const Model& model) {
  std::vector<TensorPtr> tensors;
  std::unordered_set<TensorPtr> seen;
  for (const Node& node : model.nodes) {
    for (const bool outputs : {false, true}) {
      for (const TensorPtr& tensor : attached(node, outputs)) {
        if (seen.insert(tensor).second) tensors.push_back(tensor);
      }
    }
  }
  return tensors;
}

std::string describe(const TensorAttributes& tensor) {
  return concat("tensor '", tensor.get_name(), "'",
                tensor.has_uid() ? concat(" (uid ", tensor.get_uid(), ")") : "");
}

void add_tensor(TensorsByUid& tensors, const TensorPtr& tensor) {
  const auto [owner, is_new] = tensors.emplace(tensor->get_uid(), tensor);
  if (!is_new) fail_invalid(describe(*tensor), " has the same uid as ", describe(*owner->second));
}

void check_node_count(size_t count) {
  if (count > kMaxNodes) fail_invalid("the graph has ", count, " nodes; the limit is ", kMaxNodes);
}

void check_stored_size(size_t bytes, std::string_view what) {
  if (bytes > size_t{16} << 20) fail_invalid(what, " has ", bytes, " bytes; the limit is 16 MiB");
}

void refuse_run_time_tensor(const std::string& tensor) {
  fail(ErrorCode::GRAPH_NOT_SUPPORTED, tensor,
       " is ragged or passed by value at run time; neither is supported");
}

void assign_uids(const Model& model) {
  const std::vector<TensorPtr> tensors = tensors_of(model);
  std::unordered_set<int64_t> taken;
  for (const TensorPtr& tensor : tensors) {
    if (tensor->has_uid()) taken.insert(tensor->get_uid());
  }
  int64_t next = 0;
  for (const TensorPtr& tensor : tensors) {
    if (tensor->has_uid()) continue;
    while (taken.contains(next)) ++next;
    tensor->set_uid(next++);
  }
}

}  // namespace blockscale::graph
