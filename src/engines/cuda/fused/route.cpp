#include "engines/cuda/fused/route.hpp"

#include <bit>
#include <memory>
#include <numeric>

#include "engines/cuda/fused/launchers.hpp"
#include "engines/cuda/kernel_needs.hpp"
#include "engines/cuda/kernels/launchers.hpp"
#include "engines/cuda/subnormals.hpp"
#include "engines/cuda/tensor_map.hpp"
#include "problem/widening.hpp"

namespace blockscale::cuda::fused {
namespace {

constexpr int kMostBoxRows = 256;

// In elements. A single row has none of its own.
int64_t pitch_of(const View& view, const Shape& shape) {
  return shape.rows() > 1 ? view.stride[shape.rank - 2] : round_up(shape.columns(), 64);
}

// The rows of one matrix that holds all batches, for the copy engine; 0 if there is none.
int64_t mapped_rows(const View& view, const Shape& shape, int64_t pitch) {
  const int64_t batch_stride = shape.rank == 2 ? 0 : view.stride[0];
  if (batch_stride % pitch != 0) return 0;
  const int64_t rows = shape.rows() + (shape.batches() - 1) * (batch_stride / pitch);
  return pitch >= shape.columns() && rows < int64_t{1} << 30 && pitch < (int64_t{1} << 38) / rows
             ? rows
             : 0;
}

bool can_decode(const Operand& weights, const Shape& shape) {
  return (is_mx(weights, shape) || is_nvfp4(weights, shape)) &&
         has_scale_rows(weights.scale, shape) &&
         std::has_single_bit(static_cast<uint64_t>(weights.scale.block[shape.rank - 2])) &&
         has_aligned_rows(weights.data, shape);
}

bool is_plain_half(const Operand& tokens) {
  return tokens.data.type == DataType::HALF && !tokens.scale.is_present();
}

bool has_plain_batches(MatmulProblem problem) {
  return problem.shape.rank == 2 ||
         (problem.shape.rank == 3 && std::ranges::all_of(problem.views(), [](const View* view) {
            return view->block[0] == 1;
          }));
}

int16_t result_run(const MatmulProblem& problem) {
  const View& c = problem.c;
  const int last = problem.shape.rank - 1;
  int run = c.stride[last] == 1 ? std::clamp(c.alignment * 8 / bit_width(c.type), 1, 4) : 1;
  for (int axis = 0; axis < last; ++axis) run = static_cast<int>(std::gcd(run, c.stride[axis]));
  return static_cast<int16_t>(run);
}

std::string why_not(const MatmulProblem& problem) {
  if (!can_decode(problem.b, operand_shape(problem, problem.b, problem.n())) || problem.k % 8 != 0)
    return "decoding in registers needs weights in a named format, in aligned rows along K";
  if (!is_plain_half(problem.a) && significant_bits(problem.a, problem.shape) > kBfloat16Bits)
    return "the activations do not fit 16 bits";
  if (is_plain_half(problem.a) && is_mx(problem.b, problem.shape) &&
      Decoding(problem.b.data.type, DataType::HALF, subnormal_room(problem.k)).window_span <
          kLeastWindowSpan)
    return "FP16 has too little range for these weights at so short a K";
  for (const View* view : {&problem.c, &problem.b.scale}) {
    if (std::abs(view->stride[problem.shape.rank - 2]) >= int64_t{1} << 31)
      return "rows of results or scales are too far apart";
  }
  if (problem.epilogue.pairs_halves() &&
      std::abs(problem.b.scale.stride[problem.shape.rank - 2]) >= (int64_t{1} << 31) / problem.n())
    return "the scales of a gate's two sides are too far apart";
  if (!has_plain_batches(problem)) return "the batches are not one plain axis";
  if (!suits_kernel_epilogue(problem)) return "the epilogue's operands do not suit the kernel";
  if (!is_wide_float(problem.c.type)) return "the result is not FP32, FP16 or BF16";
  if (problem.is_grouped() && problem.shape.batches() > kMostGroups)
    return "there are more than 1024 groups";
  return can_count(problem) ? "" : "the problem is too large to decode in registers";
}

class Route {
 public:
  Route(const MatmulProblem& problem, const DeviceInfo& device, bool uses_wgmma) {
    using enum Flavour;
    Product& p = product_;
    p.problem = problem;
    p.has_epilogue = problem.epilogue.is_present;
    p.has_last_in_words = has_last_in_words(problem);
    p.is_gated = problem.epilogue.is_gated();
    p.second_half = problem.epilogue.pairs_halves() ? static_cast<int>(problem.n() / 2) : 0;
    const Extents extents = extents_of(problem);
    // With mma.sync, each thread brings a block of its own to an instruction.
    const bool keeps_order =
        uses_wgmma && std::ranges::all_of(std::array{kSingle, kWide}, [&](Flavour best) {
          return fused::uses_wgmma(choose_tiling(extents, device, best).flavour);
        });
    plan_tokens(keeps_order);
    plan_weights();
    p.has_maps = uses_wgmma && token_rows_ > 0 && weight_rows_ > 0;
    const Tiling& tiling = p.tiling =
        choose_tiling(extents, device, !uses_wgmma ? kPortable : (p.has_maps ? kSingle : kWide));
    // Rows that start within a line of L2 come back to it in a later stage.
    p.reads_weights_once =
        p.weight_pitch % 128 == 0 &&
        (problem.is_grouped() ? tiling.flavour != kPaired : problem.m() <= tiling.tokens);
    p.c_pitch = problem.c.stride[problem.shape.rank - 2];
    p.c_step = problem.c.stride[problem.shape.rank - 1];
    p.c_run = result_run(problem);
    p.slice_stages = extents.slice_stages;
    p.finish_blocks = device.multiprocessors;
    p.finish_threads = tiling.flavour >= kWide ? 512 : 128;

    p.token_boxes = tiling.tokens > kMostBoxRows ? 2 : 1;
    p.box_tokens = static_cast<int>(std::min<int64_t>(tiling.tokens / p.token_boxes, token_rows_));
    if (tiling.flavour == kThin && extents.weight_bits > 4)
      promotion_ = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
    p.quantizes_output = can_quantize_output(problem) && !sums_in_slices() &&
                         has_aligned_rows(problem.c, problem.result_shape());
    if (tiling.flavour == kThin) {
      plan_strips();
    } else if (tiling.flavour == kSingle) {
      p.token_tiles = Divider::by(token_tiles(extents, tiling));
      p.shares = Divider::by(int64_t{tiling.cluster_size} * tiling.rings);
      p.clusters =
          p.token_tiles.divisor * static_cast<int>(ceil_div(problem.n(), tiling.box_weights));
    } else {
      plan_shares(static_cast<int>(token_tiles(extents, tiling)) * tiling.weight_tiles());
    }
    if (p.quantizes_output) reserve_results();
    const KernelTypes types{problem.b.data.type, problem.b.scale.type, p.tokens.rows.type};
    kernel_ = (uses_wgmma ? hopper_product : portable_product)(types, tiling.flavour);
    overlaps_ = prepare_kernels(kernel_, device.shared_bytes);
  }

