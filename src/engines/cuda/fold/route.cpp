#include "engines/cuda/fold/route.hpp"

#include <memory>

#include "base/failure.hpp"
#include "engines/cuda/cuda_engine.hpp"
#include "engines/cuda/fold/launchers.hpp"
#include "engines/cuda/fold/proof.hpp"
#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/tensor_map.hpp"

namespace blockscale::cuda {
namespace fold {
namespace {

constexpr int kAlignment = 16;

bool can_fold(const Operand& operand, const Shape& shape) {
  const int64_t block = operand.scale.block[shape.rank - 1];
  return folded_type(operand.data.type) != DataType::NOT_SET &&
         operand.scale.type == DataType::FP8_E8M0 && operand.scale.slot >= 0 &&
         block % kFoldBlock == 0 && !operand.global.is_present();
}

// FP6 is stored as FP8 for the product, so that a table alone saves it nothing.
bool is_stored_as_is(DataType element) {
  return folded_type(element) != DataType::NOT_SET && bit_width(element) != 6;
}

FoldedRows describe_rows(DataType element, int64_t rows, int64_t k) {
  FoldedRows folded{element, lift_of(element), static_cast<int>(k / kFoldBlock)};
  folded.layout = FoldTableLayout(rows, k);
  return folded;
}

// One operand's way to folded rows.
class Side {
 public:
  // The product reads whole tiles of `tile_rows`.
  Side(const MatmulProblem& problem, bool is_weights, int tile_rows, RegionPlanner& scratch)
      : shape_(operand_shape(problem, is_weights ? problem.b : problem.a,
                             is_weights ? problem.n() : problem.m())) {
    const View& data = (is_weights ? problem.b : problem.a).data;
    bits_ = is_weights && data.type == DataType::FP4_E2M1 ? 4 : 8;
    if (is_weights && use_table(problem)) return;

    // The product reads shifts from multiples of four rows.
    View first_row;
    rows_ = round_up(shape_.rows(), 4);
    for (int axis = shape_.rank - 3; axis >= 0; --axis) {
      first_row.stride[axis] = shape_.dims[axis] == 1 ? 0 : rows_;
      rows_ *= shape_.dims[axis];
    }
    folded_ = describe_rows(data.type, rows_, problem.k);
    folded_.first_row = first_row;
    // The copy engine is slow to fill in rows past the matrix, so it reads unwritten ones instead.
    spare_rows_ = round_up(shape_.rows(), tile_rows) - shape_.rows();
    codes_offset_ = scratch.reserve((rows_ + spare_rows_) * problem.k * bits_ / 8);
    table_offset_ = scratch.reserve(folded_.layout.bytes);
    quantizes_ = !is_weights && can_quantize_input(problem);
    if (quantizes_ || is_row_source(data)) return;

    dense_ = first_row;
    dense_.type = data.type;
    dense_.stride[shape_.rank - 2] = 1;
    for (int64_t& stride : dense_.stride) stride *= problem.k;
    dense_.stride[shape_.rank - 1] = 1;
    // Rows that keep their width are folded where they were repacked.
    const int stored_bits = bit_width(data.type);
    dense_offset_ =
        stored_bits == bits_ ? codes_offset_ : scratch.reserve(rows_ * problem.k * stored_bits / 8);
  }

  bool is_prepared() const { return is_prepared_; }
  bool quantizes() const { return quantizes_; }

  FoldedRows bind(const Operand& operand, const View& table, uint8_t* scratch) const {
    FoldedRows folded = folded_;
    folded.codes = is_prepared_ ? operand.data.base : scratch + codes_offset_;
    folded.table = is_prepared_ ? table.base : scratch + table_offset_;
    return folded;
  }

  // Enqueues the repacking, if any.
  RowSource source(const Operand& operand, const OperandSource& plain, uint8_t* scratch,
                   cudaStream_t stream) const {
    if (quantizes_) return {shape_, plain.values, {}, operand.data.type, plain.rule};
    if (!dense_.is_present()) return {shape_, operand.data, operand.scale};
    View dense = dense_;
    dense.base = scratch + dense_offset_;
    launch_repack(shape_, operand.data, dense, stream);
    return {shape_, dense, operand.scale};
  }

