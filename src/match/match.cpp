#include "match/match.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "base/failure.hpp"
#include "graph/nodes.hpp"
#include "graph/strides.hpp"
#include "match/attributes.hpp"
#include "match/epilogue_chain.hpp"
#include "match/swizzle.hpp"
#include "problem/fold_table.hpp"
#include "problem/simplify.hpp"

namespace blockscale {
namespace {

using graph::Dims;
using graph::Node;
using graph::TensorPtr;
using Dequantize = graph::BlockScaleDequantizeAttributes;
using Quantize = graph::BlockScaleQuantizeAttributes;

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
  if (!fits || node.get_scale_layout() != ScaleLayout::PLAIN ||
      block_extents(node)[axis] != kFoldBlock) {
    fail_invalid(
        describe(table), " is a fold table, which needs ", describe(x), " and ", describe(scale),
        " to be dense, in one order, with a plain fp8_e8m0 scale for each 32 contiguous elements");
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
        std::visit([this](const auto& attributes) { this->lower(attributes); }, node->attributes);
      }
    }
    // A real input is an argument of the plan even if no result depends on it.
    for (const TensorPtr& tensor : tensors_of(model)) {
      if (!tensor->get_is_virtual() && !tensor->get_value()) program_.slot_of(tensor);
    }
  }

  Program take_program() { return program_.take_program(); }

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
      for (const Node* taken : chain.nodes) free_nodes_.erase(taken);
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

  View view_of(const TensorPtr& tensor, int rank) { return program_.view_of(tensor, rank); }

  template <class BlockScale>
  View scales_of(const BlockScale& node, int rank) {
    TensorPtr& plain = plain_scales_[&node];
    if (!is_swizzled(node)) plain = node.get_scale();
    if constexpr (std::is_same_v<BlockScale, Quantize>) {
      if (!plain) plain = stage_swizzled(node, program_);
    } else {
      if (!plain) plain = read_swizzled(node, program_);
    }
    View view = view_of(plain, rank);
    std::ranges::copy(block_extents(node), view.block.begin());
    return view;
  }

  Operand operand_of(const Dequantize& node, int rank) {
    return {view_of(node.get_x(), rank), scales_of(node, rank),
            view_of(node.get_global_scale(), rank)};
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

  void lower(const Dequantize& node) {
    DequantizeProblem problem{shape_of(node.get_x())};
    problem.x = operand_of(node, problem.shape.rank);
    problem.y = view_of(node.get_y(), problem.shape.rank);
    simplify_elementwise(problem.shape, problem.views(), fastest_axis(problem.shape, problem.y),
                         problem.x.data);
    program_.add(problem);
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
      program_.add(search);
    }
    QuantizeProblem problem{shape,
                            x,
                            global,
                            view_of(node.get_y(), shape.rank),
                            scales_of(node, shape.rank),
                            node.get_scale_rule()};
    simplify_elementwise(problem.shape, problem.views(), axis, problem.x);
    quantize_problems_[&node] = program_.add(problem);
    if (is_swizzled(node)) write_swizzled(node, plain_scales_.at(&node), program_);
  }

  Epilogue epilogue_of(const EpilogueChain& chain, int rank) {
    Epilogue epilogue = chain.epilogue;
    if (chain.scale) epilogue.scale = view_of(chain.scale, rank);
    if (chain.bias) epilogue.bias = view_of(chain.bias, rank);
    if (chain.last) epilogue.last = view_of(chain.last, rank);
    return epilogue;
  }

  static bool makes_mx_rows(const Quantize& node) {
    return blocked_axis(node) == std::ssize(node.get_x()->get_dim()) - 1 &&
           node.get_block_size() == 32 && node.get_scale()->get_data_type() == DataType::FP8_E8M0 &&
           !node.get_global_scale() && !node.get_computed_global_scale();
  }

  // The node that alone reads a matmul's results, if it quantizes their rows to an MX format.
  const Node* quantizer_of(const TensorPtr& results) const {
    const std::vector<const Node*> readers = edges_.only_readers(results);
    if (readers.size() != 1 || !free_nodes_.contains(readers[0]) ||
        edges_.storage_type(results) != DataType::FLOAT)
      return nullptr;
    const auto* node = std::get_if<Quantize>(&readers[0]->attributes);
    return node != nullptr && makes_mx_rows(*node) ? readers[0] : nullptr;
  }

  ResultTarget target_of(const Quantize& node, int rank) {
    return {view_of(node.get_y(), rank), scales_of(node, rank), node.get_scale_rule()};
  }

  OperandSource source_of(const TensorPtr& a, const MatmulProblem& problem) {
    const Dequantize* back = absorbed_by_matmul(a);
    const auto* there = back == nullptr ? nullptr : edges_.producer_as<Quantize>(back->get_x());
    if (there == nullptr || there->get_y() != back->get_x() ||
        there->get_scale() != back->get_scale() || is_swizzled(*there) || is_swizzled(*back))
      return {};
    const auto has_one_reader = [&](const TensorPtr& tensor) {
      return edges_.only_readers(tensor).size() == 1;
    };
    const int last = problem.shape.rank - 1;
    const auto& [data, scale, global] = problem.a;
    if (!std::ranges::all_of(std::array{a, back->get_x(), back->get_scale()}, has_one_reader) ||
        !makes_mx_rows(*there) || scale.block[last] != 32 || global.is_present())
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
    const Node* next = quantizer_of(chain.output);
    if (next != nullptr)
      problem.c_target = target_of(std::get<Quantize>(next->attributes), problem.shape.rank);
    simplify_matmul(problem);
    program_.add(problem);
    if (free_nodes_.erase(next) > 0) lower(std::get<Quantize>(next->attributes));
  }

  void lower(const graph::PointwiseAttributes& node) {
    PointwiseProblem problem{shape_of(node.get_output_0())};
    const int rank = problem.shape.rank;
    problem.in = {view_of(node.get_input_0(), rank), view_of(node.get_input_1(), rank),
                  view_of(node.get_input_2(), rank)};
    problem.out = view_of(node.get_output_0(), rank);
    problem.op = op_of(node);
    program_.add_pointwise(problem);
  }

  void lower(const graph::SliceAttributes& node) {
    PointwiseProblem problem{shape_of(node.get_y())};
    const int axis = sliced_axis(node);
    View& x = problem.in[0] = view_of(node.get_x(), problem.shape.rank);
    x.offset = node.get_start() * x.stride[axis] * bit_width(x.type) / 8;
    x.alignment = static_cast<int>(std::gcd(x.alignment, x.offset));
    x.stride[axis] *= problem.shape.dims[axis] == 1 ? 0 : node.get_step().value_or(1);
    problem.out = view_of(node.get_y(), problem.shape.rank);
    program_.add_pointwise(problem);
  }

  Edges edges_;
  std::unordered_set<const Node*> free_nodes_;       // Those that run, and are in no epilogue.
  std::unordered_map<const Node*, Matmul> matmuls_;  // By the last node of their epilogue.
  std::unordered_map<const Quantize*, size_t> quantize_problems_;
  std::unordered_map<const void*, TensorPtr> plain_scales_;  // By node.
  std::unordered_set<TensorPtr> precise_;
  ProgramBuilder program_{edges_};
};

}  // namespace

Program match(const graph::Model& model) { return Matcher(model).take_program(); }

}  // namespace blockscale
