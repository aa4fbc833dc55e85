// The warpgroup that plans the product's jobs and fills its ring.
#pragma once

#include "engines/cuda/fused/copier.cuh"
#include "engines/cuda/fused/pipeline.cuh"

namespace blockscale::cuda::fused {

// A stage has kScales scales in each row.
template <int kBits, int kScales, Flavour kFlavour>
class Loader {
 public:
  using OwnCopier =
      Copier<kBits, kScales, kFlavour, kLoadingThreads, kFlavour != Flavour::kPortable>;

  BLOCKSCALE_DEVICE Loader(const Product& p, uint8_t* memory)
      : p_(p), cursor_(memory, p.tiling), map_(p, cursor_.group_table()) {}

  // The first job is planned while the previous kernel still runs. Offsets that are read then are a
  // guess, which may have to be planned again.
  BLOCKSCALE_DEVICE void run() {
    bool has_waited = false;
#pragma unroll 1
    for (int index = 0, done = 0;;) {
      if (index == 0 && done == 0) map_.scan();
      // Planning takes as long as a few stages, so lanes plan several works side by side.
      const int at_once = p_.slice_stages < p_.tiling.stages ? 1 : Control::kPlannedAtOnce;
      const bool is_guess = !has_waited && p_.problem.is_grouped();
      if (done > 0 || (index & (at_once - 1)) == 0) {
        if (thread() < at_once) {
          plan_job(index + thread(), done, cursor_.job(thread()));
          if (!is_guess) cursor_.planned(thread()).arrive();
        }
        sync_threads<kLoadingThreads>(1);
      }
      const auto stages = static_cast<int>(uniform(job().stages));
      OwnCopier copier(p_);
      copier.start(job());
      const auto begin = static_cast<int>(uniform(job().first_stage));
      if (!has_waited) {
        follow_previous_kernel();
        has_waited = true;
        if (!map_.is_current()) continue;
        if (is_guess && thread() < at_once) cursor_.planned(thread()).arrive();
      }
      if (stages == 0) break;
      load_stages(begin, begin + stages, copier);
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

  // The job that follows `done` stages of the block's work of this index.
  BLOCKSCALE_DEVICE void plan_job(int index, int done, Job& job) const {
    const auto block = static_cast<int>(blockIdx.x / tile_blocks(kFlavour));
    const Schedule schedule = map_.schedule();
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
    job.is_whole = is_whole;
    job.takes_bias = is_whole && done == 0 && p_.problem.bias.is_present();
    job.share = share_index(schedule, work.tile, block);
    const Place place = map_.place_of(work.tile);
    job.destination = is_whole ? Destination::in_c(p_, place)
                               : Destination{partial_sums_of(p_, schedule, job.share), kTileWeights,
                                             1, DataType::FLOAT, 4};
    static_cast<Source&>(job) = locate<kBits>(p_, place);
  }

  BLOCKSCALE_DEVICE void load_stages(int begin, int end, const OwnCopier& copier) {
#pragma unroll 1
    for (int stage = begin; stage < end; ++stage, cursor_.advance()) {
      cursor_.wait_until_empty();
      copier.copy(job(), stage, stage == begin || stage == end - 1, cursor_.stage(),
                  cursor_.full());
    }
  }

  const Product& p_;
  Cursor cursor_;
  TileMap map_;
};

}  // namespace blockscale::cuda::fused
