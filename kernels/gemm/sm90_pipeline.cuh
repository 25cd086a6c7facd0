// The Hopper pipeline that every product shares: persistent blocks, each on 128-row tiles of d.
//
//   warpgroup 0     one thread takes jobs from the Schedule, and loads their steps by TMA into a ring of
//                   stages; the other three warps take turns to load their scales
//   warpgroups 1-2  each multiplies 64 rows of the tile with wgmma, then stores them
//
// The `Multiplier` (sm90_multipliers.cuh) says what a stage holds and what the consumers do with it.
//
// In a cluster of two, the blocks sit one above the other; each loads half of their common tile of B for
// both. A stage's `full` barrier waits for the producers and the stage's bytes. Its `empty` barrier waits for
// every consumer warp of the cluster, since a load overwrites the stage in both blocks. The ring runs on
// across jobs, so the next tile loads during the epilogue. A job reaches the consumers through shared memory
// with its first stage, and a job without steps ends them.
//
// Shared memory: output buffers and as many stages as fit (32 KiB, and 4 of 48 KiB, for tiles 256 wide).
#pragma once

#include "common/overlap.cuh"
#include "gemm/sm90_output.cuh"
#include "gemm/sm90_scales.cuh"

namespace karat::kernels::pipeline {

inline constexpr int kConsumerWarps = 8;
inline constexpr int kScaleWarps = 3;
inline constexpr int kPipelineThreads = 3 * sm90::kWarpgroupSize;

struct Problem {
  Input a, b;
  Output output;
  Stack squares;
  Schedule schedule;
  int unloaded_bytes;  ///< of A's tile, if A has fewer rows than that
  bool scales_last;
  bool loads_scales;
  int gathering_lanes;  ///< of the warp that loads scales

  [[nodiscard]] __device__ int arrivals_per_stage() const { return loads_scales ? 2 + gathering_lanes : 1; }
};

template <class Multiplier>
struct Shared {
  struct Stage {
    Tile<kTileM> a;
    typename Multiplier::TileB b;
  };
  using Scales = typename Multiplier::Scales;
  static constexpr bool kHasScales = !std::is_empty_v<Scales>;
  static constexpr int kStageBytes = sizeof(Stage) + (kHasScales ? sizeof(Scales) : 0);
  /// Per warp: a whole 16-bit tile, unless that would cost the fourth stage.
  static constexpr int kBuffers = Multiplier::kTileN > 192 ? 2 : ceil_div(Multiplier::kTileN, 64);
  static constexpr int kOutputBytes = kConsumerWarps * kBuffers * kChunkBytes;
  static constexpr int kStages = (sm90::kSharedMemoryBytes - kOutputBytes - 640) / kStageBytes;
  static_assert(kStages >= 4, "fewer stages do not hide the latency of a load");
  /// The ring can hold a job per stage while the consumers store one more.
  static constexpr int kJobs = kStages + 1;

  Stage stages[kStages];
  char output[kOutputBytes];
  Scales scales[kStages];
  Job jobs[kJobs];
  sm90::Barrier full[kStages];
  sm90::Barrier empty[kStages];
};

/// A consumer warp's place in the ring.
template <class Multiplier>
struct Feed {
  Shared<Multiplier>& shared;
  int warp;
  unsigned cluster_size;
  sm90::RingPosition<Shared<Multiplier>::kStages> ring;

  __device__ void wait() const { shared.full[ring.stage].wait(ring.parity); }
  [[nodiscard]] __device__ bool is_full() const { return shared.full[ring.stage].test(ring.parity); }
  [[nodiscard]] __device__ const auto& tiles() const { return shared.stages[ring.stage]; }
  [[nodiscard]] __device__ const auto& scales() const { return shared.scales[ring.stage]; }
  __device__ void release(int stage) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    if (lane < cluster_size) shared.empty[stage].arrive_in_block(lane);
  }
  /// For a warpgroup without rows, whose wgmmas would only slow the other's.
  __device__ void skip(int steps) {
    for (; steps > 0; --steps, ring.advance()) {
      wait();
      __syncwarp();  // every lane has seen the stage full
      release(ring.stage);
    }
  }
  __device__ void release_previous() const {
    release((ring.stage > 0 ? ring.stage : Shared<Multiplier>::kStages) - 1);
  }
};

