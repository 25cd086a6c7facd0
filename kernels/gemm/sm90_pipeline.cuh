// The Hopper pipeline that every product shares: persistent blocks, each on tiles of 128 or 64 rows of d.
//
//   warpgroup 0     one thread takes jobs from the Schedule, and loads their steps by TMA into a ring of
//                   stages; up to three more warps take turns to load their scales
//   warpgroups 1-2  each multiplies 64 rows of the tile with wgmma, then stores them
//
// The `Multiplier` (sm90_multipliers.cuh) says what a stage holds and what the consumers do with it. The
// `Ending` stores their sums: as they are, or through an activation (sm90_fused.cu).
//
// The ring (sm90_ring.cuh) runs on across jobs, so the next tile loads during the epilogue. A job reaches the
// consumers through shared memory with its first stage, and a job without steps ends them. The first job is
// found while the barriers are set up, so the consumers prepare for it while its first stage loads. Code that
// runs once takes about ten cycles an instruction, so the way to the first load is kept short.
//
// In a cluster of two, the partners each load half of their common tile of A or B for both. Where the tiles
// are too few, a cluster's blocks instead share the steps of one tile (sm90_cluster_sum.cuh).
#pragma once

#include "common/overlap.cuh"
#include "gemm/sm90_adjust.cuh"
#include "gemm/sm90_problem.cuh"
#include "gemm/sm90_ring.cuh"
#include "gemm/sm90_scales.cuh"

namespace karat::kernels::pipeline {

inline constexpr int kPipelineThreads = 3 * sm90::kWarpgroupSize;

/// Which of WarpOutput's functions stores a warp's part of a tile.
enum class Way : int { plain, transposed, general };

/// The Ending without an activation.
struct Stored {
  static constexpr bool kActivates = false;

  explicit Stored(const Plan& /*plan*/) {}

  template <int kBuffers, int kCount>
  __device__ __forceinline__ void store(WarpOutput<kBuffers>& output, float (&sums)[kCount], const Job& tile,
                                        Way way) const {
    if (way == Way::plain) [[likely]]
      return output.store_plain(sums, tile);
    way == Way::transposed ? output.store_transposed(sums, tile) : output.store(sums, tile);
  }
};

template <class Ending>
struct Arguments {
  Problem problem;
  Ending ending;
};

/// A block's place in the grid.
struct Place {
  int cluster, rank;

  __device__ static Place here() {
    return {static_cast<int>(cuda::ptx::get_sreg_clusterid_x()),
            static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank())};
  }
};

/// The jobs of a block, in order.
struct Jobs {
  const Schedule& schedule;
  int index = Place::here().cluster;

  [[nodiscard]] __device__ static Job first(const Schedule& schedule) {
    const auto [cluster, rank] = Place::here();
    if (schedule.is_single()) [[likely]]
      return schedule.job<true>(cluster, rank, schedule.slab_panels);
    if (schedule.has_tables()) wait_for_previous_kernel();
    return Jobs{schedule}.current();
  }

  [[nodiscard]] __device__ Job next() {
    index += schedule.clusters;
    return current();
  }

  /// After the last, one without steps.
  [[nodiscard]] __device__ Job current() const {
    const int panels = schedule.count_panels();
    return index < schedule.count_jobs(panels) ? schedule.job(index, Place::here().rank, panels) : Job{};
  }
};