  int64_t scratch_bytes() const { return scratch_.size(); }
  bool quantizes_input() const { return product_.tokens.quantizes; }
  bool quantizes_output() const { return product_.quantizes_output; }
  // Slices of K are added up in c.
  bool sums_in_slices() const {
    const Tiling& tiling = product_.tiling;
    return tiling.flavour != Flavour::kThin && tiling.flavour != Flavour::kSingle &&
           tiling.stages > product_.slice_stages;
  }

  void run(const Call& call) const {
    const Queue queue{static_cast<cudaStream_t>(call.stream), overlaps_};
    Product p = product_;
    p.problem = bind_buffers(p.problem, call.buffers);
    if (p.quantizes_output) p.problem.c.base = call.scratch + results_offset_;
    p.partial_sums = reinterpret_cast<float*>(call.scratch + partial_sums_offset_);
    p.suspects = reinterpret_cast<Suspects*>(call.scratch + suspects_offset_);
    Tokens& tokens = p.tokens;
    tokens.rows.base = tokens.pieces > 0 ? call.scratch + rows_offset_ : p.problem.a.data.base;
    if (tokens.pieces > 0) {
      tokens.unfit = call.scratch + unfit_offset_;
      if (p.problem.a.global.is_present())
        tokens.late_globals = reinterpret_cast<float*>(call.scratch + late_globals_offset_);
      launch_token_copy(p.problem, tokens, queue);
    }
    if (p.has_maps) {
      p.token_map = make_tensor_map(
          tokens.rows.base, 2,
          {{p.problem.k, 1, kStageDepth / 2}, {token_rows_, tokens.pitch, p.box_tokens}});
      p.weight_map = weight_map(p);
    }
    launch_product(kernel_, p, queue);
  }

