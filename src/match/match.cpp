#include "match/match.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "base/failure.hpp"
#include "graph/nodes.hpp"
#include "graph/strides.hpp"
#include "match/epilogue_chain.hpp"
#include "problem/fold_table.hpp"
#include "problem/simplify.hpp"

namespace blockscale {
namespace {

using graph::Dims;
using graph::Node;
using graph::TensorPtr;
using Dequantize = graph::BlockScaleDequantizeAttributes;
using Quantize = graph::BlockScaleQuantizeAttributes;

Shape shape_of(const TensorPtr& tensor) {
  Shape shape{static_cast<int>(tensor->get_dim().size())};
  std::ranges::copy(tensor->get_dim(), shape.dims.begin());
  return shape;
}

float constant_of(DataType type, double value) {
  const TypeInfo info = type_info(type);
  const auto single = static_cast<float>(value);
  return info.encoding == Encoding::kUnsupported ? single : decode(info, encode(info, single));
}

// The axis of x along which a node's fold table has its rows. Throws if the table cannot be x's.
int checked_table_axis(const Dequantize& node) {
  const graph::TensorAttributes& x = *node.get_x();
  const graph::TensorAttributes& scale = *node.get_scale();
  const graph::TensorAttributes& table = *node.get_fold_table();
  const Dims& dims = x.get_dim();
  View strides;
  std::ranges::copy(x.get_stride(), strides.stride.begin());
  const int axis = fastest_axis(shape_of(node.get_x()), strides);
  const Dims packed = graph::strides_in_order(dims, graph::stride_order(x.get_stride()));
  bool fits = scale.get_data_type() == DataType::FP8_E8M0 && dims[axis] % kFoldBlock == 0;
  for (int at = 0; at < std::ssize(dims); ++at) {
    const int64_t block = at == axis ? kFoldBlock : 1;
    fits &= scale.get_dim()[at] * block == dims[at] &&
            (dims[at] == 1 || x.get_stride()[at] == packed[at]) &&
            (scale.get_dim()[at] == 1 || scale.get_stride()[at] * kFoldBlock == packed[at] * block);
  }
  if (!fits || block_extents(node)[axis] != kFoldBlock) {
    fail_invalid(
        describe(table), " is a fold table, which needs ", describe(x), " and ", describe(scale),
        " to be dense, in one order, with an fp8_e8m0 scale for each 32 contiguous elements");
  }
  const int64_t bytes = FoldTableLayout(x.get_volume() / dims[axis], dims[axis]).bytes;
  if (table.get_data_type() != DataType::UINT8 || table.get_dim() != Dims{bytes} ||
      table.get_stride() != Dims{1}) {
    fail_invalid(describe(table), " has type ", table.get_data_type(), " and dims ",
                 table.get_dim(), "; the fold table of ", describe(x), " is ", bytes,
                 " contiguous uint8");
  }
  return axis;
}

bool rounds_to_few_bits(DataType type) {
  return type == DataType::BFLOAT16 || type == DataType::FP8_E4M3 || type == DataType::FP8_E5M2;
}

// Whether each element is read only for the result in its own place, and before that is written.
template <class SomeProblem>
bool reads_in_step(SomeProblem& problem, const View* view) {
  if constexpr (std::is_same_v<SomeProblem, MatmulProblem>)
    return std::ranges::count(problem.result_views(), view) > 0;
  return std::is_same_v<SomeProblem, PointwiseProblem>;
}

PointwiseOp op_of(const graph::PointwiseAttributes& node) {
  PointwiseOp op{node.get_mode()};
  op.lower_clip = node.get_relu_lower_clip().value_or(op.lower_clip);
  op.upper_clip = node.get_relu_upper_clip().value_or(op.upper_clip);
  op.slope = node.get_relu_lower_clip_slope().value_or(op.slope);
  for (const auto& value : {node.get_swish_beta(), node.get_elu_alpha(), node.get_softplus_beta()})
    op.coefficient = value.value_or(op.coefficient);
  return op;
}

class Matcher {
 public:
  explicit Matcher(const graph::Model& model) : edges_(model) {
    find_precise_tensors(model);
    const std::vector<const Node*> nodes = nodes_to_run(model);
    find_epilogues(nodes);
    for (const Node* node : nodes) {
      if (const auto found = matmuls_.find(node); found != matmuls_.end()) {
        lower(*found->second.node, found->second.chain);
      } else if (free_nodes_.contains(node)) {
        std::visit([this](const auto& attributes) { lower(attributes); }, node->attributes);
      }
    }
    // A real input is an argument of the plan even if no result depends on it.
    for (const TensorPtr& tensor : tensors_of(model)) {
      if (!tensor->get_is_virtual() && !tensor->get_value()) slot_of(tensor);
    }
  }