template <bool kMayPair, class Multiplier>
__device__ __forceinline__ void produce(const Problem& problem, Shared<Multiplier>& shared, Jobs jobs) {
  using Memory = Shared<Multiplier>;
  const Schedule& schedule = problem.schedule;
  const int rank = Place::here().rank;
  sm90::RingPosition<Memory::kStages> ring;
  sm90::RingPosition<Memory::kJobs> slot;
  const auto wait_for_room = [&] { shared.empty[ring.stage].wait(ring.parity ^ 1); };
  Job job = shared.first.job;
  const int step_terms = held(schedule.step_terms);
  if (job.steps == 0) return;  // and so does a partner
  wait_for_previous_kernel();
  do {
    const bool is_paired = kMayPair && schedule.pairs_halves;
    const int n = problem.output.n;
    const OperandMaps* maps = &problem.maps;
    if (problem.group_maps != nullptr) [[unlikely]] {
      maps = problem.group_maps + job.d_batch;
      maps->acquire();
      job.term = 0;
    }
    // A partner may have no rows or no columns. It loads the first ones, since those are there.
    Share a = problem.a.share_of(maps->a, job, job.row < job.row_end ? job.row : 0, job.row_end - job.row);
    Share b = problem.b.share_of(maps->b, job, job.col < n ? job.col : 0,
                                 is_paired ? Multiplier::kTileN : n - job.col);
    b.is_paired = is_paired;
    b.skip = kMayPair ? problem.b.skip : 0;
    if (schedule.cluster_width == 2) a.share_out(rank);
    if (schedule.cluster_height == 2) b.share_out(rank);
    const auto load_steps = [&]<Loading kA, Loading kB>() {
      constexpr int kBRowBytes = sizeof(typename Multiplier::TileB) / Multiplier::kTileN;
#pragma unroll 1
      do {
        auto& stage = shared.stages[ring.stage];
        sm90::Barrier& full = shared.full[ring.stage];
        wait_for_room();
        full.arrive_expecting(a.rows * kStepBytes + b.rows * kBRowBytes);
        stage.b.template load<kB>(b, job.term, full);
        stage.a.template load<kA>(a, job.term, full);
        if constexpr (kA != Loading::any) {
          job.term += step_terms;
        } else if (schedule.advance(job)) {
          a.batch = problem.a.batch_of(job);
          b.batch = problem.b.batch_of(job);
        }
        ring.advance();
      } while (--job.steps > 0);
    };
    // This one thread's pace limits a narrow tile, so the usual cases get loops without choices.
    using enum Loading;
    constexpr bool kMayBeMnMajor = Multiplier::kTakesMnMajor;
    const bool is_k_major = !kMayBeMnMajor || (a.is_k_major && b.is_k_major);
    if (problem.has_one_batch && is_k_major) [[likely]] {
      if (a.has_partner) {
        load_steps.template operator()<shared_out, alone>();
      } else {
        b.has_partner ? load_steps.template operator()<alone, shared_out>()
                      : load_steps.template operator()<alone, alone>();
      }
    } else if (kMayBeMnMajor && problem.has_one_batch && !a.has_partner && !b.has_partner) {
      if (b.is_k_major || Multiplier::kTileN % 64 != 0) {
        load_steps.template operator()<boxes, alone>();
      } else {
        a.is_k_major ? load_steps.template operator()<alone, boxes>()
                     : load_steps.template operator()<boxes, boxes>();
      }
    } else {
      load_steps.template operator()<any, any>();
    }
    job = jobs.next();
    wait_for_room();
    shared.later[slot.stage].job = job;
    slot.advance();
  } while (job.steps > 0);
#pragma unroll 1
  for (int i = 0; i < problem.arrivals_per_stage(); ++i) shared.full[ring.stage].arrive();
  if (!schedule.has_partners()) return;
  // The block must not exit while its partner's consumers can still arrive at its barriers.
#pragma unroll 1
  for (int stage = 1; stage < Memory::kStages; ++stage) {
    ring.advance();
    wait_for_room();
  }
}