  CUtensorMap map(const FoldedRows& folded, int box_rows) const {
    const int64_t row_bytes = shape_.columns() * bits_ / 8;
    return make_tensor_map(
        folded.codes, 1,
        {{row_bytes, 1, kStageDepth * bits_ / 8}, {rows_ + spare_rows_, row_bytes, box_rows}},
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  }

 private:
  bool is_row_source(const View& data) const {
    for (int axis = 0; axis < shape_.rank - 1; ++axis) {
      if (data.stride[axis] % (bit_width(data.type) == 8 ? kAlignment : kFoldBlock) != 0)
        return false;
    }
    return data.stride[shape_.rank - 1] == 1 && data.alignment >= kAlignment;
  }

  // A table serves if the matmul's rows are consecutive ones of the dense tensor that it describes.
  bool use_table(const MatmulProblem& problem) {
    const auto& [table, table_rows] = problem.b_table;
    const View& data = problem.b.data;
    if (!table.is_present() || table.alignment < kAlignment || !is_stored_as_is(data.type) ||
        !is_row_source(data) || (problem.n() > 1 && data.stride[shape_.rank - 2] != problem.k)) {
      return false;
    }
    folded_ = describe_rows(data.type, table_rows, problem.k);
    for (int axis = 0; axis < shape_.rank - 2; ++axis) {
      if (data.stride[axis] % (4 * problem.k) != 0) return false;
      folded_.first_row.stride[axis] = data.stride[axis] / problem.k;
      folded_.first_row.block[axis] = data.block[axis];
    }
    rows_ = table_rows;
    is_prepared_ = true;
    return true;
  }

  Shape shape_;
  int bits_ = 8;  // Of the codes that the product reads.
  bool is_prepared_ = false;
  bool quantizes_ = false;
  int64_t rows_ = 0;
  int64_t spare_rows_ = 0;
  FoldedRows folded_;
  View dense_;
  int64_t codes_offset_ = 0;
  int64_t table_offset_ = 0;
  int64_t dense_offset_ = 0;
};

// The copy engine stores aligned BF16 rows, with one batch axis at most.
bool suits_copy_engine(const View& c, const Shape& shape) {
  for (int axis = 0; axis < shape.rank - 1; ++axis) {
    if (c.stride[axis] <= 0 || c.stride[axis] % 8 != 0 || c.stride[axis] >= int64_t{1} << 39)
      return false;
  }
  return c.type == DataType::BFLOAT16 && shape.rank <= 3 && c.stride[shape.rank - 1] == 1 &&
         shape.columns() % 8 == 0 && c.alignment >= kAlignment;
}

WeightRows weight_rows_of(const Epilogue& epilogue) {
  if (!epilogue.is_gated()) return {};
  if (!epilogue.pairs_halves()) return {16, 2, 1};
  return {8, 1, kTileWeights / 2, static_cast<int>(epilogue.gate_distance)};
}

class Route {
 public:
  Route(const MatmulProblem& problem, const Tiling& tiling)
      : problem_(problem),
        tokens_(problem, false, kParts * tiling.part_width, scratch_),
        weights_(problem, true, 1, scratch_),
        part_width_(tiling.part_width),
        schedule_(tiling.schedule),
        sharing_blocks_(schedule_.splits_tiles() ? schedule_.sharers * kClusterSize : 0),
        flags_offset_(scratch_.reserve(int64_t{4} * kSummingWarps * sharing_blocks_)),
        handed_over_offset_(scratch_.reserve(kHandOverBytes * sharing_blocks_)) {}

  int64_t scratch_bytes() const { return scratch_.size(); }
  int thread_blocks() const { return schedule_.clusters * kClusterSize; }
  bool quantizes_input() const { return tokens_.quantizes(); }
  bool quantizes_output() const { return quantizes_output_; }
  bool has_prepared_weights() const { return weights_.is_prepared(); }

