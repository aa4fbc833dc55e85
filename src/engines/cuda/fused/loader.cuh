// The warpgroup that fills the ring. Weights and tokens come through the copy engine where there is
// one and it can describe them. Scales, whose rows have any length, always come by cp.async.
#pragma once

#include "engines/cuda/fused/pipeline.cuh"

namespace blockscale::cuda::fused {

// A stage has kScales scales in each row.
template <int kBits, int kScales, Flavour kFlavour>
class Loader {
  static constexpr bool kHasCopyEngine = kFlavour != Flavour::kPortable;
  static constexpr bool kIsPaired = kFlavour == Flavour::kPaired;
  static constexpr int kRows = block_weights(kFlavour);
  using Layout = StageLayout<kBits, kRows>;
  static constexpr int kStageStep = kStageDepth * kBits / 8;  // Along a row of weights.

 public:
  BLOCKSCALE_DEVICE Loader(const Product& p, uint8_t* memory)
      : p_(p), cursor_(memory, p.tiling, kFlavour, kBits), map_(p, cursor_.group_table()) {}

  // The first job is planned while the previous kernel still runs. Offsets that are read then are a
  // guess, which may have to be planned again.
  BLOCKSCALE_DEVICE void run() {
    bool has_waited = false;
#pragma unroll 1
    for (int index = 0, done = 0;;) {
      if (index == 0 && done == 0) map_.scan();
      if (thread() == 0) plan_job(index, done);
      sync_threads<kLoadingThreads>(1);
      const auto stages = static_cast<int>(uniform(job().stages));
      const bool is_guess = !has_waited && p_.problem.is_grouped();
      if (!is_guess && thread() == 0) cursor_.planned().arrive();
      ScaleRows scales = scale_rows();
      const auto begin = static_cast<int>(uniform(job().first_stage));
      if (!has_waited) {
        TRACE_L(1);
        follow_previous_kernel();
        TRACE_L(3);
        has_waited = true;
        if (!map_.is_current()) continue;
        if (is_guess && thread() == 0) cursor_.planned().arrive();
      }
      if (stages == 0) break;
      load_stages(begin, begin + stages, scales);
      if (done == 0) report_unfit_tokens();
      const bool ends_work = uniform(job().ends_work) != 0;
      index += ends_work ? 1 : 0;
      done = ends_work ? 0 : done + stages;
      cursor_.next_job();
    }
    wait_for_copies();
  }

