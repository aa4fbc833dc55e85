// The warpgroup that fills the ring. Weights and tokens come through the copy engine where there is
// one and it can describe them. Scales, whose rows have any length, always come by cp.async.
#pragma once

#include "engines/cuda/fused/pipeline.cuh"

namespace blockscale::cuda::fused {

template <int kBits, bool kHasCopyEngine>
class Loader {
  using Layout = StageLayout<kBits>;
  static constexpr int kStageStep = kStageDepth * kBits / 8;  // Along a row of weights.

 public:
  BLOCKSCALE_DEVICE Loader(const Product& p, uint8_t* memory)
      : p_(p), cursor_(memory, p.tiling, kBits), map_(p, cursor_.group_table()) {}

  // The first job is planned, and its weights brought into L2, while the previous kernel still
  // runs. Offsets that are read then are a guess, so a grouped problem is planned again.
  BLOCKSCALE_DEVICE void run() {
    bool has_waited = false;
#pragma unroll 1
    for (int index = 0, done = 0;;) {
      if (index == 0 && done == 0) map_.scan();
      if (thread() == 0) plan_job(index, done);
      sync_threads<kLoadingThreads>(1);
      const int stages = job().stages;
      if (!has_waited) {
        if (stages > 0) prefetch_job();
        follow_previous_kernel();
        has_waited = true;
        if (p_.problem.is_grouped()) continue;
      }
      if (stages == 0) break;
      load_job();
      if (done == 0) report_unfit_tokens();
      index += job().ends_work ? 1 : 0;
      done = job().ends_work ? 0 : done + stages;
      job_ = job_ + 1 == Control::kJobs ? 0 : job_ + 1;
    }
    cursor_.wait_until_empty();
    cursor_.full().arrive();
    if (thread() == 0) cursor_.full().arrive();
    wait_for_copies();
  }

 private:
  BLOCKSCALE_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kLoadingThreads); }
  BLOCKSCALE_DEVICE Job& job() const { return cursor_.control().jobs[job_]; }
  BLOCKSCALE_DEVICE bool uses_maps() const { return kHasCopyEngine && p_.has_maps; }
  BLOCKSCALE_DEVICE int scale_step() const { return p_.has_e4m3_scales ? 8 : 4; }

  // The job that follows `done` stages of the block's work of this index.
  BLOCKSCALE_DEVICE void plan_job(int index, int done) const {
    const auto block = static_cast<int>(blockIdx.x);
    const Schedule schedule = p_.tiling.schedule(map_.tiles());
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
    job.takes_bias = is_whole && done == 0;
    const int share = share_index(schedule, work.tile, block);
    job.suspects = p_.suspects + share;
    job.destination = {partial_sums_of(p_, schedule, share), kTileWeights, 1, DataType::FLOAT,
                       true};
    job.place = map_.place_of(work.tile);
    if (is_whole) job.destination = Destination::in_c(p_, job.place);

    const auto origin = [&](const View& view) {
      return batch_origin(view, p_.problem.shape, job.place.batch);
    };
    const auto& [data, scale, global] = p_.problem.b;
    job.scales = scale.base + origin(scale);
    job.global_scales = reinterpret_cast<const float*>(global.base) + origin(global);
    job.weight_byte = first_byte(origin(data), kBits) + job.place.weight * p_.weight_pitch;
    job.token_element = origin(p_.tokens.rows) + job.place.token * p_.tokens.pitch;
    job.weight_row = static_cast<int>(quotient(job.weight_byte, p_.weight_pitch));
    job.token_row = static_cast<int>(quotient(job.token_element, p_.tokens.pitch));
  }

  BLOCKSCALE_DEVICE void prefetch_job() const {
    if constexpr (kHasCopyEngine) {
      const Job& job = this->job();
      if (p_.has_maps && thread() == 0) {
        const int end = job.first_stage + min(job.stages, p_.prefetch_stages);
#pragma unroll 1
        for (int stage = job.first_stage; stage < end; ++stage)
          prefetch_box(p_.weight_map, stage * kStageStep, job.weight_row);
        prefetch_map(p_.token_map);
      }
#pragma unroll 1
      for (int weight = thread(); weight < job.place.weights; weight += kLoadingThreads) {
        const uint8_t* first = scales_of(p_, job, weight) + job.first_stage * scale_step();
        const int bytes = (min(job.stages, p_.prefetch_stages) - 1) * scale_step();
#pragma unroll 1
        for (int byte = 0; byte <= bytes; byte += 32) prefetch_to_l2(first + byte);
      }
    }
  }

  BLOCKSCALE_DEVICE void load_job() {
    const Job& job = this->job();
    const int end = job.first_stage + job.stages;
#pragma unroll 1
    for (int stage = job.first_stage; stage < end; ++stage, cursor_.advance()) {
      cursor_.wait_until_empty();
      if (!uses_maps()) {
        if (thread() == 0) cursor_.full().arrive();
        copy_weights(job, stage);
        copy_tokens(job, stage);
      } else if (thread() == 0) {
        load_boxes(job, stage);
      }
      copy_scales(job, stage);
      if (stage == job.first_stage || stage == end - 1) copy_global_scales(job);
      cursor_.full().arrive_after_copies();
    }
  }

  BLOCKSCALE_DEVICE void load_boxes(const Job& job, int stage) const {
    if constexpr (kHasCopyEngine) {
      const int half_bytes = p_.tiling.tokens * 128;
      Barrier& full = cursor_.full();
      full.arrive_expecting(Layout::kScales + 2 * half_bytes);
      load_box(cursor_.stage(), p_.weight_map, stage * kStageStep, job.weight_row, full,
               p_.reads_weights_once ? evict_first_policy() : ordinary_policy());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_box(cursor_.stage() + Layout::kTokens + half * half_bytes, p_.token_map,
                 stage * kStageDepth + half * 64, job.token_row, full, ordinary_policy());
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

  // The aligned words that hold each row's scales. Bytes past the row become zero.
  BLOCKSCALE_DEVICE void copy_scales(const Job& job, int stage) const {
    const int lanes_shift = p_.scale_words - 1;
    const int word = thread() & ((1 << lanes_shift) - 1);
    if (word >= p_.scale_words) return;
    const int along = stage * scale_step() + 4 * word;
    const uint32_t to = shared_address(cursor_.stage()) + Layout::kScales + 4 * word;
    const Job copy{.place = job.place, .scales = job.scales};
#pragma unroll 2
    for (int row = thread() >> lanes_shift; row < kTileWeights;
         row += kLoadingThreads >> lanes_shift) {
      const uint8_t* first = scales_of(p_, copy, row);
      const int byte = along - static_cast<int>(reinterpret_cast<uintptr_t>(first) % 4);
      copy_async<4>(to + row * kScaleRowBytes, first + byte,
                    min(max(p_.scale_row_bytes - byte, 0), 4));
    }
  }

  BLOCKSCALE_DEVICE void copy_global_scales(const Job& job) const {
    const View& global = p_.problem.b.global;
    if (global.base == nullptr) return;
    const uint32_t to = shared_address(cursor_.stage()) + Layout::kScales + Layout::kGlobalScale;
#pragma unroll 1
    for (int row = thread(); row < kTileWeights; row += kLoadingThreads) {
      copy_async<4>(to + row * kScaleRowBytes,
                    job.global_scales +
                        clamped_weight(job.place, row) * global.stride[p_.problem.shape.rank - 2],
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
  int job_ = 0;
};

}  // namespace blockscale::cuda::fused
