// The part of Graph that writes and reads its two stored forms.
#include "base/failure.hpp"
#include "graph/binary.hpp"
#include "graph/json.hpp"
#include "runtime/graph_state.hpp"

namespace blockscale::graph {
namespace {

template <class Form, class SomeGraph>
std::pair<Form, Error> serialized(SomeGraph& graph) {
  std::pair<Form, Error> result;
  result.second = graph.serialize(result.first);
  return result;
}

}  // namespace

const Model& Graph::State::model_to_store() {
  finish_model();
  return model;
}

const Model& Graph::State::model_to_store() const {
  if (!lowered) fail_invalid("a const graph must be built before it is serialized");
  return model;
}

Error Graph::serialize(std::string& json) {
  return guarded([&] { json = write_json(state().model_to_store()); });
}
Error Graph::serialize(std::string& json) const {
  return guarded([&] { json = write_json(state().model_to_store()); });
}
Error Graph::serialize(Bytes& bytes) {
  return guarded([&] { bytes = write_binary(state().model_to_store()); });
}
Error Graph::serialize(Bytes& bytes) const {
  return guarded([&] { bytes = write_binary(state().model_to_store()); });
}

std::pair<std::string, Error> Graph::to_json() { return serialized<std::string>(*this); }
std::pair<std::string, Error> Graph::to_json() const { return serialized<std::string>(*this); }
std::pair<Graph::Bytes, Error> Graph::to_binary() { return serialized<Bytes>(*this); }
std::pair<Graph::Bytes, Error> Graph::to_binary() const { return serialized<Bytes>(*this); }

Error Graph::deserialize(const std::string& json) {
  return guarded([&] { state().replace_model(read_json(json)); });
}

Error Graph::from_binary(const Bytes& bytes) {
  return guarded([&] { state().replace_model(read_binary(bytes)); });
}

Error Graph::deserialize(const Handle& handle, const std::string& json) {
  BLOCKSCALE_CHECK_ERROR(deserialize(json));
  return build_operation_graph(handle);
}

Error Graph::from_binary(const Handle& handle, const Bytes& bytes) {
  BLOCKSCALE_CHECK_ERROR(from_binary(bytes));
  return build_operation_graph(handle);
}

}  // namespace blockscale::graph
