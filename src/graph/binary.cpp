#include "graph/binary.hpp"

#include <cmath>
#include <cstring>

#include "base/failure.hpp"
#include "base/sizes.hpp"
#include "format/codec.hpp"
#include "graph/scalar_value.hpp"
#include "hipdnn_generated.h"

namespace blockscale::graph {
namespace {

using Builder = flatbuffers::FlatBufferBuilder;
using Dequantize = BlockScaleDequantizeAttributes;
using Quantize = BlockScaleQuantizeAttributes;
using enum DataType;

// By their numbers on the wire. The API has INT4 before the two FP6 types.
constexpr std::array kWireTypes{NOT_SET,  FLOAT,    HALF,          BFLOAT16,     DOUBLE,
                                UINT8,    INT32,    INT8,          FP8_E4M3,     FP8_E5M2,
                                FP8_E8M0, FP4_E2M1, FP6_E2M3,      FP6_E3M2,     INT4,
                                INT64,    BOOLEAN,  FP8_E4M3_FNUZ, FP8_E5M2_FNUZ};

// Writing.

[[noreturn]] void refuse(const std::string& owner, const std::string& what) {
  fail_invalid(owner, " has ", what, ", which hipDNN's binary form cannot hold");
}

int8_t wire_type(DataType type, const std::string& owner) {
  const auto* found = std::ranges::find(kWireTypes, type);
  if (found == kWireTypes.end()) refuse(owner, concat("the type ", type));
  return static_cast<int8_t>(found - kWireTypes.begin());
}

template <class Value>
flatbuffers::Optional<Value> to_wire(const std::optional<Value>& value) {
  // NOLINTNEXTLINE(bugprone-optional-value-conversion): FlatBuffers may have a type of its own.
  return value ? flatbuffers::Optional<Value>(*value) : flatbuffers::nullopt;
}

flatbuffers::Optional<int64_t> uid_of(const TensorPtr& tensor) {
  return to_wire(tensor ? std::optional(tensor->get_uid()) : std::nullopt);
}

// In the tensor's own type if that holds it, and else as a double.
std::pair<wire::Scalar, flatbuffers::Offset<void>> write_value(Builder& out, DataType type,
                                                               double value) {
  using enum wire::Scalar;
  const auto as = [&](wire::Scalar tag, const auto& scalar) {
    return std::pair(tag, out.CreateStruct(scalar).Union());
  };
  if (holds_as_integer(type, value)) {
    if (type == INT32) return as(as_int, wire::IntScalar(static_cast<int32_t>(value)));
    if (type == INT64) return as(as_long, wire::LongScalar(static_cast<int64_t>(value)));
    return as(type == UINT8 ? as_byte : as_bool, wire::ByteScalar(static_cast<uint8_t>(value)));
  }
  if (type == DOUBLE || static_cast<float>(value) != value)
    return as(as_double, wire::DoubleScalar(value));
  return as(type == HALF ? as_half : (type == BFLOAT16 ? as_bfloat16 : as_float),
            wire::FloatScalar(static_cast<float>(value)));
}

flatbuffers::Offset<wire::Tensor> write_tensor(Builder& out, const TensorAttributes& tensor) {
  std::pair<wire::Scalar, flatbuffers::Offset<void>> value{};
  if (const auto& given = tensor.get_value())
    value = write_value(out, tensor.get_data_type(), *given);
  const auto name = out.CreateString(tensor.get_name());
  const auto strides = out.CreateVector(tensor.get_stride());
  const auto dims = out.CreateVector(tensor.get_dim());
  return wire::CreateTensor(out, tensor.get_uid(), name,
                            wire_type(tensor.get_data_type(), describe(tensor)), strides, dims,
                            tensor.get_is_virtual(), value.first, value.second, false,
                            flatbuffers::nullopt, tensor.get_alignment());
}

template <class BlockScale>
void refuse_additions(const BlockScale& node) {
  if (node.get_global_scale()) refuse(describe_node(node), "a global scale");
  if (node.get_scale_layout() != ScaleLayout::PLAIN) refuse(describe_node(node), "a scale layout");
}

flatbuffers::Offset<wire::Dequantize> write_attributes(Builder& out, const Dequantize& node) {
  refuse_additions(node);
  if (node.get_fold_table()) refuse(describe_node(node), "a fold table");
  return wire::CreateDequantizeDirect(out, node.get_x()->get_uid(), node.get_scale()->get_uid(),
                                      node.get_y()->get_uid(), &node.get_block_size(),
                                      node.get_is_negative_scale());
}

flatbuffers::Offset<wire::Quantize> write_attributes(Builder& out, const Quantize& node) {
  refuse_additions(node);
  if (node.get_computed_global_scale()) refuse(describe_node(node), "a global scale");
  if (node.get_scale_rule() != ScaleRule::RCEIL) refuse(describe_node(node), "a scale rule");
  return wire::CreateQuantize(out, node.get_x()->get_uid(), node.get_y()->get_uid(),
                              node.get_scale()->get_uid(), node.get_block_size().value_or(0),
                              to_wire(node.get_axis()), node.get_transpose());
}

flatbuffers::Offset<wire::Matmul> write_attributes(Builder& out, const MatmulAttributes& node) {
  if (node.get_exact()) refuse(describe_node(node), "exact set");
  if (node.get_group_offsets()) refuse(describe_node(node), "group offsets");
  return wire::CreateMatmul(out, node.get_a()->get_uid(), node.get_b()->get_uid(),
                            node.get_c()->get_uid());
}

flatbuffers::Offset<wire::Pointwise> write_attributes(Builder& out,
                                                      const PointwiseAttributes& node) {
  return wire::CreatePointwise(
      out, static_cast<int8_t>(node.get_mode()), to_wire(node.get_relu_lower_clip()),
      to_wire(node.get_relu_upper_clip()), to_wire(node.get_relu_lower_clip_slope()),
      to_wire(node.get_axis()), node.get_input_0()->get_uid(), uid_of(node.get_input_1()),
      uid_of(node.get_input_2()), node.get_output_0()->get_uid(), to_wire(node.get_swish_beta()),
      to_wire(node.get_elu_alpha()), to_wire(node.get_softplus_beta()));
}

flatbuffers::Offset<wire::Matmul> write_attributes(Builder& /*out*/, const SliceAttributes& node) {
  refuse("the graph", describe_node(node));
}

template <class Table>
constexpr wire::Attributes tag_of(flatbuffers::Offset<Table>) {
  return wire::AttributesTraits<Table>::enum_value;
}

// Reading.

template <class Value>
std::optional<Value> from_wire(const flatbuffers::Optional<Value>& value) {
  // NOLINTNEXTLINE(bugprone-optional-value-conversion): as in to_wire().
  return value.has_value() ? std::optional(*value) : std::nullopt;
}

DataType type_from(int8_t number, const std::string& owner) {
  if (number < 0 || number >= std::ssize(kWireTypes))
    fail(ErrorCode::GRAPH_NOT_SUPPORTED, owner, " has the unknown data type ", +number);
  return kWireTypes.at(number);
}

// A later hipDNN may give them a meaning. `last` is the last field that we know.
void refuse_unknown_fields(const void* table, flatbuffers::voffset_t last,
                           const std::string& owner) {
  const auto* fields = static_cast<const flatbuffers::Table*>(table);
  const int end = flatbuffers::ReadScalar<flatbuffers::voffset_t>(fields->GetVTable());
  for (int field = last + 2; field < end; field += 2) {
    if (fields->CheckField(field))
      fail(ErrorCode::GRAPH_NOT_SUPPORTED, owner, " has the unknown field ", field / 2 - 2);
  }
}

double read_value(const wire::Tensor& tensor, DataType type, const std::string& owner) {
  using enum wire::Scalar;
  const void* value = tensor.value();
  if (value == nullptr) fail_invalid(owner, " has a scalar's type but no value");
  const auto as = [&]<class Number>(Number number) {
    std::memcpy(&number, value, sizeof number);
    return number;
  };
  switch (tensor.value_type()) {
    case as_float:
    case as_half:
    case as_bfloat16:
      return as(float{});
    case as_byte:  // An 8-bit value is stored as its code.
      return bit_width(type) == 8 && type != BOOLEAN
                 ? double{decode(type_info(type), as(uint8_t{}))}
                 : as(uint8_t{});
    case as_int:
      return as(int32_t{});
    case as_double:
      return as(double{});
    case as_long:
      return static_cast<double>(as(int64_t{}));
    case as_bool:
      return as(uint8_t{}) != 0 ? 1 : 0;
    default:
      fail(ErrorCode::GRAPH_NOT_SUPPORTED, owner, " has an unknown kind of scalar");
  }
}

class Reader {
 public:
  Model read(const wire::Graph& graph) {
    if (graph.overrides_shapes())
      fail(ErrorCode::GRAPH_NOT_SUPPORTED, "the graph's shapes are given at run time");
    Model model{
        copy<std::string>(graph.name()),
        {type_from(graph.io_type(), "the graph"), type_from(graph.intermediate_type(), "the graph"),
         type_from(graph.compute_type(), "the graph")},
        {},
        from_wire(graph.preferred_engine())};
    if (graph.tensors() == nullptr || graph.nodes() == nullptr)
      fail_unset("the graph lacks its tensors or its nodes");
    check_node_count(graph.nodes()->size());
    for (const wire::Tensor* tensor : *graph.tensors()) add_tensor(tensors_, read(*tensor));
    for (const wire::Node* node : *graph.nodes()) model.nodes.push_back({read(*node), model.types});
    return model;
  }

