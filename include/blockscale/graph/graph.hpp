#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "blockscale/error.hpp"
#include "blockscale/graph/node_attributes.hpp"
#include "blockscale/graph/tensor_attributes.hpp"
#include "blockscale/handle.hpp"
#include "blockscale/plan.hpp"

namespace blockscale {

// No engine has knobs; these exist so that hipDNN programs compile.
struct Knob {
  std::string id;
};
struct KnobSetting {
  std::string id;
  std::variant<int64_t, double, std::string> value;
};

}  // namespace blockscale

namespace blockscale::graph {

// Describe, build, execute. The const methods may run from many threads at once.
class BLOCKSCALE_API Graph {
 public:
  using Modes = std::vector<HeuristicMode>;

  Graph();
  ~Graph();
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph&& other) noexcept;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  // A node copies the three types when it is added, so set them first.
  Graph& set_name(std::string name);
  Graph& set_io_data_type(DataType type);
  Graph& set_intermediate_data_type(DataType type);
  Graph& set_compute_data_type(DataType type);
  const std::string& get_name() const;
  DataType get_io_data_type() const;
  DataType get_intermediate_data_type() const;
  DataType get_compute_data_type() const;

  static TensorPtr tensor(const TensorAttributes& attributes);
  // A copy with no uid and a new name; null for null.
  static TensorPtr tensor_like(const TensorPtr& tensor, std::string name = "");

  // Outputs are virtual until set_output(true). Adding a node discards the plan.
  TensorPtr block_scale_dequantize(TensorPtr x, TensorPtr scale,
                                   BlockScaleDequantizeAttributes attributes);
  // Returns {y, scale}.
  std::array<TensorPtr, 2> block_scale_quantize(TensorPtr x,
                                                BlockScaleQuantizeAttributes attributes);
  TensorPtr matmul(TensorPtr a, TensorPtr b, MatmulAttributes attributes);
  TensorPtr pointwise(TensorPtr in0, PointwiseAttributes attributes);
  TensorPtr pointwise(TensorPtr in0, TensorPtr in1, PointwiseAttributes attributes);
  TensorPtr pointwise(TensorPtr in0, TensorPtr in1, TensorPtr in2, PointwiseAttributes attributes);
  TensorPtr slice(TensorPtr x, SliceAttributes attributes);

  // Checks the graph, and fills in the types, dims and strides that are not set.
  Error validate();

  // The four stages of build(), in order. The first gives out uids and validates; the second
  // returns GRAPH_NOT_SUPPORTED if every engine declines.
  Error build_operation_graph(const Handle& handle);
  Error create_execution_plans(const Modes& modes = {HeuristicMode::FALLBACK});
  Error check_support() const;
  Error build_plans(BuildPlanPolicy policy = BuildPlanPolicy::HEURISTICS_CHOICE);

  Error build(const Handle& handle, const Modes& modes = {HeuristicMode::FALLBACK},
              BuildPlanPolicy policy = BuildPlanPolicy::HEURISTICS_CHOICE,
              bool multithreaded = false);
  Error is_supported_ext(const Handle& handle, const Modes& modes = {HeuristicMode::FALLBACK});

  Error get_workspace_size(int64_t& bytes) const;
  // `workspace` may be null if its size is 0.
  Error execute(const Handle& handle, const std::unordered_map<int64_t, void*>& variant_pack,
                void* workspace) const;
  Error execute(const Handle& handle, const std::unordered_map<TensorPtr, void*>& variant_pack,
                void* workspace) const;
  // The result of build_plans().
  std::optional<Plan> get_plan() const;

  // The engines that take the graph, best first.
  Error get_ranked_engine_ids(std::vector<int64_t>& ids,
                              const Modes& modes = {HeuristicMode::FALLBACK});
  // The others and their reasons, from the last call that asked the engines.
  const std::vector<DeclinedEngine>& get_declined_engines() const;
  // If the preferred engine declines, the best of the others takes the graph.
  Graph& set_preferred_engine_id_ext(std::optional<int64_t> id);
  Graph& set_preferred_engine_id_ext(const std::string& name);
  std::optional<int64_t> get_preferred_engine_id_ext() const;
  // In place of create_execution_plans(): this engine, or an error.
  Error create_execution_plan_ext(int64_t id, const std::vector<KnobSetting>& settings = {});
  Error get_knobs_for_engine(int64_t id, std::vector<Knob>& knobs) const;

  // hipDNN's JSON. The non-const writers validate first; the const ones need a built graph.
  Error serialize(std::string& json);
  Error serialize(std::string& json) const;
  std::pair<std::string, Error> to_json();
  std::pair<std::string, Error> to_json() const;
  // Text that cannot be read leaves the graph as it was. With a handle, build_operation_graph()
  // follows.
  Error deserialize(const std::string& json);
  Error deserialize(const Handle& handle, const std::string& json);
  Error from_json(const std::string& json) { return deserialize(json); }
  Error from_json(const Handle& handle, const std::string& json) {
    return deserialize(handle, json);
  }

  // The same for hipDNN's FlatBuffers form, which refuses a graph that uses one of our additions.
  // Bytes that are no graph give UNSUPPORTED_GRAPH_FORMAT.
  using Bytes = std::vector<uint8_t>;
  Error serialize(Bytes& bytes);
  Error serialize(Bytes& bytes) const;
  std::pair<Bytes, Error> to_binary();
  std::pair<Bytes, Error> to_binary() const;
  Error deserialize(const Bytes& bytes) { return from_binary(bytes); }
  Error deserialize(const Handle& handle, const Bytes& bytes) { return from_binary(handle, bytes); }
  Error from_binary(const Bytes& bytes);
  Error from_binary(const Handle& handle, const Bytes& bytes);

  std::unordered_map<int64_t, TensorPtr> getTensorsByUid() const;
  std::unordered_map<std::string, TensorPtr> getTensorsByName() const;

 private:
  struct State;
  // A graph that was moved from reads as empty, and may be used again.
  State& state();
  const State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace blockscale::graph