 private:
  BLOCKSCALE_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kLoadingThreads); }
  BLOCKSCALE_DEVICE Job& job() const { return cursor_.job(); }
  BLOCKSCALE_DEVICE bool uses_maps() const { return kIsPaired || (kHasCopyEngine && p_.has_maps); }

  // The job that follows `done` stages of the block's work of this index.
  BLOCKSCALE_DEVICE void plan_job(int index, int done) const {
    const auto block = static_cast<int>(blockIdx.x / cluster_size(kFlavour));
    const Schedule schedule = map_.schedule();
    Job& job = this->job();
    Work work{};
    job.stages = 0;
    if (!schedule.work_at(block, index, work)) return;
    job.first_stage = work.begin + done;
    job.stages = min(work.end - job.first_stage, p_.slice_stages);
    const int end = job.first_stage + job.stages;
    job.ends_work = end == work.end;
    job.is_short = end * kStageDepth - kStageDepth / 2 >= p_.problem.k;
    job.adds = done > 0;
    const bool is_whole = work.end - work.begin == schedule.stages;
    job.takes_bias = is_whole && done == 0 && p_.problem.bias.is_present();
    const int share = share_index(schedule, work.tile, block);
    job.suspects = p_.suspects + share;
    job.destination = {partial_sums_of(p_, schedule, share), kTileWeights, 1, DataType::FLOAT,
                       true};
    job.place = map_.place_of(work.tile);
    if (is_whole) job.destination = Destination::in_c(p_, job.place);

    const auto origin = [&](const View& view) {
      return origin_of(view, p_.problem.shape, job.place.batch);
    };
    const auto& [data, scale, global] = p_.problem.b;
    job.scales = scale.base + origin(scale);
    job.global_scales = reinterpret_cast<const float*>(global.base) + origin(global);
    job.weight_byte = first_byte(origin(data), kBits) + job.place.weight * p_.weight_pitch;
    job.token_element = origin(p_.tokens.rows) + job.place.token * p_.tokens.pitch;
    job.weight_row = job.place.weight;
    job.token_row = job.place.token;
    if (job.place.batch == 0) return;
    job.weight_row = static_cast<int>(quotient(job.weight_byte, p_.weight_pitch));
    job.token_row = static_cast<int>(quotient(job.token_element, p_.tokens.pitch));
  }

  // The next aligned word of a row's scales, and the row's bytes from there on.
  struct ScaleRow {
    const uint8_t* word;
    int bytes_left;
  };
  using ScaleRows = std::array<ScaleRow, kRows / kLoadingThreads>;

  BLOCKSCALE_DEVICE ScaleRows scale_rows() const {
    ScaleRows rows;
#pragma unroll
    for (int at = 0; at < std::tuple_size_v<ScaleRows>; ++at) {
      const uint8_t* first =
          scales_of(p_, job(), first_weight<kFlavour>() + thread() + at * kLoadingThreads);
      const int byte =
          job().first_stage * kScales - static_cast<int>(reinterpret_cast<uintptr_t>(first) % 4);
      rows[at] = {first + byte, p_.scale_row_bytes - byte};
    }
    return rows;
  }

  BLOCKSCALE_DEVICE void load_stages(int begin, int end, ScaleRows& scales) {
    const Job& job = this->job();
    const bool is_first_warp = uniform(thread() < 32) != 0;
#pragma unroll 1
    for (int stage = begin; stage < end; ++stage, cursor_.advance()) {
      cursor_.wait_until_empty();
      if (!uses_maps()) {
        if (thread() == 0) cursor_.full().arrive();
        copy_weights(job, stage);
        copy_tokens(job, stage);
      } else if (is_first_warp) {
        load_boxes(job, stage);
      }
      copy_scales(scales);
      if (kScales == 8 && (stage == begin || stage == end - 1)) copy_global_scales(job);
      cursor_.full().arrive_after_copies();
    }
  }

  BLOCKSCALE_DEVICE void load_boxes(const Job& job, int stage) const {
    if constexpr (kHasCopyEngine) {
      const auto weight_row = static_cast<int>(uniform(job.weight_row)) + first_weight<kFlavour>();
      const auto token_row = static_cast<int>(uniform(job.token_row));
      if (!is_chosen_lane()) return;
      const int half_bytes = p_.tiling.tokens * 128;
      Barrier& full = cursor_.full();
      full.arrive_expecting(Layout::kScales + 2 * half_bytes);
      load_box(cursor_.stage(), p_.weight_map, stage * kStageStep, weight_row, full,
               p_.reads_weights_once ? evict_first_policy() : ordinary_policy());
      uint8_t* tokens = cursor_.stage() + Layout::kTokens;
      if constexpr (kIsPaired) {
        const auto half = static_cast<int>(blockIdx.x % 2);
        broadcast_box(tokens + half * half_bytes, p_.token_map, stage * kStageDepth + half * 64,
                      token_row, full);
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          load_box(tokens + half * half_bytes, p_.token_map, stage * kStageDepth + half * 64,
                   token_row, full, ordinary_policy());
      }
    }
  }

  // A thread copies 16 bytes of every kStep-th row. Rows past `rows` keep what they held.
  template <int kStep, int kRowBytes>
  BLOCKSCALE_DEVICE static void copy_column(uint32_t to, const uint8_t* from, int64_t pitch,
                                            int row, int rows, int bytes_left) {
    const int count = min(max(bytes_left, 0), 16);
    from += row * pitch;
#pragma unroll 4
    for (; row < rows; row += kStep, from += kStep * pitch, to += kStep * kRowBytes)
      copy_async<16>(to, from, count);
  }

  BLOCKSCALE_DEVICE void copy_weights(const Job& job, int stage) const {
    constexpr int kPieces = Layout::kRowBytes / 16;
    const int row = thread() / kPieces;
    const int byte = thread() % kPieces * 16;
    if (byte >= kStageStep) return;
    const int along = stage * kStageStep + byte;
    copy_column<kLoadingThreads / kPieces, Layout::kRowBytes>(
        shared_address(cursor_.stage()) + Layout::weight_offset(row, byte),
        p_.problem.b.data.base + job.weight_byte + along, p_.weight_pitch, row, job.place.weights,
        p_.row_bytes - along);
  }

  BLOCKSCALE_DEVICE void copy_tokens(const Job& job, int stage) const {
    const int row = thread() / 16;
    const int byte = thread() % 16 * 16;
    const int along = stage * kStageDepth * 2 + byte;
    copy_column<kLoadingThreads / 16, 128>(
        shared_address(cursor_.stage()) + Layout::kTokens + byte / 128 * p_.tiling.tokens * 128 +
            Layout::token_offset(row, byte % 128),
        p_.tokens.rows.base + 2 * job.token_element + along, 2 * p_.tokens.pitch, row,
        job.place.tokens, 2 * static_cast<int>(p_.problem.k) - along);
  }

  // Bytes past the row become zero.
  BLOCKSCALE_DEVICE void copy_scales(ScaleRows& rows) const {
    const uint32_t to =
        shared_address(cursor_.stage()) + Layout::kScales + thread() * kScaleRowBytes;
#pragma unroll
    for (int word = 0; word <= kScales / 4; ++word) {
      if (word == kScales / 4 && !p_.has_skewed_scales) break;
#pragma unroll
      for (int at = 0; at < std::tuple_size_v<ScaleRows>; ++at) {
        copy_async<4>(to + at * kLoadingThreads * kScaleRowBytes + 4 * word,
                      rows[at].word + 4 * word,
                      __vimin_s32_relu(rows[at].bytes_left - 4 * word, 4));
      }
    }
#pragma unroll
    for (ScaleRow& row : rows) row = {row.word + kScales, row.bytes_left - kScales};
  }

  BLOCKSCALE_DEVICE void copy_global_scales(const Job& job) const {
    const View& global = p_.problem.b.global;
    if (global.base == nullptr) return;
    const uint32_t to = shared_address(cursor_.stage()) + Layout::kScales + Layout::kGlobalScale;
#pragma unroll 1
    for (int row = thread(); row < kRows; row += kLoadingThreads) {
      copy_async<4>(to + row * kScaleRowBytes,
                    job.global_scales + clamped_weight(job.place, first_weight<kFlavour>() + row) *
                                            global.stride[p_.problem.shape.rank - 2],
                    4);
    }
  }

  BLOCKSCALE_DEVICE void report_unfit_tokens() const {
    const Job& job = this->job();
    const int pieces = p_.tokens.pieces;
    const uint8_t* flags = p_.tokens.unfit + int64_t{job.token_row} * pieces;
    uint32_t is_unfit = 0;
#pragma unroll 4
    for (int at = thread(); at < job.place.tokens * pieces; at += kLoadingThreads)
      is_unfit |= flags[at];
    is_unfit = uniform(is_unfit);
    if (thread() % 32 == 0) job.suspects->tokens[thread() / 32] = is_unfit;
  }

  const Product& p_;
  Cursor cursor_;
  TileMap map_;
};

}  // namespace blockscale::cuda::fused