template <class Multiplier>
__device__ __forceinline__ void produce(const Problem& problem, Shared<Multiplier>& shared) {
  using Memory = Shared<Multiplier>;
  const Schedule& schedule = problem.schedule;
  const bool has_partner = schedule.cluster_size == 2;
  const int rank = has_partner ? blockIdx.x % 2 : 0;
  wait_for_previous_kernel();  // the consumers touch no global memory before their first stage is full
  const int panels = schedule.count_panels();
  sm90::RingPosition<Memory::kStages> ring;
  sm90::RingPosition<Memory::kJobs> slot;
  const auto wait_for_room = [&] { shared.empty[ring.stage].wait(ring.parity ^ 1); };
  for (int index = has_partner ? blockIdx.x / 2 : blockIdx.x; index < schedule.count_jobs(panels);
       index += schedule.clusters, slot.advance()) {
    Job job = schedule.job(index, rank, panels);
    wait_for_room();
    shared.jobs[slot.stage] = job;
    for (; job.steps > 0; --job.steps, schedule.advance(job), ring.advance()) {
      auto& stage = shared.stages[ring.stage];
      sm90::Barrier& full = shared.full[ring.stage];
      wait_for_room();
      full.arrive_expecting(sizeof stage - problem.unloaded_bytes);
      stage.b.load(problem.b, job, job.col, full, {has_partner, rank});
      stage.a.load(problem.a, job, job.row, full, {});
    }
  }
  wait_for_room();
  shared.jobs[slot.stage].steps = 0;
#pragma unroll 1
  for (int i = 0; i < problem.arrivals_per_stage(); ++i) shared.full[ring.stage].arrive();
  // The block must not exit while its partner's consumers can still arrive at its barriers.
  for (int stage = 1; stage < Memory::kStages; ++stage) {
    ring.advance();
    wait_for_room();
  }
}

/// Follows `produce` through the same jobs and stages. A stage cannot fill, nor the ring move on, without
/// it. A warp takes about 0.3 us for a step on an H100, longer than a narrow tile does, so each of
/// kScaleWarps takes every third, from step `turn` on.
template <class Multiplier>
__device__ __forceinline__ void produce_scales(const Problem& problem, Shared<Multiplier>& shared, int turn) {
  const Schedule& schedule = problem.schedule;
  const bool has_partner = schedule.cluster_size == 2;
  const int rank = has_partner ? blockIdx.x % 2 : 0;
  wait_for_previous_kernel();
  const int panels = schedule.count_panels();
  sm90::RingPosition<Shared<Multiplier>::kStages> ring;
  for (int index = has_partner ? blockIdx.x / 2 : blockIdx.x; index < schedule.count_jobs(panels);
       index += schedule.clusters) {
    for (Job job = schedule.job(index, rank, panels); job.steps > 0;) {
      typename Multiplier::Scales::Cursor cursor(problem.a, problem.b, job);
#pragma unroll 1
      do {
        if (turn-- > 0) {
          cursor.skip_step();
        } else {
          turn = kScaleWarps - 1;
          shared.empty[ring.stage].wait(ring.parity ^ 1);
          shared.scales[ring.stage].load(cursor, problem.gathering_lanes, shared.full[ring.stage]);
        }
        schedule.advance(job);
        ring.advance();
      } while (--job.steps > 0 && job.term != 0);
    }
  }
}

/// The shuffle tells the compiler that the value is the same across the warp, so descriptors stay uniform.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

