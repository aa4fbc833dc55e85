// The part of Graph that describes: settings and nodes.
#include "base/failure.hpp"
#include "graph/validate.hpp"
#include "runtime/graph_state.hpp"

namespace blockscale::graph {
namespace {

template <class Attributes>
void name_node(Attributes& node, const Model& model) {
  if (node.get_name().empty())
    node.set_name(concat(Kind<Attributes>::kName, "_", model.nodes.size()));
}

template <class Attributes>
TensorPtr named(TensorPtr tensor, const Attributes& node, const char* port) {
  if (tensor && tensor->get_name().empty()) tensor->set_name(concat(node.get_name(), "::", port));
  return tensor;
}

template <class Attributes>
TensorPtr new_output(const Attributes& node, const char* port) {
  return named(Graph::tensor(TensorAttributes().set_is_virtual(true)), node, port);
}

// The tensors for which the caller has no uid or name yet are left out.
template <class Key, class HasKey, class GetKey>
std::unordered_map<Key, TensorPtr> index_tensors(const Model& model, HasKey has_key, GetKey key) {
  std::unordered_map<Key, TensorPtr> tensors;
  for (const TensorPtr& tensor : tensors_of(model)) {
    if (std::invoke(has_key, *tensor)) tensors.emplace(std::invoke(key, *tensor), tensor);
  }
  return tensors;
}

}  // namespace

Graph::Graph() = default;
Graph::~Graph() = default;
Graph::Graph(Graph&& other) noexcept = default;
Graph& Graph::operator=(Graph&& other) noexcept = default;

Graph::State& Graph::state() {
  if (!state_) state_ = std::make_unique<State>();
  return *state_;
}

const Graph::State& Graph::state() const {
  static const State empty;
  return state_ ? *state_ : empty;
}

Graph& Graph::set_name(std::string name) {
  state().model.name = std::move(name);
  return *this;
}
Graph& Graph::set_io_data_type(DataType type) {
  state().model.types.io = type;
  return *this;
}
Graph& Graph::set_intermediate_data_type(DataType type) {
  state().model.types.intermediate = type;
  return *this;
}
Graph& Graph::set_compute_data_type(DataType type) {
  state().model.types.compute = type;
  return *this;
}
const std::string& Graph::get_name() const { return state().model.name; }
DataType Graph::get_io_data_type() const { return state().model.types.io; }
DataType Graph::get_intermediate_data_type() const { return state().model.types.intermediate; }
DataType Graph::get_compute_data_type() const { return state().model.types.compute; }

TensorPtr Graph::tensor(const TensorAttributes& attributes) {
  return std::make_shared<TensorAttributes>(attributes);
}

TensorPtr Graph::tensor_like(const TensorPtr& tensor, std::string name) {
  if (!tensor) return nullptr;
  return Graph::tensor(TensorAttributes(*tensor).clear_uid().set_name(std::move(name)));
}

TensorPtr Graph::block_scale_dequantize(TensorPtr x, TensorPtr scale,
                                        BlockScaleDequantizeAttributes attributes) {
  name_node(attributes, state().model);
  attributes.set_x(std::move(x)).set_scale(std::move(scale)).set_y(new_output(attributes, "Y"));
  state().add_node({attributes});
  return attributes.get_y();
}

std::array<TensorPtr, 2> Graph::block_scale_quantize(TensorPtr x,
                                                     BlockScaleQuantizeAttributes attributes) {
  name_node(attributes, state().model);
  attributes.set_x(std::move(x))
      .set_y(new_output(attributes, "Y"))
      .set_scale(new_output(attributes, "Scale"));
  state().add_node({attributes});
  return {attributes.get_y(), attributes.get_scale()};
}

TensorPtr Graph::matmul(TensorPtr a, TensorPtr b, MatmulAttributes attributes) {
  name_node(attributes, state().model);
  attributes.set_a(named(std::move(a), attributes, "A"))
      .set_b(named(std::move(b), attributes, "B"))
      .set_c(new_output(attributes, "C"));
  state().add_node({attributes});
  return attributes.get_c();
}

TensorPtr Graph::pointwise(TensorPtr in0, PointwiseAttributes attributes) {
  TensorPtr in1 = attributes.get_input_1();
  return pointwise(std::move(in0), std::move(in1), std::move(attributes));
}

TensorPtr Graph::pointwise(TensorPtr in0, TensorPtr in1, PointwiseAttributes attributes) {
  TensorPtr in2 = attributes.get_input_2();
  return pointwise(std::move(in0), std::move(in1), std::move(in2), std::move(attributes));
}

TensorPtr Graph::pointwise(TensorPtr in0, TensorPtr in1, TensorPtr in2,
                           PointwiseAttributes attributes) {
  name_node(attributes, state().model);
  attributes.set_input_0(named(std::move(in0), attributes, "IN_0"))
      .set_input_1(named(std::move(in1), attributes, "IN_1"))
      .set_input_2(named(std::move(in2), attributes, "IN_2"))
      .set_output_0(new_output(attributes, "OUT_0"));
  state().add_node({attributes});
  return attributes.get_output_0();
}

TensorPtr Graph::slice(TensorPtr x, SliceAttributes attributes) {
  name_node(attributes, state().model);
  attributes.set_x(named(std::move(x), attributes, "X")).set_y(new_output(attributes, "Y"));
  state().add_node({attributes});
  return attributes.get_y();
}

Error Graph::validate() {
  return guarded([&] { graph::validate(state().model); });
}

void Graph::State::finish_model() {
  assign_uids(model);
  graph::validate(model);
  require_real_output(model);
}

std::unordered_map<int64_t, TensorPtr> Graph::getTensorsByUid() const {
  return index_tensors<int64_t>(state().model, &TensorAttributes::has_uid,
                                &TensorAttributes::get_uid);
}

std::unordered_map<std::string, TensorPtr> Graph::getTensorsByName() const {
  const auto has_name = [](const TensorAttributes& tensor) { return !tensor.get_name().empty(); };
  return index_tensors<std::string>(state().model, has_name, &TensorAttributes::get_name);
}

}  // namespace blockscale::graph