 private:
  // Many tables can point to one string, so what is copied has a limit of its own.
  template <class Container, class Vector>
  Container copy(const Vector* items) {
    constexpr size_t kOverhead = 16;
    copied_ += kOverhead + (items ? items->size() * sizeof(typename Container::value_type) : 0);
    check_stored_size(copied_, "the binary graph, once unpacked,");
    Container result(items ? items->size() : 0, 0);
    // The verifier does not see to the alignment of 64-bit items.
    if (items && !result.empty())
      std::memcpy(result.data(), items->Data(), result.size() * sizeof result[0]);
    return result;
  }

  TensorPtr read(const wire::Tensor& stored) {
    auto tensor = std::make_shared<TensorAttributes>();
    tensor->set_uid(stored.uid()).set_name(copy<std::string>(stored.name()));
    const std::string owner = describe(*tensor);
    const DataType type = type_from(stored.type(), owner);
    if (stored.is_passed_at_run_time() || stored.ragged_offsets().has_value())
      refuse_run_time_tensor(owner);
    refuse_unknown_fields(&stored, wire::Tensor::VT_ALIGNMENT, owner);
    if (stored.value_type() != wire::Scalar::NONE)
      tensor->set_value(read_value(stored, type, owner));
    tensor->set_data_type(type)
        .set_dim(copy<Dims>(stored.dims()))
        .set_stride(copy<Dims>(stored.strides()))
        .set_is_virtual(stored.is_virtual())
        .set_alignment(stored.alignment());
    return tensor;
  }