template <class Multiplier>
__device__ __forceinline__ void consume(const Problem& problem, Shared<Multiplier>& shared, int warp) {
  Feed<Multiplier> feed = {shared, warp, static_cast<unsigned>(problem.schedule.cluster_size)};
  constexpr int kBuffers = Shared<Multiplier>::kBuffers;
  WarpOutput<kBuffers> output(problem.output, shared.output + warp * kBuffers * kChunkBytes, warp);
  for (sm90::RingPosition<Shared<Multiplier>::kJobs> slot;; slot.advance()) {
    feed.wait();
    const Job& job = shared.jobs[slot.stage];
    const int steps = uniform(job.steps);
    if (steps <= 0) break;
    const Job tile = {.row = uniform(job.row),
                      .row_end = uniform(job.row_end),
                      .col = uniform(job.col),
                      .d_batch = uniform(job.d_batch)};
    if (tile.row + warp / 4 * (kTileM / 2) >= tile.row_end) {
      feed.skip(steps);
      continue;
    }
    output.prefetch_addend(tile, Multiplier::kTileN);
    float sums[Multiplier::kTileN / 2];
    Multiplier::multiply(sums, problem, tile, steps, feed);
    if constexpr (Shared<Multiplier>::kHasScales) {
      if (problem.scales_last) scale_sums(sums, problem.a, problem.b, job, tile.row + warp * kChunkRows);
    }
    output.is_plain(tile, Multiplier::kTileN) ? output.store_plain(sums, tile) : output.store(sums, tile);
  }
  output.finish();
}

template <class Multiplier>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    pipeline_kernel(const __grid_constant__ Problem problem) {
  auto& shared = *shared_memory<Shared<Multiplier>>();
  if (threadIdx.x == 0) {
    sm90::prefetch_tensor_map(problem.a.map);
    sm90::prefetch_tensor_map(problem.b.map);
    for (sm90::Barrier& full : shared.full) full.init(problem.arrivals_per_stage());
    for (sm90::Barrier& empty : shared.empty) empty.init(kConsumerWarps * problem.schedule.cluster_size);
  }
  if constexpr (Shared<Multiplier>::kHasScales) {
    if (problem.scales_last) {
      for (auto& scales : shared.scales) scales.fill_with_ones();
    }
  }
  let_next_kernel_start();
  sm90::publish_barriers();

  const int warp = uniform(static_cast<int>(threadIdx.x) / kWarpSize);
  if (warp < 4) {
    sm90::give_up_registers<40>();
    if (warp == 0 && sm90::is_elected()) produce(problem, shared);
    if constexpr (Shared<Multiplier>::kHasScales) {
      if (warp > 0 && problem.loads_scales) produce_scales(problem, shared, warp - 1);
    }
  } else {
    sm90::take_registers<232>();
    consume(problem, shared, warp - 4);
  }
}

template <class Multiplier>
void launch_pipeline(const Plan& plan, const Launch& launch) {
  static_assert(sizeof(Shared<Multiplier>) <= sm90::kSharedMemoryBytes);
  const Schedule& schedule = plan.schedule;
  // TMA fills rows with zeros more slowly than it loads them, so a short A gets a short box. The rest of its
  // tile holds stale bytes, which reach only rows of d that are not stored.
  const int a_rows = plan.a.is_k_major ? std::min(ceil_div(schedule.m, 8) * 8, kTileM) : kTileM;
  Problem problem = {Input::of(plan.a, a_rows, 1),
                     Input::of(plan.b, Multiplier::kTileN, schedule.cluster_size),
                     Output::of(plan),
                     plan.squares,
                     schedule,
                     (kTileM - a_rows) * kStepBytes,
                     plan.scales_last,
                     plan.product.is_scaled && !plan.scales_last};
  if constexpr (Shared<Multiplier>::kHasScales)
    problem.gathering_lanes = Multiplier::Scales::count_gathering_lanes(plan);
  const auto cluster_size = static_cast<unsigned>(schedule.cluster_size);
  launch_overlapped(pipeline_kernel<Multiplier>,
                    {schedule.clusters * cluster_size, kPipelineThreads, sizeof(Shared<Multiplier>)}, launch,
                    problem, cluster_size);
}

}  // namespace karat::kernels::pipeline
