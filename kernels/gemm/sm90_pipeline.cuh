// The Hopper pipeline that every product shares: persistent blocks, each on tiles of 128 or 64 rows of d.
//
//   warpgroup 0     one thread takes jobs from the Schedule, and loads their steps by TMA into a ring of
//                   stages; up to three more warps take turns to load their scales
//   warpgroups 1-2  each multiplies 64 rows of the tile with wgmma, then stores them
//
// The `Multiplier` (sm90_multipliers.cuh) says what a stage holds and what the consumers do with it. The
// `Ending` stores their sums: as they are, or through an activation (sm90_fused.cu).
//
// In a cluster of two, the partners each load half of their common tile of A or B for both.
// A stage's `full` barrier waits for the producers and the stage's bytes. Its `empty` barrier waits for
// the consumers of the whole cluster, since a load overwrites the stage in both blocks. The ring runs on
// across jobs, so the next tile loads during the epilogue. A job reaches the consumers through shared memory
// with its first stage, and a job without steps ends them. The first job is found while the barriers are set
// up, so the consumers prepare for it while its first stage loads.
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

/// Which of WarpOutput's functions stores a warp's part of a tile.
enum class Way : int { plain, transposed, general };

/// The first lines of each of an operand's rows. Memory would idle until the first jobs are found, so the blocks
/// together bring these into L2 meanwhile.
struct Head {
  static constexpr int kLineBytes = 64;
  static constexpr int kLinesPerBlock = 6 * kWarpSize;

  const char* first = nullptr;
  uint32_t pitch = 0;
  uint32_t rows = 0;
  uint32_t row_bytes = 0;
  uint32_t shift = 0;  ///< a row has 2^shift lines here

  /// At most `lines` of them.
  static Head of(const Operand& operand, int64_t lines) {
    const Stack& values = operand.values;
    const int size = size_of(values.dtype);
    const int64_t rows = operand.is_k_major ? values.rows : values.cols;
    const int64_t row_bytes = (operand.is_k_major ? values.cols : values.rows) * size;
    const int64_t pitch = (operand.is_k_major ? values.row_stride : values.col_stride) * size;
    if (operand.is_staged || rows > lines || std::max(pitch, row_bytes) > INT_MAX) return {};
    const auto each = static_cast<uint64_t>(std::min(lines / rows, 2 * ceil_div<int64_t>(row_bytes, kLineBytes) - 1));
    return {static_cast<const char*>(values.data), static_cast<uint32_t>(pitch), static_cast<uint32_t>(rows),
            static_cast<uint32_t>(row_bytes), static_cast<uint32_t>(std::bit_width(each) - 1)};
  }

  __device__ void prefetch(uint32_t line) const {
    const uint32_t row = line >> shift;
    const uint32_t byte = (line - (row << shift)) * kLineBytes;
    if (row < rows && byte < row_bytes) sm80::prefetch_address(first + uint64_t{row} * pitch + byte);
  }
};

/// A small product waits for each line of its arguments that it touches, so what all need comes first.
struct Problem {
  Head heads[2];
  Schedule schedule;
  Input a, b;
  bool has_usual_loads;  ///< k-major, and from one batch
  bool scales_last;
  bool has_column_scales;  ///< among those
  bool loads_scales;
  bool has_bias;
  bool has_alpha_or_bias;
  uint8_t gathering_lanes;  ///< of the warp that loads scales
  uint8_t knobs;
  const OperandMaps* group_maps;  ///< Plan::group_maps, which stand in for `maps`
  Output output;
  ScaleSource scales[2];
  Adjustment adjustment;
  Stack squares;
  OperandMaps maps;
  CUtensorMap d_map;

  [[nodiscard]] __device__ int arrivals_per_stage() const { return loads_scales ? 2 + gathering_lanes : 1; }
};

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

#ifdef KARAT_STAMPS
__device__ unsigned g_stamps[132][16];
#define STAMP(i) if (threadIdx.x % 128 == 0 && threadIdx.x < 256) shared.stamps[i] = clock()
#else
#define STAMP(i)
#endif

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
  struct alignas(16) Slot {  // its wide loads would touch the next one otherwise
    Job job;
  } first, later[kJobs];
  sm90::Barrier full[kStages];
  sm90::Barrier empty[kStages];
  ClusterSum cluster_sum;
#ifdef KARAT_STAMPS
  unsigned stamps[16];
#endif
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

/// The shuffle tells the compiler that the value is the same across the warp, so descriptors stay uniform.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

struct Descriptors {
  uint64_t a, b;
};

/// A consumer warp's place in the ring.
template <class Multiplier>
struct Feed {
  Shared<Multiplier>& shared;
  int warp;
  int partner;  ///< the other block that loads this block's stages, if this lane tells it; else -1
  bool takes_turns = false;  ///< in this job, where both warpgroups have rows
  sm90::RingPosition<Shared<Multiplier>::kStages> ring;
  uint64_t first_a = sm90::tile_descriptor(uniform(sm90::shared_address(&shared.stages[0].a) + warp / 4 * kBytesPer64), kBytesPer64);
  uint64_t first_b = sm90::tile_descriptor(uniform(sm90::shared_address(&shared.stages[0].b)), kBytesPer64);

