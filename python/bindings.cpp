// The public C++ API as the module blockscale._core. Enumerations cross as their names.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "calls.hpp"

namespace {

namespace nb = nanobind;
using namespace blockscale;
using namespace blockscale::graph;
using namespace blockscale::python;
using namespace nb::literals;
using Text = const std::string&;
using Number = std::optional<float>;
using Index = std::optional<int64_t>;
using OptionalTensor = std::optional<TensorPtr>;

template <class Enum>
Enum parse(Text argument, Text name) {
  if (const std::optional<Enum> value = from_string<Enum>(name)) return *value;
  throw Refusal(argument + " is '" + name + "'; expected one of " + known_names<Enum>());
}

// Device -1 is the CPU.
Handle handle_for(int device) { return device < 0 ? Handle::cpu() : Handle::cuda(device); }

void bind_tensor(nb::module_& module) {
  using T = TensorAttributes;
  constexpr auto kSelf = nb::rv_policy::reference;
  nb::class_<T>(module, "GraphTensor", "A tensor of a graph. Setters chain.")
      .def(nb::new_([] { return std::make_shared<T>(); }))
      .def("set_uid", &T::set_uid, kSelf)
      .def("set_name", &T::set_name, kSelf)
      .def("set_dim", &T::set_dim, kSelf)
      .def("set_stride", &T::set_stride, kSelf)
      .def("set_output", &T::set_output, kSelf)
      .def("set_alignment", &T::set_alignment, kSelf)
      .def("set_value", &T::set_value<float>, kSelf)
      .def(
          "set_data_type",
          [](T& tensor, Text name) -> T& {
            return tensor.set_data_type(parse<DataType>("data_type", name));
          },
          kSelf)
      .def_prop_ro("uid",
                   [](const T& tensor) {
                     return tensor.has_uid() ? std::optional(tensor.get_uid()) : std::nullopt;
                   })
      .def_prop_ro("name", &T::get_name)
      .def_prop_ro("dims", &T::get_dim)
      .def_prop_ro("strides", &T::get_stride)
      .def_prop_ro("is_virtual", &T::get_is_virtual)
      .def_prop_ro("data_type", [](const T& tensor) { return to_string(tensor.get_data_type()); });
}

void bind_nodes(nb::class_<Graph>& graph_class) {
  graph_class
      .def(
          "dequantize",
          [](Graph& graph, Text name, TensorPtr x, TensorPtr scale, std::vector<int32_t> block_size,
             Text layout, const OptionalTensor& global, const OptionalTensor& table) {
            return graph.block_scale_dequantize(
                std::move(x), std::move(scale),
                BlockScaleDequantizeAttributes()
                    .set_name(name)
                    .set_block_size(std::move(block_size))
                    .set_scale_layout(parse<ScaleLayout>("scale_layout", layout))
                    .set_global_scale(global.value_or(nullptr))
                    .set_fold_table(table.value_or(nullptr)));
          },
          "name"_a, "x"_a, "scale"_a, "block_size"_a, "scale_layout"_a, "global_scale"_a.none(),
          "fold_table"_a.none())
      .def(
          "quantize",
          [](Graph& graph, Text name, TensorPtr x, int32_t block_size, std::optional<int64_t> axis,
             bool transpose, Text rule, Text layout, const OptionalTensor& global,
             const OptionalTensor& computed_global) {
            return graph.block_scale_quantize(
                std::move(x), BlockScaleQuantizeAttributes()
                                  .set_name(name)
                                  .set_block_size(block_size)
                                  .set_axis(axis)
                                  .set_transpose(transpose)
                                  .set_scale_rule(parse<ScaleRule>("rule", rule))
                                  .set_scale_layout(parse<ScaleLayout>("scale_layout", layout))
                                  .set_global_scale(global.value_or(nullptr))
                                  .set_computed_global_scale(computed_global.value_or(nullptr)));
          },
          "name"_a, "x"_a, "block_size"_a, "axis"_a.none(), "transpose"_a, "rule"_a,
          "scale_layout"_a, "global_scale"_a.none(), "computed_global_scale"_a.none())
      .def(
          "matmul",
          [](Graph& graph, Text name, TensorPtr a, TensorPtr b, bool exact,
             const OptionalTensor& offsets, const OptionalTensor& bias) {
            return graph.matmul(std::move(a), std::move(b),
                                MatmulAttributes()
                                    .set_name(name)
                                    .set_exact(exact)
                                    .set_group_offsets(offsets.value_or(nullptr))
                                    .set_group_bias(bias.value_or(nullptr)));
          },
          "name"_a, "a"_a, "b"_a, "exact"_a, "group_offsets"_a.none(), "group_bias"_a.none())
      .def(
          "slice",
          [](Graph& graph, Text name, TensorPtr x, Index axis, int64_t start, Index end,
             Index step) {
            return graph.slice(std::move(x), SliceAttributes()
                                                 .set_name(name)
                                                 .set_axis(axis)
                                                 .set_start(start)
                                                 .set_end(end)
                                                 .set_step(step));
          },
          "name"_a, "x"_a, "axis"_a.none(), "start"_a, "end"_a.none(), "step"_a.none())
      .def("pointwise", [](Graph& graph, Text name, Text mode, std::vector<TensorPtr> in,
                           const std::array<Number, 6>& numbers) {
        if (in.size() > 3)
          throw Refusal("pointwise got " + std::to_string(in.size()) +
                        " inputs; expected at most 3");
        in.resize(3);
        return graph.pointwise(in[0], in[1], in[2],
                               PointwiseAttributes()
                                   .set_name(name)
                                   .set_mode(parse<PointwiseMode>("mode", mode))
                                   .set_relu_lower_clip(numbers[0])
                                   .set_relu_upper_clip(numbers[1])
                                   .set_relu_lower_clip_slope(numbers[2])
                                   .set_swish_beta(numbers[3])
                                   .set_elu_alpha(numbers[4])
                                   .set_softplus_beta(numbers[5]));
      });
}

std::optional<Plan> build(Graph& graph, int device, const std::optional<std::string>& engine) {
  check(graph.build_operation_graph(handle_for(device)));
  if (engine) {
    Error error = graph.create_execution_plan_ext(engine_id(*engine));
    if (error.is_bad()) error.err_msg = "engine='" + *engine + "': " + error.err_msg;
    check(error);
  } else {
    check(graph.create_execution_plans());
  }
  check(graph.build_plans());
  return graph.get_plan();
}

void bind_graph(nb::module_& module) {
  nb::class_<Graph> graph_class(module, "Graph");
  graph_class.def(nb::init())
      .def(
          "configure",
          [](Graph& graph, Text name, Text io, Text intermediate, Text compute) {
            graph.set_name(name)
                .set_io_data_type(parse<DataType>("io_data_type", io))
                .set_intermediate_data_type(parse<DataType>("intermediate_data_type", intermediate))
                .set_compute_data_type(parse<DataType>("compute_data_type", compute));
          })
      .def("validate", [](Graph& graph) { check(graph.validate()); })
      .def("read_json",
           [](Graph& graph, const nb::bytes& text) {
             check(graph.from_json({text.c_str(), text.size()}));
           })
      .def("write_json",
           [](Graph& graph) {
             std::string text;
             check(graph.serialize(text));
             return text;
           })
      .def("read_binary",
           [](Graph& graph, const nb::bytes& data) {
             check(graph.from_binary({data.c_str(), data.c_str() + data.size()}));
           })
      .def("write_binary",
           [](Graph& graph) {
             Graph::Bytes data;
             check(graph.serialize(data));
             return nb::bytes(data.data(), data.size());
           })
      .def("tensors",
           [](const Graph& graph) {
             const auto tensors = graph.getTensorsByUid();
             return std::vector<std::pair<int64_t, TensorPtr>>(tensors.begin(), tensors.end());
           })
      .def("build", &build, "device"_a, "engine"_a.none());
  bind_nodes(graph_class);
}

void bind_plan(nb::module_& module) {
  nb::class_<PlanArgument>(module, "PlanArgument")
      .def_ro("uid", &PlanArgument::uid)
      .def_ro("name", &PlanArgument::name)
      .def_ro("is_output", &PlanArgument::is_output)
      .def_ro("begin", &PlanArgument::begin)
      .def_ro("end", &PlanArgument::end);
  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("engine", &Plan::get_engine)
      .def_prop_ro("steps", &Plan::get_steps)
      .def_prop_ro("workspace_size", &Plan::get_workspace_size)
      .def_prop_ro("arguments", &Plan::get_arguments, nb::rv_policy::copy)
      .def_prop_ro("declined",
                   [](const Plan& plan) {
                     nb::dict reasons;
                     for (const auto& [engine, reason] : plan.get_declined_engines())
                       reasons[engine.c_str()] = reason;
                     return reasons;
                   })
      .def("fast_share",
           [](const Plan& plan, uintptr_t workspace, uintptr_t stream) {
             double share = 0;
             check(plan.get_fast_share(Handle(plan.get_device(), address(stream)),
                                       address(workspace), share));
             return share;
           })
      .def(
          "run",
          [](const Plan& plan, const std::vector<uintptr_t>& addresses, uintptr_t workspace,
             uintptr_t stream) {
            std::vector<void*> pointers(addresses.size());
            std::ranges::transform(addresses, pointers.begin(), address);
            check(plan.execute(Handle(plan.get_device(), address(stream)), pointers,
                               address(workspace)));
          },
          nb::call_guard<nb::gil_scoped_release>());
}

void bind_prepare(nb::module_& module) {
  module.def("fold_table_size", [](int device, Text element, int64_t rows, int64_t k) {
    return fold_table_size(handle_for(device), {parse<DataType>("element", element), rows, k});
  });
  module.def("fold_weights", [](int device, Text element, int64_t rows, int64_t k,
                                std::array<uintptr_t, 3> buffers, uintptr_t stream) {
    check(fold_weights(handle_for(device).set_stream(address(stream)),
                       {parse<DataType>("element", element), rows, k}, address(buffers[0]),
                       address(buffers[1]), address(buffers[2])));
  });
}

void bind_formats(nb::module_& module) {
  nb::class_<Format>(module, "Format")
      .def_ro("name", &Format::name)
      .def_ro("block_size", &Format::block_size)
      .def_ro("has_global_scale", &Format::has_global_scale)
      .def_prop_ro("element", [](const Format& format) { return to_string(format.element); })
      .def_prop_ro("scale", [](const Format& format) { return to_string(format.scale); })
      .def_prop_ro("bits", [](const Format& format) { return bit_width(format.element); });
  module.def("formats", [] { return kFormats; });
  module.def("find_format", &find_format);
}

}  // namespace

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  // Plans in the package's caches outlive the module.
  nb::set_leak_warnings(false);
  const nb::exception<Refusal> error(module, "Error", PyExc_ValueError);
  error.attr("__module__") = "blockscale";
  error.attr("__doc__") =
      "A refusal. The message names the argument, its value and what was expected.";
  bind_tensor(module);
  bind_plan(module);
  bind_shortcuts(module);
  bind_graph(module);
  bind_prepare(module);
  bind_formats(module);
  module.def("engine_names", &engine_names);
  module.def("version", &version);
  module.def("cuda_device_count", &cuda_device_count);
  module.def("get_num_threads", &get_num_threads);
  module.def("set_num_threads", [](int count) { check(set_num_threads(count)); });
}