  Program take_program() { return std::move(program_); }

 private:
  struct Matmul {
    const graph::MatmulAttributes* node;
    EpilogueChain chain;
  };

  // Where two chains could take a node, the later matmul's does.
  void find_epilogues(const std::vector<const Node*>& nodes) {
    free_nodes_.insert(nodes.begin(), nodes.end());
    for (const Node* node : std::views::reverse(nodes)) {
      const auto* matmul = std::get_if<graph::MatmulAttributes>(&node->attributes);
      if (matmul == nullptr) continue;
      EpilogueChain chain = find_epilogue(edges_, matmul->get_c(), free_nodes_);
      for (const Node* slice : chain.slices) free_nodes_.erase(slice);
      for (const EpilogueChain::Link& link : chain.links) free_nodes_.erase(link.node);
      const Node* last = edges_.producer(chain.output);
      matmuls_.emplace(last, Matmul{matmul, std::move(chain)});
    }
  }

  // The dequantize node that a matmul reads through, where its output rounds nothing.
  const Dequantize* absorbed_by_matmul(const TensorPtr& operand) const {
    return edges_.storage_type(operand) == DataType::FLOAT ? edges_.producer_as<Dequantize>(operand)
                                                           : nullptr;
  }

  // The tensors that reach a result with more bits than BF16 has, or reach another matmul.
  void find_precise_tensors(const graph::Model& model) {
    for (const Node& node : std::views::reverse(model.nodes)) {
      if (std::holds_alternative<Quantize>(node.attributes)) continue;
      const TensorPtr output = outputs_of(node).front();
      const DataType type = edges_.storage_type(output);
      if (rounds_to_few_bits(type)) {
        precise_.erase(output);
      } else if (type != DataType::FLOAT || !output->get_is_virtual()) {
        precise_.insert(output);
      }
      const bool keeps_precision =
          std::holds_alternative<graph::PointwiseAttributes>(node.attributes) ||
          std::holds_alternative<graph::SliceAttributes>(node.attributes);
      if (precise_.contains(output) || !keeps_precision) {
        for (const TensorPtr& input : inputs_of(node)) precise_.insert(input);
      }
    }
  }

  FoldTable table_of(const TensorPtr& b, int rank) {
    const Dequantize* node = absorbed_by_matmul(b);
    if (node == nullptr || !node->get_fold_table() || checked_table_axis(*node) != rank - 2)
      return {};
    View view = view_of(node->get_fold_table(), 1);
    view.stride = {};
    return {view, b->get_volume() / b->get_dim()[rank - 2]};
  }

  std::vector<const Node*> nodes_to_run(const graph::Model& model) const {
    std::unordered_set<TensorPtr> read;
    std::vector<const Node*> nodes;
    const auto is_needed = [&](const TensorPtr& output) {
      return !output->get_is_virtual() || read.contains(output);
    };
    for (const Node& node : std::views::reverse(model.nodes)) {
      if (std::ranges::none_of(outputs_of(node), is_needed)) continue;
      nodes.push_back(&node);
      const auto* matmul = std::get_if<graph::MatmulAttributes>(&node.attributes);
      if (matmul != nullptr) read.insert(matmul->get_group_bias());
      for (const TensorPtr& input : inputs_of(node)) {
        const bool reads_through = matmul != nullptr && absorbed_by_matmul(input) != nullptr;
        for (const TensorPtr& source :
             reads_through ? inputs_of(*edges_.producer(input)) : std::vector{input}) {
          read.insert(source);
        }
      }
    }
    std::ranges::reverse(nodes);
    return nodes;
  }

  int slot_of(const TensorPtr& tensor) {
    const auto [found, is_new] = slots_.emplace(tensor, static_cast<int>(program_.slots.size()));
    if (!is_new) return found->second;
    Slot slot{tensor->get_uid(), tensor->get_name(), edges_.storage_type(tensor), tensor->get_dim(),
              tensor->get_stride()};
    slot.is_output = edges_.producer(tensor) != nullptr;
    slot.is_in_workspace = tensor->get_is_virtual();
    slot.first_use = slot.last_use = program_.problems.size();
    const int64_t alignment = tensor->get_alignment();
    slot.alignment = static_cast<int>(std::min(alignment & -alignment, RegionPlanner::kAlignment));
    if (slot.is_in_workspace) {
      slot.strides = graph::strides_in_order(slot.dims, graph::stride_order(slot.strides));
      slot.alignment = RegionPlanner::kAlignment;
    }
    program_.slots.push_back(std::move(slot));
    return found->second;
  }