  /// Of the warpgroup's rows of this stage.
  [[nodiscard]] __device__ Descriptors descriptors() const {
    const int bytes = ring.stage * static_cast<int>(sizeof shared.stages[0]);
    return {sm90::moved(first_a, bytes), sm90::moved(first_b, bytes)};
  }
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
  /// Around a batch of wgmmas whose results the warpgroup then waits for. Left alone, the two warpgroups'
  /// batches interleave and end together, so that neither multiplies while the other adds.
  __device__ void begin_turn() const {
    if (takes_turns) sm90::sync_named(kTurnBarriers + warp / 4, 2 * sm90::kWarpgroupSize);
  }
  __device__ void end_turn() const {
    if (takes_turns) sm90::arrive_named(kTurnBarriers + 1 - warp / 4, 2 * sm90::kWarpgroupSize);
  }
  /// For a warpgroup without rows, whose wgmmas would only slow the other's.
  __device__ void skip(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps, ring.advance()) {
      wait();
      release(ring.stage);
    }
  }
  __device__ void release_previous() const {
    release((ring.stage > 0 ? ring.stage : Shared<Multiplier>::kStages) - 1);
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
    Share b = problem.b.share_of(maps->b, job, job.col < n ? job.col : 0, is_paired ? Multiplier::kTileN : n - job.col);
    b.is_paired = is_paired;
    b.skip = kMayPair ? problem.b.skip : 0;
    if (schedule.cluster_width == 2) a.share_out(rank);
    if (schedule.cluster_height == 2) b.share_out(rank);
    const auto load_steps = [&]<Loading kA, Loading kB>() {
      constexpr int kBRowBytes = sizeof(typename Multiplier::TileB) / Multiplier::kTileN;
      STAMP(2);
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
    if (!problem.has_usual_loads) [[unlikely]] {
      load_steps.template operator()<any, any>();
    } else if (!a.has_partner && !b.has_partner) [[likely]] {
      load_steps.template operator()<alone, alone>();
    } else {
      a.has_partner ? load_steps.template operator()<shared_out, alone>() : load_steps.template operator()<alone, shared_out>();
    }
    STAMP(3);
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
__device__ __forceinline__ void produce_scales(const Problem& problem, Shared<Multiplier>& shared, Jobs jobs, int turn) {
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
  // Two sets of sums leave a wide tile no registers to hold anything for its columns meanwhile.
  constexpr bool kHoldsColumns = !Shared<Multiplier>::kHasScales || kCount < 96;
  const bool scales_last = Multiplier::kMayScaleLast && problem.scales_last;
  const Schedule& schedule = problem.schedule;
  const Adjustment& adjustment = problem.adjustment;
  const int sharers = schedule.sharers;
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  Feed<Multiplier> feed = {shared, warp, lane == 0 && schedule.has_partners() ? Place::here().rank ^ 1 : -1};
  constexpr int kBuffers = Shared<Multiplier>::kBuffers;
  WarpOutput<kBuffers> output(problem.output, problem.d_map, shared.output + warp * kBuffers * kChunkBytes, warp);
  if (Multiplier::kTakesTurns && warp >= 4) sm90::arrive_named(kTurnBarriers, 2 * sm90::kWarpgroupSize);
  wait_for_previous_kernel();
  sm90::RingPosition<Shared<Multiplier>::kJobs> slot;
  for (const Job* next = &shared.first.job;; next = &shared.later[slot.stage].job, slot.advance(), feed.wait()) {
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
    feed.takes_turns = tile.row + kTileM / 2 < tile.row_end && !(problem.knobs & 2);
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
      last_scales.load_rows(problem.scales[0], problem.a.batch_of(job), problem.scales[1], problem.b.batch_of(job), patch());
    }
    load_columns.template operator()<kHoldsColumns ? Fetch::into_registers : Fetch::into_cache>();
    if constexpr (Ending::kActivates) ending.prepare(output, tile, Multiplier::kTileN);
    const Way way = schedule.is_transposed ? Way::transposed : output.is_plain(tile, 2 * kCount) ? Way::plain : Way::general;
    typename Multiplier::Sums sums;
    STAMP(4);
    feed.wait();
    STAMP(5);
    Multiplier::multiply(sums, problem, tile, steps, feed);
    STAMP(6);
    if (sharers > 1) [[unlikely]] {
      shared.cluster_sum.leave_stages(sharers);
      if (first_row >= tile.row_end ||
          !shared.cluster_sum.add(sums, shared.stages, warp, Place::here().rank, sharers))
        continue;
    }
    STAMP(7);
    const auto finish = [&](float (&floats)[kCount]) {
      if (!kHoldsColumns) load_columns.template operator()<Fetch::into_registers>();
      if (scales_last) last_scales.apply(floats, problem.has_column_scales);
      if (problem.has_alpha_or_bias) [[unlikely]] {
        bias.apply(floats, adjustment.alpha, adjustment.bias.dtype, schedule.is_transposed || !problem.has_bias);
      }
      ending.store(output, floats, tile, way);
      STAMP(8);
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
  STAMP(9);
  output.finish();
#ifdef KARAT_STAMPS
  STAMP(10);
  __syncwarp();
  if (warp == 0 && lane < 16) g_stamps[blockIdx.x][lane] = shared.stamps[lane];
#endif
}

/// By the consumer warps, while the others find the first job.
template <class Multiplier>
__device__ __forceinline__ void set_up(const Problem& problem, Shared<Multiplier>& shared, int warp) {
  if (warp >= 2) {
    for (const Head& head : problem.heads)
      head.prefetch(blockIdx.x * Head::kLinesPerBlock + threadIdx.x - (kPipelineThreads - Head::kLinesPerBlock));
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

/// All but `gathering_lanes`.
inline Problem describe(const Plan& plan) {
  const Schedule& schedule = plan.schedule;
  const Operand& a = schedule.is_transposed ? plan.b : plan.a;
  const Operand& b = schedule.is_transposed ? plan.a : plan.b;
  Problem problem = {.schedule = schedule,
                     .has_usual_loads = a.is_k_major && b.is_k_major && schedule.walk != Walk::summed,
                     .scales_last = plan.scales_last,
                     .has_column_scales = b.scales.stack.row_stride != 0,
                     .loads_scales = plan.product.is_scaled && !plan.scales_last,
                     .has_bias = plan.adjustment.bias.data != nullptr,
                     .has_alpha_or_bias = plan.adjustment.has_alpha_or_bias(),
                     .knobs = static_cast<uint8_t>(getenv("KNOBS") ? atoi(getenv("KNOBS")) : 0),
                     .group_maps = static_cast<const OperandMaps*>(plan.group_maps),
                     .scales = {a.scales, b.scales},
                     .adjustment = plan.adjustment,
                     .squares = plan.squares};
  problem.output = Output::of(plan, problem.d_map);
  if (schedule.is_single() && schedule.count_jobs(schedule.slab_panels) == schedule.clusters && !(problem.knobs & 1)) {
    const int lines = schedule.clusters * schedule.blocks_per_cluster() * Head::kLinesPerBlock;
    problem.heads[0] = Head::of(b, lines);
    problem.heads[1] = Head::of(a, lines);
  }
  const int n = problem.output.n, width = schedule.tile_n;
  // Only the device knows where groups end. Theirs is a guess that covers most small ones.
  const int a_edge = schedule.walk == Walk::panels
                         ? 2 * std::min(ceil_div(schedule.m, schedule.g), kTileM / 4)
                         : (schedule.m - 1) % schedule.tile_m + 1;
  problem.a = Input::of(a, std::min(schedule.m, schedule.tile_m), a_edge);
  problem.b = Input::of(b, width, schedule.pairs_halves ? width : (n - 1) % width + 1);
  if (schedule.pairs_halves) problem.b.skip = (n - width) / 2;
  problem.maps.a = problem.a.maps_of(a, schedule.cluster_width);
  problem.maps.b = problem.b.maps_of(b, schedule.pairs_halves && b.is_k_major ? 2 : schedule.cluster_height);
  return problem;
}

template <class Multiplier, class Ending>
__global__ void __launch_bounds__(kPipelineThreads, 1)
    pipeline_kernel(const __grid_constant__ Arguments<Ending> arguments) {
  const Problem& problem = arguments.problem;
  auto& shared = *shared_memory<Shared<Multiplier>>();
  using Memory = Shared<Multiplier>;
#ifdef KARAT_STAMPS
  if (threadIdx.x == 0) shared.stamps[0] = clock();
#endif
  const int warp = uniform(static_cast<int>(threadIdx.x / kWarpSize));
  if (warp == 0) {
    if (sm90::is_elected()) shared.first.job = Jobs::first(problem.schedule);
    STAMP(11);
  } else if (warp >= 4) {
    set_up(problem, shared, warp - 4);
    STAMP(12);
  }
  let_next_kernel_start();
  problem.schedule.blocks_per_cluster() > 1 ? sm90::publish_barriers() : __syncthreads();
  if (warp < 4) {
    STAMP(1);
    sm90::give_up_registers<56>();
    if (warp == 0) {
      if (sm90::is_elected()) produce<Ending::kActivates>(problem, shared, {problem.schedule});
    } else if constexpr (Memory::kHasScales) {
      if (warp <= Memory::kScaleWarps && problem.loads_scales) produce_scales(problem, shared, {problem.schedule}, warp - 1);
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
                    {plan.schedule.clusters * cluster_size, kPipelineThreads, sizeof(Shared<Multiplier>)}, launch,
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