  decltype(Node::attributes) read(const wire::Node& stored) {
    const auto name = copy<std::string>(stored.name());
    owner_ = concat("node '", name, "'");
    refuse_unknown_fields(&stored, wire::Node::VT_ATTRIBUTES, owner_);
    const auto named = [&](auto node) {
      return node.set_name(name).set_compute_data_type(type_from(stored.compute_type(), owner_));
    };
    if (const auto* node = stored.attributes_as_Dequantize()) return named(read(*node));
    if (const auto* node = stored.attributes_as_Quantize()) return named(read(*node));
    if (const auto* node = stored.attributes_as_Matmul()) return named(read(*node));
    if (const auto* node = stored.attributes_as_Pointwise()) return named(read(*node));
    fail(ErrorCode::GRAPH_NOT_SUPPORTED, owner_, " is of kind ",
         static_cast<int>(stored.attributes_type()),
         "; expected block-scale quantize or dequantize, matmul or pointwise, with attributes");
  }

  TensorPtr port(const flatbuffers::Optional<int64_t>& uid) const {
    if (!uid.has_value()) return nullptr;
    if (!tensors_.contains(*uid)) fail_invalid(owner_, " uses uid ", *uid, ", which no tensor has");
    return tensors_.at(*uid);
  }

  Dequantize read(const wire::Dequantize& node) {
    refuse_unknown_fields(&node, wire::Dequantize::VT_IS_NEGATIVE_SCALE, owner_);
    return Dequantize()
        .set_x(port(node.x()))
        .set_scale(port(node.scale()))
        .set_y(port(node.y()))
        .set_block_size(copy<std::vector<int32_t>>(node.block_size()))
        .set_is_negative_scale(node.is_negative_scale());
  }