 private:
  CUtensorMap weight_map(const Product& p) const {
    const View& data = p.problem.b.data;
    const MapAxis bytes{p.row_bytes, 1, stage_row_bytes(bit_width(data.type))};
    const int box = p.tiling.box_weights;
    if (p.second_half == 0)
      return make_tensor_map(data.base, 1, {bytes, {weight_rows_, p.weight_pitch, box}},
                             promotion_);
    return make_tensor_map(data.base, 1,
                           {bytes,
                            {2, p.second_half * p.weight_pitch, 2},
                            {weight_rows_ - p.second_half, p.weight_pitch, box / 2}},
                           promotion_);
  }

  void plan_strips() {
    Product& p = product_;
    const auto strips = static_cast<int>(ceil_div(p.problem.n(), kStripWeights));
    const int run = quantizing_run(p.tiling, p.is_gated);
    p.quantizes_output &= run > 0;
    p.run_strips = p.quantizes_output ? run : 1;
    const int runs = strips / p.run_strips;
    p.clusters = std::min(runs, p.tiling.clusters);
    p.block_strips = runs / p.clusters * p.run_strips;
    p.longer_blocks = runs % p.clusters;
  }

  void reserve_results() {
    const Shape shape = product_.problem.result_shape();
    int64_t last = 0;
    for (int axis = 0; axis < shape.rank; ++axis)
      last += (shape.dims[axis] - 1) * product_.problem.c.stride[axis];
    results_offset_ = scratch_.reserve(4 * (last + 1));
  }

  void plan_shares(int tiles) {
    Product& p = product_;
    const Tiling& tiling = p.tiling;
    p.schedule = tiling.schedule(tiles);
    const int busy = std::min(tiles, tiling.clusters);
    p.clusters = p.problem.is_grouped() ? tiling.clusters : std::max(busy, p.schedule.sharers);
    suspects_offset_ = scratch_.reserve(int64_t{sizeof(Suspects)} * (tiles + p.clusters));
    if (p.problem.is_grouped() || p.schedule.splits_tiles())
      partial_sums_offset_ =
          scratch_.reserve(int64_t{4} * (p.clusters + busy) * tiling.tokens * kTileWeights);
  }