  // The tensor's axes align with the last of `rank`; an axis of extent 1 broadcasts.
  View view_of(const TensorPtr& tensor, int rank) {
    View view;
    if (!tensor) return view;
    if (const std::optional<double>& value = tensor->get_value()) {
      view.type = DataType::FLOAT;
      view.constant = constant_of(tensor->get_data_type(), *value);
      return view;
    }
    view.slot = slot_of(tensor);
    const Slot& slot = program_.slots[view.slot];
    view.type = slot.type;
    view.alignment = slot.alignment;
    const size_t skipped = rank - slot.dims.size();
    for (size_t axis = 0; axis < slot.dims.size(); ++axis) {
      view.stride[skipped + axis] = slot.dims[axis] == 1 ? 0 : slot.strides[axis];
    }
    return view;
  }

  Operand operand_of(const Dequantize& node, int rank) {
    Operand operand{view_of(node.get_x(), rank), view_of(node.get_scale(), rank),
                    view_of(node.get_global_scale(), rank)};
    std::ranges::copy(block_extents(node), operand.scale.block.begin());
    return operand;
  }

  Operand matmul_operand(const TensorPtr& tensor, const Shape& shape, bool transpose) {
    const Dequantize* node = absorbed_by_matmul(tensor);
    Operand operand = node ? operand_of(*node, shape.rank) : Operand{view_of(tensor, shape.rank)};
    for (View* view : {&operand.data, &operand.scale, &operand.global}) {
      for (int axis = 0; axis < shape.rank - 2; ++axis) {
        view->block[axis] = view->stride[axis] == 0
                                ? 1
                                : view->block[axis] * (shape.dims[axis] / tensor->get_dim()[axis]);
      }
      if (transpose) {
        std::swap(view->stride[shape.rank - 2], view->stride[shape.rank - 1]);
        std::swap(view->block[shape.rank - 2], view->block[shape.rank - 1]);
      }
    }
    return operand;
  }

  template <class SomeProblem>
  void add(SomeProblem problem) {
    for (const View* view : problem.views()) {
      if (view->slot < 0) continue;
      Slot& slot = program_.slots[view->slot];
      slot.last_use = program_.problems.size();
      slot.has_only_pointwise_uses &= reads_in_step(problem, view);
    }
    program_.problems.emplace_back(problem);
  }

  void lower(const Dequantize& node) {
    DequantizeProblem problem{shape_of(node.get_x())};
    problem.x = operand_of(node, problem.shape.rank);
    problem.y = view_of(node.get_y(), problem.shape.rank);
    simplify_elementwise(problem.shape, problem.views(), fastest_axis(problem.shape, problem.y),
                         problem.x.data);
    add(problem);
  }

  void lower(const Quantize& node) {
    const Shape shape = shape_of(node.get_x());
    const int axis = blocked_axis(node);
    const View x = view_of(node.get_x(), shape.rank);
    const TensorPtr& computed = node.get_computed_global_scale();
    const View global = view_of(computed ? computed : node.get_global_scale(), shape.rank);
    if (computed) {
      GlobalScaleProblem search{shape, x, global, node.get_y()->get_data_type()};
      const int fastest = fastest_axis(shape, x);
      simplify_elementwise(search.shape, search.views(),
                           global.stride[fastest] == 0 ? fastest : axis, search.x);
      add(search);
    }
    QuantizeProblem problem{shape,
                            x,
                            global,
                            view_of(node.get_y(), shape.rank),
                            view_of(node.get_scale(), shape.rank),
                            node.get_scale_rule()};
    problem.scale.block[axis] = node.get_block_size().value_or(1);
    simplify_elementwise(problem.shape, problem.views(), axis, problem.x);
    quantize_problems_[&node] = program_.problems.size();
    add(problem);
  }

