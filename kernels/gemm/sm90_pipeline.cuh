// The Hopper pipeline that every product shares: persistent blocks, each on tiles of 128 or 64 rows of d.
//
//   warpgroup 0     one thread takes jobs from the Schedule, and loads their steps by TMA into a ring of
//                   stages; up to three more warps take turns to load their scales
//   warpgroups 1-2  each multiplies 64 rows of the tile with wgmma, then stores them
//
// The `Multiplier` (sm90_multipliers.cuh) says what a stage holds and what the consumers do with it. The
// `Ending` stores their sums: as they are, or through an activation (sm90_fused.cu).
//
// In a cluster of two, the blocks sit one above the other; each loads half of their common tile of B for
// both. A stage's `full` barrier waits for the producers and the stage's bytes. Its `empty` barrier waits for
// the consumers of the whole cluster, since a load overwrites the stage in both blocks. The ring runs on
// across jobs, so the next tile loads during the epilogue. A job reaches the consumers through shared memory
// with its first stage, and a job without steps ends them.
//
// Where the tiles are too few, a cluster's blocks instead share the steps of one tile (sm90_cluster_sum.cuh).
//
// Shared memory: output buffers and as many stages as fit (32 KiB, and 4 of 48 KiB, for tiles 256 wide).
#pragma once

#include "common/overlap.cuh"
#include "gemm/sm90_adjust.cuh"
#include "gemm/sm90_cluster_sum.cuh"
#include "gemm/sm90_scales.cuh"

namespace karat::kernels::pipeline {

inline constexpr int kPipelineThreads = 3 * sm90::kWarpgroupSize;

struct Problem {
  Input a, b;
  Output output;
  Stack squares;
  Schedule schedule;
  bool scales_last;
  bool loads_scales;
  int gathering_lanes;  ///< of the warp that loads scales
  Adjustment adjustment;

  [[nodiscard]] __device__ int arrivals_per_stage() const { return loads_scales ? 2 + gathering_lanes : 1; }
};

/// The Ending without an activation.
struct Stored {
  static constexpr bool kMayPair = false;

  explicit Stored(const Plan& /*plan*/) {}

  template <int kBuffers, int kCount>
  __device__ __forceinline__ void store(WarpOutput<kBuffers>& output, float (&sums)[kCount], const Job& tile,
                                        int /*first_row*/) const {
    output.is_plain(tile, 2 * kCount) ? output.store_plain(sums, tile) : output.store(sums, tile);
  }
};

template <class Ending>
struct Arguments {
  Problem problem;
  Ending ending;
};

template <class Multiplier>
struct Shared {
  struct Stage {
    Tile<kTileM> a;
    typename Multiplier::TileB b;
  };
  using Scales = typename Multiplier::Scales;
  static constexpr bool kHasScales = !std::is_empty_v<Scales>;
  /// A warp takes about 0.3 us to load a step's scales on an H100, longer than a narrow tile's step takes.
  /// Beside a wide tile, or short runs with their many scales, more warps only take cycles from the
  /// consumers: 1 to 2%.
  static constexpr int kScaleWarps = Multiplier::kTileN >= 192 || sizeof(Scales) > 2048 ? 1 : 3;
  static constexpr int kStageBytes = sizeof(Stage) + (kHasScales ? sizeof(Scales) : 0);
  /// Per warp: a whole 16-bit tile, unless that would cost the fourth stage. An activation needs two.
  static constexpr int kBuffers = Multiplier::kTileN > 192 || (Multiplier::kTileN == 64 && !kHasScales)
                                      ? 2
                                      : ceil_div(Multiplier::kTileN, 64);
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
  ClusterSum cluster_sum;
  static_assert(sizeof stages >= ClusterSum::kParts * kChunkRows * Multiplier::kTileN * sizeof(float));
};

/// A block's place in the grid.
struct Place {
  int cluster, rank;

  __device__ static Place here() {
    return {static_cast<int>(cuda::ptx::get_sreg_clusterid_x()),
            static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank())};
  }
};

