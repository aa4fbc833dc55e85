// A graph as the user described it.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <variant>
#include <vector>

#include "blockscale/graph/node_attributes.hpp"

namespace blockscale::graph {

using Dims = std::vector<int64_t>;

struct DefaultTypes {
  DataType io = DataType::NOT_SET;
  DataType intermediate = DataType::NOT_SET;
  DataType compute = DataType::NOT_SET;
};

struct Node {
  std::variant<BlockScaleDequantizeAttributes, BlockScaleQuantizeAttributes, MatmulAttributes,
               PointwiseAttributes, SliceAttributes>
      attributes;
  DefaultTypes types;  // The graph's, when the node was added.
};

struct Model {
  std::string name;
  DefaultTypes types;
  std::vector<Node> nodes;
  std::optional<int64_t> preferred_engine;
};

enum class Role { kInput, kOptionalInput, kOutput, kOptionalOutput };

// A place on a node where a tensor attaches. `name` is the stem of its JSON key.
template <class Attributes>
struct Port {
  std::string_view name;
  Role role;
  const TensorPtr& (Attributes::*get)() const;
  Attributes& (Attributes::*set)(TensorPtr);

  constexpr bool is_output() const {
    return role == Role::kOutput || role == Role::kOptionalOutput;
  }
  constexpr bool is_required() const { return role == Role::kInput || role == Role::kOutput; }
};

// hipDNN's name for a kind of node, and its ports.
template <class Attributes>
struct Kind;

template <>
struct Kind<BlockScaleDequantizeAttributes> {
  using A = BlockScaleDequantizeAttributes;
  static constexpr std::string_view kName = "BlockScaleDequantize";
  static constexpr std::array<Port<A>, 5> kPorts{{
      {"x", Role::kInput, &A::get_x, &A::set_x},
      {"scale", Role::kInput, &A::get_scale, &A::set_scale},
      {"global_scale", Role::kOptionalInput, &A::get_global_scale, &A::set_global_scale},
      {"fold_table", Role::kOptionalInput, &A::get_fold_table, &A::set_fold_table},
      {"y", Role::kOutput, &A::get_y, &A::set_y},
  }};
};

template <>
struct Kind<BlockScaleQuantizeAttributes> {
  using A = BlockScaleQuantizeAttributes;
  static constexpr std::string_view kName = "BlockScaleQuantize";
  static constexpr std::array<Port<A>, 5> kPorts{{
      {"x", Role::kInput, &A::get_x, &A::set_x},
      {"global_scale", Role::kOptionalInput, &A::get_global_scale, &A::set_global_scale},
      {"y", Role::kOutput, &A::get_y, &A::set_y},
      {"scale", Role::kOutput, &A::get_scale, &A::set_scale},
      {"computed_global_scale", Role::kOptionalOutput, &A::get_computed_global_scale,
       &A::set_computed_global_scale},
  }};
};

template <>
struct Kind<MatmulAttributes> {
  using A = MatmulAttributes;
  static constexpr std::string_view kName = "Matmul";
  static constexpr std::array<Port<A>, 5> kPorts{{
      {"a", Role::kInput, &A::get_a, &A::set_a},
      {"b", Role::kInput, &A::get_b, &A::set_b},
      {"group_offsets", Role::kOptionalInput, &A::get_group_offsets, &A::set_group_offsets},
      {"group_bias", Role::kOptionalInput, &A::get_group_bias, &A::set_group_bias},
      {"c", Role::kOutput, &A::get_c, &A::set_c},
  }};
};

template <>
struct Kind<PointwiseAttributes> {
  using A = PointwiseAttributes;
  static constexpr std::string_view kName = "Pointwise";
  static constexpr std::array<Port<A>, 4> kPorts{{
      {"in_0", Role::kInput, &A::get_input_0, &A::set_input_0},
      {"in_1", Role::kOptionalInput, &A::get_input_1, &A::set_input_1},
      {"in_2", Role::kOptionalInput, &A::get_input_2, &A::set_input_2},
      {"out_0", Role::kOutput, &A::get_output_0, &A::set_output_0},
  }};
};

template <>
struct Kind<SliceAttributes> {
  using A = SliceAttributes;
  static constexpr std::string_view kName = "Slice";
  static constexpr std::array<Port<A>, 2> kPorts{{
      {"x", Role::kInput, &A::get_x, &A::set_x},
      {"y", Role::kOutput, &A::get_y, &A::set_y},
  }};
};

// The tensors that are set, in port order.
std::vector<TensorPtr> inputs_of(const Node& node);
std::vector<TensorPtr> outputs_of(const Node& node);
// Each tensor once, in order of first appearance.
std::vector<TensorPtr> tensors_of(const Model& model);

// How messages name a tensor or a node.
std::string describe(const TensorAttributes& tensor);
template <class Attributes>
std::string describe_node(const Attributes& node) {
  return std::string(Kind<Attributes>::kName) + " node '" + node.get_name() + "'";
}

// What the readers of stored graphs share. All throw Failure.
using TensorsByUid = std::unordered_map<int64_t, TensorPtr>;
void add_tensor(TensorsByUid& tensors, const TensorPtr& tensor);
void check_node_count(size_t count);
void check_stored_size(size_t bytes, std::string_view what);
[[noreturn]] void refuse_run_time_tensor(const std::string& tensor);

// Gives each tensor that has no uid the lowest free one, in order of first appearance.
void assign_uids(const Model& model);

}  // namespace blockscale::graph