  Epilogue epilogue_of(const EpilogueChain& chain, int rank) {
    Epilogue epilogue{0, chain.gate_step, chain.gate_distance};
    int8_t operands = 0;
    for (const EpilogueChain::Link& link : chain.links) {
      const View view = view_of(link.operand, rank);
      EpilogueStage& stage = epilogue.stages.at(epilogue.count++);
      stage = {op_of(std::get<graph::PointwiseAttributes>(link.node->attributes)), view.constant,
               link.joins_sides ? kSecondSideInput : kConstantInput, link.sides,
               link.is_before_gate};
      if (view.slot < 0) continue;
      stage.input = operands++;
      epilogue.operands.at(stage.input) = view;
    }
    return epilogue;
  }

  OperandSource source_of(const TensorPtr& a, const MatmulProblem& problem) {
    const Dequantize* back = absorbed_by_matmul(a);
    const auto* there = back == nullptr ? nullptr : edges_.producer_as<Quantize>(back->get_x());
    if (there == nullptr || there->get_y() != back->get_x() ||
        there->get_scale() != back->get_scale())
      return {};
    const auto has_one_reader = [&](const TensorPtr& tensor) {
      return edges_.only_readers(tensor).size() == 1;
    };
    const int last = problem.shape.rank - 1;
    const auto& [data, scale, global] = problem.a;
    if (!std::ranges::all_of(std::array{a, back->get_x(), back->get_scale()}, has_one_reader) ||
        blocked_axis(*there) != last || there->get_block_size() != 32 || scale.block[last] != 32 ||
        scale.type != DataType::FP8_E8M0 || global.is_present())
      return {};
    View values = view_of(there->get_x(), last + 1);
    values.block = data.block;
    return {values, there->get_scale_rule(), quantize_problems_.at(there)};
  }

  // It is lowered with its epilogue.
  static void lower(const graph::MatmulAttributes&) {}

  void lower(const graph::MatmulAttributes& node, const EpilogueChain& chain) {
    MatmulProblem problem{shape_of(node.get_c()), node.get_a()->get_dim().back()};
    if (node.get_group_offsets()) problem.shape.dims[0] = node.get_b()->get_dim()[0];
    problem.group_ends = view_of(node.get_group_offsets(), 1);
    problem.bias = view_of(node.get_group_bias(), problem.shape.rank);
    problem.a = matmul_operand(node.get_a(), problem.shape, false);
    problem.b = matmul_operand(node.get_b(), problem.shape, true);
    problem.a_source = source_of(node.get_a(), problem);
    problem.epilogue = epilogue_of(chain, problem.shape.rank);
    problem.c = view_of(chain.output, problem.shape.rank);
    problem.b_table = table_of(node.get_b(), problem.shape.rank);
    problem.allows_fp8_sums = !node.get_exact() && !precise_.contains(node.get_c());
    if (!problem.is_grouped()) simplify_matmul(problem);
    add(problem);
  }

  void lower(const graph::PointwiseAttributes& node) {
    PointwiseProblem problem{shape_of(node.get_output_0())};
    const int rank = problem.shape.rank;
    problem.in = {view_of(node.get_input_0(), rank), view_of(node.get_input_1(), rank),
                  view_of(node.get_input_2(), rank)};
    problem.out = view_of(node.get_output_0(), rank);
    problem.op = op_of(node);
    add_pointwise(problem);
  }

  void lower(const graph::SliceAttributes& node) {
    PointwiseProblem problem{shape_of(node.get_y())};
    const int axis = sliced_axis(node);
    View& x = problem.in[0] = view_of(node.get_x(), problem.shape.rank);
    x.offset = node.get_start() * x.stride[axis] * bit_width(x.type) / 8;
    x.alignment = static_cast<int>(std::gcd(x.alignment, x.offset));
    x.stride[axis] *= problem.shape.dims[axis] == 1 ? 0 : node.get_step().value_or(1);
    problem.out = view_of(node.get_y(), problem.shape.rank);
    add_pointwise(problem);
  }

  void add_pointwise(PointwiseProblem problem) {
    simplify_elementwise(problem.shape, problem.views(), fastest_axis(problem.shape, problem.out),
                         problem.out);
    add(problem);
  }

  Edges edges_;
  std::unordered_set<const Node*> free_nodes_;       // Those that run, and are in no epilogue.
  std::unordered_map<const Node*, Matmul> matmuls_;  // By the last node of their epilogue.
  std::unordered_map<const Quantize*, size_t> quantize_problems_;
  std::unordered_set<TensorPtr> precise_;
  std::unordered_map<TensorPtr, int> slots_;
  Program program_;
};

}  // namespace

Program match(const graph::Model& model) { return Matcher(model).take_program(); }

}  // namespace blockscale