/// Follows `produce` through the same jobs and stages. A stage cannot fill, nor the ring move on, without
/// it. The kScaleWarps warps take the steps in turn, this one from step `turn` on.
template <class Multiplier>
__device__ __forceinline__ void produce_scales(const Problem& problem, Shared<Multiplier>& shared, Jobs jobs,
                                               int turn) {
  constexpr int kWarps = Shared<Multiplier>::kScaleWarps;
  const Schedule& schedule = problem.schedule;
  sm90::RingPosition<Shared<Multiplier>::kStages> ring;
  for (Job job = shared.first.job; job.steps > 0; job = jobs.next()) {
    while (job.steps > 0) {
      typename Multiplier::Scales::Cursor cursor(problem.a, problem.b, problem.scales, job);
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

template <class Multiplier, class Ending>
__device__ __forceinline__ void consume(const Problem& problem, const Ending& ending,
                                        Shared<Multiplier>& shared, int warp) {
  constexpr int kCount = Multiplier::kTileN / 2;
  constexpr bool kHasIntegers = std::is_same_v<typename Multiplier::Sums, int[kCount]>;
  constexpr bool kHoldsColumns = Multiplier::kHasSpareRegisters;
  const bool scales_last = Multiplier::kMayScaleLast && problem.scales_last;
  const Schedule& schedule = problem.schedule;
  const Adjustment& adjustment = problem.adjustment;
  const int sharers = schedule.sharers;
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  Feed<Multiplier> feed = {shared, warp, lane == 0 && schedule.has_partners() ? Place::here().rank ^ 1 : -1,
                           problem.loads_scales};
  constexpr int kBuffers = Shared<Multiplier>::kBuffers;
  WarpOutput<kBuffers> output(problem.output, problem.d_map, shared.output + warp * kBuffers * kChunkBytes,
                              warp);
  wait_for_previous_kernel();
  sm90::RingPosition<Shared<Multiplier>::kJobs> slot;
  for (const Job* next = &shared.first.job;;
       next = &shared.later[slot.stage].job, slot.advance(), feed.wait()) {
    const Job& job = *next;
    const int steps = uniform(job.steps);
    if (steps <= 0) break;
    const Job tile = {.row = uniform(job.row),
                      .row_end = uniform(job.row_end),
                      .col = uniform(job.col),
                      .d_batch = uniform(job.d_batch)};
    if (tile.row + warp / 4 * (kTileM / 2) >= tile.row_end) [[unlikely]] {
      feed.skip(steps);
      if (sharers > 1) shared.cluster_sum.leave_stages(sharers);
      continue;
    }
    output.prefetch_addend(tile, Multiplier::kTileN);
    const int first_row = tile.row + warp * kChunkRows;
    const auto patch = [&] {
      return Patch<kCount>{first_row, schedule.m, tile.col, Ending::kActivates ? problem.b.skip : 0,
                           problem.output.n};
    };
    LastScales<kCount> last_scales;
    Bias<kCount> bias;
    const auto load_columns = [&]<Fetch kFetch>() {
      if (scales_last && problem.has_column_scales)
        last_scales.template load_columns<kFetch>(problem.scales[1], problem.b.batch_of(job), patch());
      if (problem.has_bias) [[unlikely]]
        bias.template load<kFetch>(adjustment.bias, schedule.group_of(job), schedule.is_transposed, patch());
    };
    if (scales_last) {
      last_scales.load_rows(problem.scales[0], problem.a.batch_of(job), problem.scales[1],
                            problem.b.batch_of(job), patch());
    }
    load_columns.template operator()<kHoldsColumns ? Fetch::into_registers : Fetch::into_cache>();
    if constexpr (Ending::kActivates) ending.prepare(output, tile, Multiplier::kTileN);
    const Way way = schedule.is_transposed              ? Way::transposed
                    : output.is_plain(tile, 2 * kCount) ? Way::plain
                                                        : Way::general;
    typename Multiplier::Sums sums;
    feed.wait();
    Multiplier::multiply(sums, problem, tile, steps, feed);
    if (sharers > 1) [[unlikely]] {
      shared.cluster_sum.leave_stages(sharers);
      if (first_row >= tile.row_end ||
          !shared.cluster_sum.add(sums, shared.stages, warp, Place::here().rank, sharers))
        continue;
    }
    const auto finish = [&](float (&floats)[kCount]) {
      if (!kHoldsColumns) load_columns.template operator()<Fetch::into_registers>();
      if (scales_last) last_scales.apply(floats, problem.has_column_scales);
      if (problem.has_alpha_or_bias) [[unlikely]] {
        bias.apply(floats, adjustment.alpha, adjustment.bias.dtype,
                   schedule.is_transposed || !problem.has_bias);
      }
      ending.store(output, floats, tile, way);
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

/// By the consumer warps, while warp 0 finds the first job.
template <class Multiplier>
__device__ __forceinline__ void set_up(const Problem& problem, Shared<Multiplier>& shared, int warp) {
  if (warp >= 2) {
    for (const Head& head : problem.heads)
      head.prefetch(blockIdx.x * Head::kLinesPerBlock + threadIdx.x -
                    (kPipelineThreads - Head::kLinesPerBlock));
  } else if (sm90::is_elected()) {
    if (warp == 0) {
      sm90::prefetch_tensor_map(problem.maps.b.whole);
      sm90::prefetch_tensor_map(problem.maps.a.whole);
      if (problem.b.edge_rows > 0) sm90::prefetch_tensor_map(problem.maps.b.edge);
      if (problem.a.edge_rows > 0) sm90::prefetch_tensor_map(problem.maps.a.edge);
      if (problem.output.tma_cols > 0) sm90::prefetch_tensor_map(problem.d_map);
    } else {
      for (sm90::Barrier& full : shared.full) full.init(problem.arrivals_per_stage());
      for (sm90::Barrier& empty : shared.empty)
        empty.init(kConsumerWarps * (kWarpSize + (problem.schedule.has_partners() ? 1 : 0)));
      if (problem.schedule.sharers > 1) shared.cluster_sum.init(problem.schedule.sharers);
    }
  }
  if constexpr (Multiplier::kMayScaleLast && Shared<Multiplier>::kHasScales) {
    if (!problem.loads_scales) {
      for (auto& scales : shared.scales) scales.fill_with_ones(threadIdx.x - sm90::kWarpgroupSize);
    }
  }
}

template <class Multiplier, class Ending>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    pipeline_kernel(const __grid_constant__ Arguments<Ending> arguments) {
  const Problem& problem = arguments.problem;
  using Memory = Shared<Multiplier>;
  auto& shared = *shared_memory<Memory>();
  const int warp = uniform(static_cast<int>(threadIdx.x / kWarpSize));
  if (warp == 0) {
    if (sm90::is_elected()) shared.first.job = Jobs::first(problem.schedule);
  } else if (warp >= 4) {
    set_up(problem, shared, warp - 4);
  }
  let_next_kernel_start();
  problem.schedule.blocks_per_cluster() > 1 ? sm90::publish_barriers() : __syncthreads();
  if (warp < 4) {
    sm90::give_up_registers<56>();
    if (warp == 0) {
      if (sm90::is_elected()) produce<Ending::kActivates>(problem, shared, {problem.schedule});
    } else if constexpr (Memory::kHasScales) {
      if (warp <= Memory::kScaleWarps && problem.loads_scales)
        produce_scales(problem, shared, {problem.schedule}, warp - 1);
    }
  } else {
    sm90::take_registers<224>();
    consume(problem, arguments.ending, shared, warp - 4);
  }
}

template <class Multiplier, class Ending = Stored>
void launch_pipeline(const Plan& plan, const Launch& launch) {
  static_assert(sizeof(Shared<Multiplier>) <= sm90::kSharedMemoryBytes);
  Problem problem = describe(plan);
  if constexpr (Shared<Multiplier>::kHasScales)
    problem.gathering_lanes = Multiplier::Scales::count_gathering_lanes(plan);
  const auto cluster_size = static_cast<unsigned>(plan.schedule.blocks_per_cluster());
  launch_overlapped(pipeline_kernel<Multiplier, Ending>,
                    {plan.schedule.clusters * cluster_size, kPipelineThreads, sizeof(Shared<Multiplier>)},
                    launch, Arguments<Ending>{problem, Ending(plan)}, cluster_size > 1 ? cluster_size : 0);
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