/// A consumer warp's place in the ring.
template <class Multiplier>
struct Feed {
  Shared<Multiplier>& shared;
  int warp;
  int partner;  ///< the other block that loads this block's stages, if this lane tells it; else -1
  sm90::RingPosition<Shared<Multiplier>::kStages> ring;

  __device__ void wait() const { shared.full[ring.stage].wait(ring.parity); }
  [[nodiscard]] __device__ bool is_full() const { return shared.full[ring.stage].test(ring.parity); }
  [[nodiscard]] __device__ const auto& tiles() const { return shared.stages[ring.stage]; }
  [[nodiscard]] __device__ const auto& scales() const { return shared.scales[ring.stage]; }
  /// Every lane arrives in its own block, as racecheck does not see that one speaks for the others' reads of
  /// jobs and scales.
  __device__ void release(int stage) const {
    shared.empty[stage].arrive();
    if (partner >= 0) shared.empty[stage].arrive_in_block(partner);
  }
  /// For a warpgroup without rows, whose wgmmas would only slow the other's.
  __device__ void skip(int steps) {
    for (; steps > 0; --steps, ring.advance()) {
      wait();
      release(ring.stage);
    }
  }
  __device__ void release_previous() const {
    release((ring.stage > 0 ? ring.stage : Shared<Multiplier>::kStages) - 1);
  }
};