  void plan_tokens(bool keeps_order) {
    const MatmulProblem& problem = product_.problem;
    Tokens& tokens = product_.tokens;
    const Shape shape = tokens.shape = operand_shape(problem, problem.a, problem.m());
    const DataType type = is_plain_half(problem.a) ? DataType::HALF : DataType::BFLOAT16;
    tokens.rows = problem.a.data;
    tokens.pitch = pitch_of(tokens.rows, shape);
    if (type == DataType::HALF)
      tokens.lift = subnormal_excess(problem, type, problem.b, keeps_order);
    const bool is_ready = !problem.a.scale.is_present() && tokens.rows.type == type &&
                          has_aligned_rows(tokens.rows, shape);
    if (!is_ready || tokens.lift > 0) {
      if (is_ready) tokens.element = type;
      tokens.rows = {.type = type};
      tokens.pitch = problem.k;
      const int64_t rows = shape.batches() * shape.rows();
      tokens.rows.stride[0] = shape.batches() == 1 ? 0 : shape.rows() * problem.k;
      // Few rows are cut into pieces, so that more multiprocessors copy them.
      tokens.pieces = static_cast<int>(
          std::clamp<int64_t>(std::min(ceil_div(problem.k, 1024), 1024 / rows), 1, 8));
      if (is_mx(problem.a, shape) && has_aligned_rows(problem.a.data, shape, kChunk)) {
        tokens.element = problem.a.data.type;
        tokens.quantizes = can_quantize_input(problem) && has_scale_rows(problem.a.scale, shape);
        tokens.rule = problem.a_source.rule;
      }
      prepare_token_copy(tokens);
      rows_offset_ = scratch_.reserve(2 * rows * problem.k);
      unfit_offset_ = scratch_.reserve(rows * tokens.pieces);
      late_globals_offset_ = scratch_.reserve(4 * rows);
    }
    token_rows_ = mapped_rows(tokens.rows, shape, tokens.pitch);
    product_.batch_token_rows = static_cast<int>(tokens.rows.stride[0] / tokens.pitch);
  }

  void plan_weights() {
    Product& p = product_;
    const Shape shape = operand_shape(p.problem, p.problem.b, p.problem.n());
    const auto& [data, scale, global] = p.problem.b;
    const int bits = bit_width(data.type);
    p.decoding =
        Decoding(data.type, p.tokens.rows.type, subnormal_room(p.problem.k), p.tokens.lift);
    p.row_bytes = static_cast<int>(shape.columns() * bits / 8);
    p.weight_pitch = pitch_of(data, shape) * bits / 8;
    weight_rows_ = mapped_rows(data, shape, pitch_of(data, shape));
    p.batch_weight_rows = static_cast<int>(data.stride[0] / pitch_of(data, shape));

    p.scale_pitch = scale.stride[shape.rank - 2];
    p.scale_row_bytes = static_cast<int>(ceil_div(shape.columns(), scale.block[shape.rank - 1]));
    p.scale_row_shift =
        std::min(std::countr_zero(static_cast<uint64_t>(scale.block[shape.rank - 2])), 31);
    const int64_t each_stage = kStageDepth / scale.block[shape.rank - 1];
    bool is_aligned = scale.alignment >= each_stage;
    for (int axis = 0; axis < shape.rank - 1; ++axis)
      is_aligned &= scale.stride[axis] % each_stage == 0;
    p.has_skewed_scales = !is_aligned;
  }

  Product product_{};
  ProductKernel kernel_ = nullptr;
  bool overlaps_ = false;
  CUtensorMapL2promotion promotion_ = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  int64_t token_rows_ = 0;
  int64_t weight_rows_ = 0;
  RegionPlanner scratch_;
  int64_t rows_offset_ = 0;
  int64_t unfit_offset_ = 0;
  int64_t late_globals_offset_ = 0;
  int64_t suspects_offset_ = 0;
  int64_t results_offset_ = 0;
  int64_t partial_sums_offset_ = 0;
};

}  // namespace

Answer plan(const MatmulProblem& problem, const DeviceInfo& device, bool uses_wgmma) {
  if (std::string reason = why_not(problem); !reason.empty()) return Declined{std::move(reason)};
  const auto route = std::make_shared<const Route>(problem, device, uses_wgmma);
  if (problem.epilogue.is_present && route->sums_in_slices())
    return Declined{"a long sum to FP32 goes through memory"};
  return Step{uses_wgmma ? "fused decode, wgmma" : "fused decode, mma.sync",
              route->scratch_bytes(),
              [route](const Call& call) { route->run(call); },
              0,
              route->quantizes_input(),
              route->quantizes_output()};
}

}  // namespace blockscale::cuda::fused
