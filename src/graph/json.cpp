#include "graph/json.hpp"

#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/failure.hpp"
#include "base/sizes.hpp"
#include "format/codec.hpp"
#include "graph/scalar_value.hpp"

namespace blockscale::graph {
namespace {

using Json = nlohmann::json;
using Dequantize = BlockScaleDequantizeAttributes;
using Quantize = BlockScaleQuantizeAttributes;
using Pointwise = PointwiseAttributes;

constexpr size_t kMaxDepth = 64;

struct FloatParameter {
  const char* key;
  const std::optional<float>& (Pointwise::*get)() const;
  Pointwise& (Pointwise::*set)(std::optional<float>);
};

constexpr std::array<FloatParameter, 6> kFloatParameters{{
    {"relu_lower_clip", &Pointwise::get_relu_lower_clip, &Pointwise::set_relu_lower_clip},
    {"relu_upper_clip", &Pointwise::get_relu_upper_clip, &Pointwise::set_relu_upper_clip},
    {"relu_lower_clip_slope", &Pointwise::get_relu_lower_clip_slope,
     &Pointwise::set_relu_lower_clip_slope},
    {"swish_beta", &Pointwise::get_swish_beta, &Pointwise::set_swish_beta},
    {"elu_alpha", &Pointwise::get_elu_alpha, &Pointwise::set_elu_alpha},
    {"softplus_beta", &Pointwise::get_softplus_beta, &Pointwise::set_softplus_beta},
}};

constexpr std::array<std::pair<DataType, std::string_view>, 8> kValueTypes{{
    {DataType::FLOAT, "Float32Value"},
    {DataType::HALF, "Float16Value"},
    {DataType::BFLOAT16, "BFloat16Value"},
    {DataType::UINT8, "Float8Value"},
    {DataType::INT32, "Int32Value"},
    {DataType::DOUBLE, "Float64Value"},
    {DataType::INT64, "Int64Value"},
    {DataType::BOOLEAN, "BoolValue"},
}};

std::string uid_key(std::string_view port) { return concat(port, "_tensor_uid"); }

template <class Attributes>
std::string type_name() {
  return concat(Kind<Attributes>::kName, "Attributes");
}

void refuse_fold_table(const Dequantize& node) {
  if (!node.get_fold_table()) return;
  fail_invalid(describe_node(node),
               " has a fold table, which belongs to one release and so has no JSON form");
}

// Writing.

double finite(double value, const std::string& what) {
  if (!std::isfinite(value)) fail_invalid(what, " is ", value, ", which JSON cannot hold");
  return value;
}

void write_value(const TensorAttributes& tensor, double value, Json& json) {
  using enum DataType;
  finite(value, "the value of " + describe(tensor));
  DataType type = tensor.get_data_type();
  const bool is_integer = type == BOOLEAN || type == UINT8 || type == INT32 || type == INT64;
  if (is_integer && !holds_as_integer(type, value)) type = DOUBLE;
  const auto* row =
      std::ranges::find(kValueTypes, type, &std::pair<DataType, std::string_view>::first);
  json["value_type"] = (row == kValueTypes.end() ? kValueTypes[0] : *row).second;
  if (type == BOOLEAN) {
    json["value"] = value != 0;
  } else if (holds_as_integer(type, value)) {
    json["value"] = static_cast<int64_t>(value);
  } else {
    json["value"] = value;
  }
}

Json write_tensor(const TensorAttributes& tensor) {
  Json json{{"uid", tensor.get_uid()},        {"name", tensor.get_name()},
            {"dims", tensor.get_dim()},       {"data_type", to_string(tensor.get_data_type())},
            {"strides", tensor.get_stride()}, {"virtual", tensor.get_is_virtual()}};
  if (tensor.get_alignment() != 16) json["alignment"] = tensor.get_alignment();
  if (const std::optional<double>& value = tensor.get_value()) write_value(tensor, *value, json);
  return json;
}

void write_scale_layout(ScaleLayout layout, Json& json) {
  if (layout != ScaleLayout::PLAIN) json["scale_layout"] = to_string(layout);
}

// Our additions are left out at their defaults, so that hipDNN reads what it could have written.
void write_settings(const Dequantize& node, Json& json) {
  refuse_fold_table(node);
  json["block_size"] = node.get_block_size();
  json["is_negative_scale"] = node.get_is_negative_scale();
  write_scale_layout(node.get_scale_layout(), json);
}

void write_settings(const Quantize& node, Json& json) {
  json["block_size"] = node.get_block_size().value_or(0);
  json["transpose"] = node.get_transpose();
  if (const std::optional<int64_t>& axis = node.get_axis()) json["axis"] = *axis;
  if (node.get_scale_rule() != ScaleRule::RCEIL)
    json["scale_rule"] = to_string(node.get_scale_rule());
  write_scale_layout(node.get_scale_layout(), json);
}

void write_settings(const MatmulAttributes& node, Json& json) {
  if (node.get_exact()) json["exact"] = true;
}

void write_settings(const Pointwise& node, Json& json) {
  Json& inputs = json["inputs"];
  inputs["operation"] = to_string(node.get_mode());
  for (const char* port : {"in_1", "in_2", "axis"}) inputs.emplace(uid_key(port), nullptr);
  for (const FloatParameter& parameter : kFloatParameters) {
    const std::optional<float>& value = (node.*parameter.get)();
    inputs[parameter.key] =
        value ? Json(finite(*value, concat(parameter.key, " of ", describe_node(node)))) : Json();
  }
}

void write_settings(const SliceAttributes& node, Json& json) {
  json["start"] = node.get_start();
  for (const auto& [key, value] :
       {std::pair("axis", node.get_axis()), {"end", node.get_end()}, {"step", node.get_step()}}) {
    if (value) json[key] = *value;
  }
}

template <class Attributes>
Json write_node(const Attributes& node) {
  Json json{{"name", node.get_name()},
            {"type", type_name<Attributes>()},
            {"compute_data_type", to_string(node.get_compute_data_type())}};
  for (const auto& port : Kind<Attributes>::kPorts) {
    if (const TensorPtr& tensor = (node.*port.get)()) {
      json[port.is_output() ? "outputs" : "inputs"][uid_key(port.name)] = tensor->get_uid();
    }
  }
  write_settings(node, json);
  return json;
}

// Reading.

// A first pass that builds nothing. It finds bad syntax, deep nesting, and repeated keys, of which
// the parser would silently keep one.
class FormChecker final : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_array(size_t count) override { return start_object(count); }
  bool end_array() override { return end_object(); }
  bool start_object(size_t /*count*/) override {
    if (keys_.size() == kMaxDepth)
      fail_invalid("graph JSON nests deeper than the limit of ", kMaxDepth);
    keys_.emplace_back();
    return true;
  }
  bool end_object() override {
    keys_.pop_back();
    return true;
  }
  bool key(string_t& key) override {
    if (!keys_.back().insert(key).second)
      fail_invalid("graph JSON repeats the key '", key, "' in one object");
    return true;
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    fail_invalid("the graph is not valid JSON: ", std::string_view(error.what()).substr(0, 400));
  }