template <bool kMayPair, class Multiplier>
__device__ __forceinline__ void produce(const Problem& problem, Shared<Multiplier>& shared) {
  using Memory = Shared<Multiplier>;
  const Schedule& schedule = problem.schedule;
  const auto [cluster, rank] = Place::here();
  if (schedule.has_tables()) wait_for_previous_kernel();
  const int panels = schedule.count_panels();
  sm90::RingPosition<Memory::kStages> ring;
  sm90::RingPosition<Memory::kJobs> slot;
  const auto wait_for_room = [&] { shared.empty[ring.stage].wait(ring.parity ^ 1); };
  for (int index = cluster; index < schedule.count_jobs(panels); index += schedule.clusters, slot.advance()) {
    Job job = schedule.job(index, rank, panels);
    // A cluster's lower block may have no rows. It loads the first ones, since those are there.
    const int first_row = job.row < job.row_end ? job.row : 0;
    const auto load_steps = [&](Share a, Share b, bool spans_batches) {
      constexpr int kBRowBytes = sizeof(typename Multiplier::TileB) / Multiplier::kTileN;
#pragma unroll 1
      for (; job.steps > 0; --job.steps, ring.advance()) {
        auto& stage = shared.stages[ring.stage];
        sm90::Barrier& full = shared.full[ring.stage];
        wait_for_room();
        full.arrive_expecting(a.rows * kStepBytes + b.rows * kBRowBytes);
        stage.b.load(problem.b, job, job.col, full, b);
        stage.a.load(problem.a, job, first_row, full, a);
        spans_batches ? schedule.advance(job) : void(job.term += schedule.step_terms);
      }
    };
    wait_for_room();
    shared.jobs[slot.stage] = job;
    const Share a = problem.a.share_of(job.row_end - job.row);
    const bool is_paired = kMayPair && schedule.pairs_halves;
    Share b = problem.b.share_of(is_paired ? Multiplier::kTileN : problem.output.n - job.col,
                                 schedule.cluster_size == 2, rank);
    b.is_paired = is_paired;
    b.skip = kMayPair ? problem.b.skip : 0;
    wait_for_previous_kernel();  // the consumers touch no global memory before their first stage is full
    // This one thread's pace limits a narrow tile, so the usual case gets a loop without choices.
    if (a.is_k_major && b.is_k_major && !b.has_partner && schedule.walk != Walk::summed) {
      load_steps({a.map, a.rows}, {.map = b.map, .rows = b.rows, .is_paired = is_paired, .skip = b.skip},
                 false);
    } else {
      load_steps(a, b, true);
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
/// it. The kScaleWarps warps take the steps in turn, this one from step `turn` on.
template <class Multiplier>
__device__ __forceinline__ void produce_scales(const Problem& problem, Shared<Multiplier>& shared, int turn) {
  constexpr int kWarps = Shared<Multiplier>::kScaleWarps;
  const Schedule& schedule = problem.schedule;
  const auto [cluster, rank] = Place::here();
  if (schedule.has_tables()) wait_for_previous_kernel();
  const int panels = schedule.count_panels();
  sm90::RingPosition<Shared<Multiplier>::kStages> ring;
  for (int index = cluster; index < schedule.count_jobs(panels); index += schedule.clusters) {
    for (Job job = schedule.job(index, rank, panels); job.steps > 0;) {
      typename Multiplier::Scales::Cursor cursor(problem.a, problem.b, job);
      wait_for_previous_kernel();
#pragma unroll 1
      do {
        if (kWarps > 1 && turn-- > 0) {
          cursor.skip_step();
        } else {
          turn = kWarps - 1;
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

template <class Multiplier, class Ending>
__device__ __forceinline__ void consume(const Problem& problem, const Ending& ending,
                                        Shared<Multiplier>& shared, int warp) {
  constexpr int kCount = Multiplier::kTileN / 2;
  constexpr bool kHasIntegers = std::is_same_v<typename Multiplier::Sums, int[kCount]>;
  const bool scales_last = (kHasIntegers || Shared<Multiplier>::kHasScales) && problem.scales_last;
  const Adjustment& adjustment = problem.adjustment;
  const int sharers = problem.schedule.sharers;
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  Feed<Multiplier> feed = {shared, warp,
                           lane == 0 && problem.schedule.cluster_size == 2 ? Place::here().rank ^ 1 : -1};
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
      if (sharers > 1) shared.cluster_sum.leave_stages(sharers);
      continue;
    }
    output.prefetch_addend(tile, Multiplier::kTileN);
    const int first_row = tile.row + warp * kChunkRows;
    const auto patch = [&] {
      return Patch<kCount>{first_row, problem.schedule.m, tile.col, Ending::kMayPair ? problem.b.skip : 0,
                           problem.output.n};
    };
    if (scales_last) prefetch_last_scales(problem.a, problem.b, job, patch());
    if (adjustment.bias.data != nullptr)
      prefetch_bias(adjustment.bias, problem.schedule.group_of(job), patch());
    typename Multiplier::Sums sums;
    Multiplier::multiply(sums, problem, tile, steps, feed);
    if (sharers > 1) {
      shared.cluster_sum.leave_stages(sharers);
      if (first_row >= tile.row_end ||
          !shared.cluster_sum.add(sums, shared.stages, warp, Place::here().rank, sharers))
        continue;
    }
    const auto finish = [&](float (&floats)[kCount]) {
      if (scales_last) scale_sums(floats, problem.a, problem.b, job, patch());
      if (adjustment.has_alpha_or_bias())
        add_bias(floats, adjustment, problem.schedule.group_of(job), patch());
      ending.store(output, floats, tile, first_row);
    };
    if constexpr (kHasIntegers) {
      if (adjustment.column_sums != nullptr) subtract_zeros(sums, adjustment, patch());
      float floats[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) floats[i] = static_cast<float>(sums[i]);
      finish(floats);
    } else {
      finish(sums);
    }
  }
  output.finish();
}

template <class Multiplier, class Ending>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    pipeline_kernel(const __grid_constant__ Arguments<Ending> arguments) {
  const Problem& problem = arguments.problem;
  auto& shared = *shared_memory<Shared<Multiplier>>();
  if (threadIdx.x < Shared<Multiplier>::kStages) {
    shared.full[threadIdx.x].init(problem.arrivals_per_stage());
    shared.empty[threadIdx.x].init(kConsumerWarps * (kWarpSize + problem.schedule.cluster_size - 1));
  } else if (threadIdx.x == kWarpSize) {
    problem.a.prefetch_maps();
    problem.b.prefetch_maps();
    if (problem.output.tma_cols > 0) sm90::prefetch_tensor_map(problem.output.d_map);
  } else if (threadIdx.x == 2 * kWarpSize) {
    shared.cluster_sum.init(problem.schedule.sharers);
  }
  if constexpr (Shared<Multiplier>::kHasScales) {
    if (!problem.loads_scales) {
      for (auto& scales : shared.scales) scales.fill_with_ones();
    }
  }
  let_next_kernel_start();
  sm90::publish_barriers();

  const int warp = uniform(static_cast<int>(threadIdx.x) / kWarpSize);
  if (warp < 4) {
    sm90::give_up_registers<56>();
    if (warp == 0 && sm90::is_elected()) produce<Ending::kMayPair>(problem, shared);
    if constexpr (Shared<Multiplier>::kHasScales) {
      if (warp > 0 && warp <= Shared<Multiplier>::kScaleWarps && problem.loads_scales)
        produce_scales(problem, shared, warp - 1);
    }
  } else {
    sm90::take_registers<224>();
    consume(problem, arguments.ending, shared, warp - 4);
  }
}

template <class Multiplier, class Ending = Stored>
void launch_pipeline(const Plan& plan, const Launch& launch) {
  static_assert(sizeof(Shared<Multiplier>) <= sm90::kSharedMemoryBytes);
  const Schedule& schedule = plan.schedule;
  const int a_rows = std::min(schedule.m, schedule.tile_m);
  // Only the device knows where groups end. Theirs is a guess that covers most small ones.
  const int a_edge = schedule.walk == Walk::panels
                         ? 2 * std::min(ceil_div(schedule.m, schedule.g), kTileM / 4)
                         : (schedule.m - 1) % schedule.tile_m + 1;
  const auto n = static_cast<int>(plan.product.n);
  const int b_edge = schedule.pairs_halves ? Multiplier::kTileN : (n - 1) % Multiplier::kTileN + 1;
  const int b_parts = schedule.pairs_halves && plan.b.is_k_major ? 2 : schedule.cluster_size;
  Problem problem = {.a = Input::of(plan.a, a_rows, a_edge, 1),
                     .b = Input::of(plan.b, Multiplier::kTileN, b_edge, b_parts),
                     .output = Output::of(plan),
                     .squares = plan.squares,
                     .schedule = schedule,
                     .scales_last = plan.scales_last,
                     .loads_scales = plan.product.is_scaled && !plan.scales_last,
                     .adjustment = plan.adjustment};
  if (schedule.pairs_halves) problem.b.skip = (n - Multiplier::kTileN) / 2;
  if constexpr (Shared<Multiplier>::kHasScales)
    problem.gathering_lanes = Multiplier::Scales::count_gathering_lanes(plan);
  const auto cluster_size = static_cast<unsigned>(schedule.blocks_per_cluster());
  launch_overlapped(pipeline_kernel<Multiplier, Ending>,
                    {schedule.clusters * cluster_size, kPipelineThreads, sizeof(Shared<Multiplier>)}, launch,
                    Arguments<Ending>{problem, Ending(plan)}, cluster_size > 1 ? cluster_size : 0);
}

/// Instantiates the pipeline for each of kWidths, and launches the one that the plan names.
template <template <int> class Multiplier, auto& kWidths, class Ending = Stored>
void launch_width(const Plan& plan, const Launch& launch) {
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    ((plan.schedule.tile_n == kWidths[kIndices]
          ? launch_pipeline<Multiplier<kWidths[kIndices]>, Ending>(plan, launch)
          : void()),
     ...);
  }(std::make_index_sequence<kWidths.size()>());
}

/// These instances have source files of their own: the three FP8 methods, and those with an activation.
void launch_scaled(const Plan& plan, const Launch& launch);
void launch_fused(const Plan& plan, const Launch& launch);

}  // namespace karat::kernels::pipeline