  Quantize read(const wire::Quantize& node) const {
    refuse_unknown_fields(&node, wire::Quantize::VT_TRANSPOSE, owner_);
    return Quantize()
        .set_x(port(node.x()))
        .set_y(port(node.y()))
        .set_scale(port(node.scale()))
        .set_block_size(node.block_size() == 0 ? std::nullopt : std::optional(node.block_size()))
        .set_axis(from_wire(node.axis()))
        .set_transpose(node.transpose());
  }

  // Some releases add estimates of its cost, which change no result.
  MatmulAttributes read(const wire::Matmul& node) const {
    return MatmulAttributes().set_a(port(node.a())).set_b(port(node.b())).set_c(port(node.c()));
  }

  PointwiseAttributes read(const wire::Pointwise& node) const {
    refuse_unknown_fields(&node, wire::Pointwise::VT_SOFTPLUS_BETA, owner_);
    if (node.mode() < 0 || node.mode() > static_cast<int>(PointwiseMode::TANH_FWD))
      fail(ErrorCode::GRAPH_NOT_SUPPORTED, owner_, " has the unknown mode ", +node.mode());
    return PointwiseAttributes()
        .set_mode(static_cast<PointwiseMode>(node.mode()))
        .set_input_0(port(node.in_0()))
        .set_input_1(port(node.in_1()))
        .set_input_2(port(node.in_2()))
        .set_output_0(port(node.out_0()))
        .set_axis(from_wire(node.axis()))
        .set_relu_lower_clip(from_wire(node.relu_lower_clip()))
        .set_relu_upper_clip(from_wire(node.relu_upper_clip()))
        .set_relu_lower_clip_slope(from_wire(node.relu_lower_clip_slope()))
        .set_swish_beta(from_wire(node.swish_beta()))
        .set_elu_alpha(from_wire(node.elu_alpha()))
        .set_softplus_beta(from_wire(node.softplus_beta()));
  }

  TensorsByUid tensors_;
  std::string owner_;  // The node that is being read.
  size_t copied_ = 0;
};

}  // namespace

std::vector<uint8_t> write_binary(const Model& model) {
  Builder out;
  std::vector<flatbuffers::Offset<wire::Tensor>> tensors;
  bool has_alignments = false;
  for (const TensorPtr& tensor : tensors_of(model)) {
    check_stored_size(out.GetSize() + tensor->get_name().size(), "the binary graph");
    tensors.push_back(write_tensor(out, *tensor));
    has_alignments |= tensor->get_alignment() != TensorAttributes().get_alignment();
  }
  std::vector<flatbuffers::Offset<wire::Node>> nodes;
  for (const Node& each : model.nodes) {
    std::visit(
        [&](const auto& node) {
          check_stored_size(out.GetSize() + node.get_name().size(), "the binary graph");
          const auto attributes = write_attributes(out, node);
          nodes.push_back(wire::CreateNode(out, out.CreateString(node.get_name()),
                                           wire_type(node.get_compute_data_type(), "a node"),
                                           tag_of(attributes), attributes.Union()));
        },
        each.attributes);
  }
  check_stored_size(out.GetSize() + model.name.size(), "the binary graph");
  const auto name = out.CreateString(model.name);
  const auto tensor_list = out.CreateVector(tensors);
  const auto node_list = out.CreateVector(nodes);
  // hipDNN then keeps the graph from plugins that know nothing of alignments.
  const wire::Version knows_alignments(1, 3, 0);
  out.Finish(wire::CreateGraph(out, name, wire_type(model.types.compute, "the graph"),
                               wire_type(model.types.intermediate, "the graph"),
                               wire_type(model.types.io, "the graph"), tensor_list, node_list,
                               to_wire(model.preferred_engine), false,
                               has_alignments ? &knows_alignments : nullptr));
  check_stored_size(out.GetSize(), "the binary graph");
  return {out.GetBufferPointer(), out.GetBufferPointer() + out.GetSize()};
}

Model read_binary(std::span<const uint8_t> bytes) {
  check_stored_size(bytes.size(), "the binary graph");
  flatbuffers::Verifier verifier(bytes.data(), bytes.size());
  if (!wire::VerifyGraphBuffer(verifier)) {
    fail(ErrorCode::UNSUPPORTED_GRAPH_FORMAT, "these ", bytes.size(),
         " bytes are not a whole graph in hipDNN's binary form");
  }
  return Reader().read(*wire::GetGraph(bytes.data()));
}

}  // namespace blockscale::graph