 private:
  std::vector<std::set<std::string>> keys_;
};

std::string excerpt(const Json& value) {
  constexpr size_t kShown = 80;
  const std::string text = value.dump(-1, ' ', true);
  return text.size() > kShown ? text.substr(0, kShown) + "..." : text;
}

// Reads an object's keys with their types checked, and remembers which it has seen.
class Fields {
 public:
  Fields(const Json& object, std::string owner) : object_(&object), owner_(std::move(owner)) {
    if (!object.is_object()) fail_invalid(owner_, " is ", excerpt(object), "; expected an object");
  }

  const std::string& owner() const { return owner_; }
  void set_owner(std::string owner) { owner_ = std::move(owner); }

  // Null counts as absent.
  const Json* find(const std::string& key) {
    seen_.insert(key);
    const auto found = object_->find(key);
    return found == object_->end() || found->is_null() ? nullptr : &*found;
  }

  const Json& at(const std::string& key) {
    const Json* value = find(key);
    if (value == nullptr) fail_unset(owner_, " lacks the key '", key, "'");
    return *value;
  }

  const Json& list(const std::string& key) {
    expect(at(key).is_array(), key, at(key), "a list");
    return at(key);
  }

  template <class Value>
  Value get(const std::string& key) {
    return convert<Value>(key, at(key));
  }

  template <class Value>
  std::optional<Value> optional(const std::string& key) {
    const Json* value = find(key);
    return value ? std::optional(convert<Value>(key, *value)) : std::nullopt;
  }

  void refuse_unknown_keys() const {
    for (const auto& item : object_->items()) {
      if (!seen_.contains(item.key()))
        fail_invalid(owner_, " has the unknown key '", item.key(), "'");
    }
  }