  void run(const Call& call) const {
    auto* stream = static_cast<cudaStream_t>(call.stream);
    const MatmulProblem problem = bind_buffers(problem_, call.buffers);
    const Shape& shape = problem.shape;
    const Epilogue& epilogue = problem.epilogue;
    Product product{.has_c_map = !quantizes_output() &&
                                 suits_copy_engine(problem.c, problem.result_shape()) &&
                                 (!epilogue.is_gated() || store_tokens(part_width_) == 32),
                    .has_epilogue = epilogue.is_present || quantizes_output(),
                    .has_last_in_words = has_last_in_words(problem),
                    .weight_rows = weight_rows_of(epilogue),
                    .shape = shape,
                    .c = problem.c,
                    .tokens = tokens_.bind(problem.a, {}, call.scratch),
                    .weights = weights_.bind(problem.b, problem.b_table.view, call.scratch),
                    .part_width = part_width_,
                    .schedule = schedule_,
                    .handed_over = reinterpret_cast<float*>(call.scratch + handed_over_offset_),
                    .flags = reinterpret_cast<uint32_t*>(call.scratch + flags_offset_),
                    .tallies = call.tallies,
                    .epilogue = epilogue,
                    .target = quantizes_output() ? problem.c_target : ResultTarget()};
    if (!weights_.is_prepared())
      launch_fold_weights(weights_.source(problem.b, {}, call.scratch, stream), product.weights,
                          stream);
    launch_fold_tokens(tokens_.source(problem.a, problem.a_source, call.scratch, stream),
                       product.tokens, product.weights, product.flags,
                       kSummingWarps * sharing_blocks_, stream);

    product.token_map = tokens_.map(product.tokens, part_width_);
    product.weight_map = weights_.map(product.weights, product.weight_rows.box_rows());
    if (product.has_c_map) {
      product.c_map = make_tensor_map(
          problem.c.base, 2,
          {{epilogue.results(problem.n()), 1, static_cast<int>(epilogue.results(kStoreWeights))},
           {problem.m(), problem.c.stride[shape.rank - 2], store_tokens(part_width_)},
           {shape.batches(), problem.c.stride[0], 1}});
    }
    launch_product(product, stream);
  }

 private:
  MatmulProblem problem_;
  bool quantizes_output_ = can_quantize_output(problem_);
  RegionPlanner scratch_;
  Side tokens_;
  Side weights_;
  int part_width_;
  Schedule schedule_;
  int sharing_blocks_;
  int64_t flags_offset_;
  int64_t handed_over_offset_;
};

std::string why_not(const MatmulProblem& problem, const DeviceInfo& device) {
  if (device.compute_capability != kHopper) return "the fold needs compute capability 9.0";
  if (!problem.allows_fp8_sums) return "the result needs FP32 sums";
  if (!can_fold(problem.a, problem.shape) || !can_fold(problem.b, problem.shape) ||
      problem.k % kFoldBlock != 0) {
    return "the fold needs MXFP8, MXFP6 or MXFP4 on both sides, in whole blocks along K";
  }
  // The product reads what the fold recorded of weights from multiples of four rows.
  const Epilogue& epilogue = problem.epilogue;
  if (epilogue.is_present && (!suits_kernel_epilogue(problem) ||
                              (epilogue.pairs_halves() && epilogue.gate_distance % 4 != 0)))
    return "the epilogue's operands do not suit the kernel";
  return can_count(problem) ? "" : "the problem is too large for the fold";
}

}  // namespace

Answer plan(const MatmulProblem& problem, const DeviceInfo& device) {
  if (std::string reason = why_not(problem, device); !reason.empty())
    return Declined{std::move(reason)};
  const int clusters = product_clusters(problem.a.data.type, problem.b.data.type, kPartTokens);
  if (clusters == 0) return Declined{"the device runs no cluster of two thread blocks"};
  const Tiling tiling = choose_tiling(problem, clusters);
  product_clusters(problem.a.data.type, problem.b.data.type, tiling.part_width);
  const auto route = std::make_shared<const Route>(problem, tiling);
  return Step{route->has_prepared_weights() ? "fold to fp8, prepared weights" : "fold to fp8",
              route->scratch_bytes(),
              [route](const Call& call) { route->run(call); },
              route->thread_blocks(),
              route->quantizes_input(),
              route->quantizes_output()};
}

}  // namespace fold

bool uses_fold_table(int device, DataType element, int64_t rows, int64_t k) {
  return device_info(device).compute_capability == kHopper && fold::is_stored_as_is(element) &&
         rows <= fold::kMostRows && k <= fold::kMostDepth;
}

void fold_weights(DataType element, int64_t rows, int64_t k, void* data, void* scales, void* table,
                  void* stream) {
  fold::FoldedRows folded = fold::describe_rows(element, rows, k);
  folded.codes = static_cast<uint8_t*>(data);
  folded.scales = static_cast<uint8_t*>(scales);
  folded.table = static_cast<uint8_t*>(table);
  fold::RowSource source{{2, {rows, k}},
                         {.base = folded.codes, .type = element, .stride = {k, 1}},
                         {.base = folded.scales, .stride = {folded.blocks, 1}}};
  source.scale.block[1] = kFoldBlock;
  fold::launch_fold_weights(source, folded, static_cast<cudaStream_t>(stream));
}

}  // namespace blockscale::cuda