  void expect(bool holds, const std::string& key, const Json& value,
              const std::string& expected) const {
    if (!holds)
      fail_invalid(owner_, ": '", key, "' holds ", excerpt(value), "; expected ", expected);
  }

 private:
  template <class Value>
  Value convert(const std::string& key, const Json& json) const {
    if constexpr (std::is_same_v<Value, bool>) {
      expect(json.is_boolean(), key, json, "true or false");
      return json.get<bool>();
    } else if constexpr (std::is_same_v<Value, std::string>) {
      expect(json.is_string(), key, json, "a string");
      return json.get<std::string>();
    } else if constexpr (std::is_enum_v<Value>) {
      if (const auto value = from_string<Value>(convert<std::string>(key, json))) return *value;
      fail_invalid(owner_, ": '", key, "' holds ", excerpt(json), "; expected one of ",
                   known_names<Value>());
    } else if constexpr (std::is_floating_point_v<Value>) {
      const bool fits = json.is_number() && std::isfinite(json.get<Value>());
      expect(fits, key, json, "a number within the range of its type");
      return json.get<Value>();
    } else if constexpr (std::is_integral_v<Value>) {
      const bool fits = json.is_number_unsigned()
                            ? std::in_range<Value>(json.get<uint64_t>())
                            : json.is_number_integer() && std::in_range<Value>(json.get<int64_t>());
      if (!fits) expect(false, key, json, concat("a whole number of ", 8 * sizeof(Value), " bits"));
      return json.get<Value>();
    } else {
      expect(json.is_array(), key, json, "a list");
      Value items;
      for (const Json& item : json) {
        items.push_back(convert<typename Value::value_type>(key, item));
      }
      return items;
    }
  }

  const Json* object_;
  std::string owner_;
  std::set<std::string> seen_;
};

std::optional<double> read_value(Fields& fields, DataType type) {
  const std::string name = fields.optional<std::string>("value_type").value_or("NONE");
  if (name == "NONE" && fields.find("value") == nullptr) return std::nullopt;
  const bool is_known =
      std::ranges::any_of(kValueTypes, [&](auto row) { return row.second == name; });
  fields.expect(is_known, "value_type", name, "the type of 'value', such as Float32Value");
  if (fields.at("value").is_boolean()) return fields.get<bool>("value") ? 1 : 0;
  // An 8-bit value is stored as its code.
  if (name == "Float8Value" && bit_width(type) == 8) {
    return decode(type_info(type), fields.get<uint8_t>("value"));
  }
  return fields.get<double>("value");
}

TensorPtr read_tensor(Fields fields) {
  auto tensor = std::make_shared<TensorAttributes>();
  tensor->set_uid(fields.get<int64_t>("uid")).set_name(fields.get<std::string>("name"));
  fields.set_owner(describe(*tensor));
  const auto type = fields.get<DataType>("data_type");
  if (const std::optional<double> value = read_value(fields, type)) tensor->set_value(*value);
  tensor->set_data_type(type)
      .set_dim(fields.get<Dims>("dims"))
      .set_stride(fields.get<Dims>("strides"))
      .set_is_virtual(fields.get<bool>("virtual"))
      .set_alignment(fields.optional<int64_t>("alignment").value_or(16));
  if (fields.optional<bool>("is_runtime_pass_by_value").value_or(false) ||
      fields.find("ragged_offset_tensor_uid") != nullptr) {
    refuse_run_time_tensor(fields.owner());
  }
  fields.refuse_unknown_keys();
  return tensor;
}

ScaleLayout read_scale_layout(Fields& fields) {
  return fields.optional<ScaleLayout>("scale_layout").value_or(ScaleLayout::PLAIN);
}

void read_settings(Dequantize& node, Fields& fields, Fields& /*inputs*/) {
  refuse_fold_table(node);
  using Sizes = std::vector<int32_t>;
  node.set_block_size(fields.optional<Sizes>("block_size").value_or(Sizes{}))
      .set_scale_layout(read_scale_layout(fields))
      .set_is_negative_scale(fields.optional<bool>("is_negative_scale").value_or(false));
}

void read_settings(Quantize& node, Fields& fields, Fields& /*inputs*/) {
  node.set_block_size(fields.optional<int32_t>("block_size"))
      .set_axis(fields.optional<int64_t>("axis"))
      .set_transpose(fields.optional<bool>("transpose").value_or(false))
      .set_scale_layout(read_scale_layout(fields))
      .set_scale_rule(fields.optional<ScaleRule>("scale_rule").value_or(ScaleRule::RCEIL));
}

void read_settings(MatmulAttributes& node, Fields& fields, Fields& /*inputs*/) {
  node.set_exact(fields.optional<bool>("exact").value_or(false));
}

void read_settings(Pointwise& node, Fields& /*fields*/, Fields& inputs) {
  node.set_mode(inputs.get<PointwiseMode>("operation"))
      .set_axis(inputs.optional<int64_t>(uid_key("axis")));
  for (const FloatParameter& parameter : kFloatParameters) {
    (node.*parameter.set)(inputs.optional<float>(parameter.key));
  }
}

void read_settings(SliceAttributes& node, Fields& fields, Fields& /*inputs*/) {
  node.set_axis(fields.optional<int64_t>("axis"))
      .set_start(fields.optional<int64_t>("start").value_or(0))
      .set_end(fields.optional<int64_t>("end"))
      .set_step(fields.optional<int64_t>("step"));
}

template <class Attributes>
Attributes read_attributes(Fields& fields, const TensorsByUid& tensors) {
  Attributes node;
  node.set_name(fields.get<std::string>("name"));
  fields.set_owner(describe_node(node));
  node.set_compute_data_type(fields.get<DataType>("compute_data_type"));
  Fields inputs(fields.at("inputs"), "'inputs' of " + fields.owner());
  Fields outputs(fields.at("outputs"), "'outputs' of " + fields.owner());
  for (const auto& port : Kind<Attributes>::kPorts) {
    Fields& side = port.is_output() ? outputs : inputs;
    const std::string key = uid_key(port.name);
    if (!port.is_required() && side.find(key) == nullptr) continue;
    const auto uid = side.get<int64_t>(key);
    side.expect(tensors.contains(uid), key, uid, "the uid of a listed tensor");
    (node.*port.set)(tensors.at(uid));
  }
  read_settings(node, fields, inputs);
  for (const Fields* each : {&fields, &inputs, &outputs}) each->refuse_unknown_keys();
  return node;
}

template <class... Kinds>
void read_node(std::variant<Kinds...>& attributes, Fields fields, const TensorsByUid& tensors) {
  const auto type = fields.get<std::string>("type");
  const bool is_known = ((type == type_name<Kinds>() &&
                          (attributes = read_attributes<Kinds>(fields, tensors), true)) ||
                         ...);
  if (!is_known) {
    fail(ErrorCode::GRAPH_NOT_SUPPORTED, fields.owner(), " has type ", excerpt(type),
         "; expected one of ", std::vector{type_name<Kinds>()...});
  }
}

}  // namespace

std::string write_json(const Model& model) {
  Json json{{"name", model.name},
            {"compute_data_type", to_string(model.types.compute)},
            {"io_data_type", to_string(model.types.io)},
            {"intermediate_data_type", to_string(model.types.intermediate)}};
  if (model.preferred_engine) json["preferred_engine_id"] = *model.preferred_engine;
  for (const TensorPtr& tensor : tensors_of(model))
    json["tensors"].push_back(write_tensor(*tensor));
  for (const Node& node : model.nodes) {
    json["nodes"].push_back(
        std::visit([](const auto& each) { return write_node(each); }, node.attributes));
  }
  std::string text;
  try {
    text = json.dump();
  } catch (const Json::type_error& error) {
    fail_invalid("a name in the graph is not UTF-8, which JSON cannot hold: ", error.what());
  }
  check_stored_size(text.size(), "the graph's JSON");
  return text;
}

Model read_json(const std::string& text) {
  check_stored_size(text.size(), "graph JSON");
  FormChecker checker;
  Json::sax_parse(text, &checker);
  const Json json = Json::parse(text);

  Fields fields(json, "the graph");
  Model model;
  model.name = fields.get<std::string>("name");
  model.types = {fields.get<DataType>("io_data_type"),
                 fields.get<DataType>("intermediate_data_type"),
                 fields.get<DataType>("compute_data_type")};
  model.preferred_engine = fields.optional<int64_t>("preferred_engine_id");
  const Json& nodes = fields.list("nodes");
  check_node_count(nodes.size());
  TensorsByUid tensors;
  for (const Json& entry : fields.list("tensors"))
    add_tensor(tensors, read_tensor({entry, concat("tensors[", tensors.size(), "]")}));
  for (const Json& entry : nodes) {
    Node node{{}, model.types};
    read_node(node.attributes, {entry, concat("nodes[", model.nodes.size(), "]")}, tensors);
    model.nodes.push_back(std::move(node));
  }
  return model;
}

}  // namespace blockscale::graph
