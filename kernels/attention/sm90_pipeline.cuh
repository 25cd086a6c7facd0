// What the Hopper attention kernels share: persistent blocks in which one warp takes jobs and loads tiles,
// and two or three consumer warpgroups work on 64 rows each.
//
// A job's rows stay resident in shared memory while two streams of column tiles pass. Each of the three has a
// ring of stages. A stage's `full` barrier waits for one arrival per load, and for their bytes; its `empty`
// barrier waits for all the consumers. The rings run on across jobs. A job's description travels with its
// resident tiles, and one without steps ends the block.
#pragma once

#include "attention/schedule.cuh"
#include "attention/sm90_tiles.cuh"

namespace karat::kernels::attention {

using sm90::Barrier;

/// What a kernel instance is built from.
struct Shape {
  int channels;  ///< the largest d
  int columns;   ///< in a step
  int first_stages, second_stages;
  int value_channels = channels;  ///< the largest dvo
  int resident_stages = 1;
  int consumers = 2;
  bool general = false;              ///< takes bias, segments and dropout
  bool paged = false;                ///< forward only: sm90_paged.cu loads its tiles
  bool modifies = general || paged;  ///< takes a soft cap, slopes and chunks
  /// Paged only: the warpgroups have the same 64 rows and `value_channels` each, and the values are the keys.
  bool latent = false;
  bool takes_turns = true;
  bool rows_in_registers = false;  ///< forward only
  bool widens_values = false;      ///< FP8 forward only: V and P are f16
  bool waits_after_softmax =
      true;  ///< forward only: for P V. Otherwise ptxas mixes the softmax with the rescaling.

  [[nodiscard]] constexpr int rows() const { return (latent ? 1 : consumers) * kGroupRows; }
  /// Forward only: whether a job's first step goes with the last P V of the one before. Its rows have to be
  /// there.
  [[nodiscard]] constexpr bool chains_jobs() const { return resident_stages > 1 || rows_in_registers; }
  [[nodiscard]] constexpr int threads() const { return (consumers + 1) * sm90::kWarpgroupSize; }
};

/// nvcc cannot write the host stub of a kernel whose template argument is a struct's value, so it gets a
/// type.
template <Shape kValue>
struct ShapeType {
  static constexpr Shape kShape = kValue;
  static constexpr int kThreads = kValue.threads();
};

template <int kStages>
struct Ring {
  Barrier full[kStages], empty[kStages];

  __device__ void init(int loads, int consumers) {
    for (Barrier& barrier : full) barrier.init(loads);
    for (Barrier& barrier : empty) barrier.init(sm90::kWarpgroupSize * consumers);
  }
};

/// The loading warp's place in a ring.
template <int kStages>
class Writer {
 public:
  __device__ explicit Writer(Ring<kStages>& ring) : ring_(ring) {}

  /// Waits until the next stage is free, and returns it.
  __device__ int acquire() {
    const int stage = at_.stage;
    ring_.empty[stage].wait(at_.parity ^ 1);
    __syncwarp();  // every lane has seen it free, and has read its job, before one lane fills it
    at_.advance();
    return stage;
  }

 private:
  Ring<kStages>& ring_;
  sm90::RingPosition<kStages> at_;
};

/// A consumer warp's place in a ring.
template <int kStages>
class Reader {
 public:
  __device__ explicit Reader(Ring<kStages>& ring) : ring_(ring) {}

  /// Waits until the current stage is loaded, and returns it.
  __device__ int wait() {
    ring_.full[stage()].wait(place_ / kStages);
    return stage();
  }

  /// ptxas moves a wait for wgmmas up over the arithmetic that should hide it, but not over a branch. Waiting
  /// again for a loaded stage is a cheap one.
  __device__ void stop_hoisting() { wait(); }

  /// Every lane arrives, as racecheck does not see that one speaks for the reads of the others.
  __device__ void release() {
    ring_.empty[stage()].arrive();
    skip();
  }

  /// Moves on, and leaves the release to another Reader.
  __device__ void skip() { place_ = place_ == 2 * kStages - 1 ? 0 : place_ + 1; }

 private:
  [[nodiscard]] __device__ int stage() const { return static_cast<int>(place_ % kStages); }

  Ring<kStages>& ring_;
  unsigned place_ = 0;  ///< within two laps, which takes one register less than a stage and a parity
};

template <Shape kShape>
struct Control {
  /// Consumers still read a job after releasing the next one's tiles, so there are more of these than
  /// resident stages.
  static constexpr int kJobs = 8;
  static_assert(kJobs >= kShape.resident_stages + 3);

  Ring<kShape.resident_stages> resident;
  Ring<kShape.first_stages> first;
  Ring<kShape.second_stages> second;
  Barrier landed;  ///< for a tile that the loading warp cleans before handing it on
  Job jobs[kJobs];

  /// The whole block calls it.
  __device__ void init(int resident_loads, int first_loads, int second_loads = 1) {
    if (threadIdx.x == 0) {
      resident.init(resident_loads, kShape.consumers);
      first.init(first_loads, kShape.consumers);
      second.init(second_loads, kShape.consumers);
      landed.init(1);
    }
    __syncthreads();
  }
};

/// Makes the warpgroups start their wgmmas in rotation, so that one multiplies while the others compute.
template <Shape kShape>
class Turns {
 public:
  __device__ explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == kShape.consumers - 1) pass();
  }

  __device__ void take() const {
    if (kShape.takes_turns) sm90::sync_named(1 + consumer_, kThreads);
  }
  __device__ void pass() const {
    if (kShape.takes_turns)
      sm90::arrive_named(consumer_ == kShape.consumers - 1 ? 1 : 2 + consumer_, kThreads);
  }

 private:
  static constexpr int kThreads = 2 * sm90::kWarpgroupSize;
  int consumer_;
};

/// The part of a kernel's argument that says what to work on.
struct Work {
  Problem problem;
  Schedule schedule;
  unsigned* taken;  ///< counts the jobs after each block's first; null if they are dealt out in turn
};

/// The job that a block takes in a round. Each round goes through the blocks the other way, which evens out
/// jobs that come longest first.
__device__ inline int index_in_round(int round) {
  return static_cast<int>(round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x));
}

/// The loading warp. All its lanes make every call.
template <Shape kShape>
class Loader {
 public:
  __device__ Loader(const Work& work, Control<kShape>& control)
      : work_(work), control_(control), resident_(control.resident) {}

  /// For each job of this block, loads its rows from `maps` into a stage of `resident`, and calls
  /// `load_columns(job)`.
  template <bool kClean, int kPacked = 1, class RowTile, int kResidents, class LoadColumns>
  __device__ __forceinline__ void for_each_job(RowTile (&resident)[kShape.resident_stages][kResidents],
                                               const CUtensorMap* maps, const Side& side,
                                               const LoadColumns& load_columns) {
    int count = 0;
    for (int round = 0, index = index_in_round(0); index < work_.schedule.jobs; index = next_index(++round)) {
      // Every consumer has left the job that was in this place: it has released a later one.
      Job& job = control_.jobs[count % Control<kShape>::kJobs];
      if (lane_index() == 0) job = work_.schedule.template job<kShape.modifies>(work_.problem, index);
      __syncwarp();
      if (job.steps == 0) continue;
      if (kShape.resident_stages == 1 && count > 0 && lane_index() == 0) {
        // The load has to wait until the job before is all but over.
#pragma unroll 1
        for (int box = 0; box < kResidents * RowTile::kBoxes; ++box) {
          sm90::prefetch_box(maps[box / RowTile::kBoxes],
                             {side.thd ? 0 : job.sequence, job.band.q.first_slot + job.first_row, job.head,
                              box % RowTile::kBoxes * kBoxChannels * kPacked});
        }
      }
      const int stage = resident_.acquire();
#pragma unroll 1
      for (int i = 0; i < kResidents; ++i) {
        load<kClean, kPacked>(resident[stage][i], control_.resident.full[stage], maps[i], side, job.sequence,
                              job.head, job.band.q, job.first_row,
                              work_.schedule.tiling.rows * work_.schedule.division.packing.heads);
      }
      load_columns(job);
      ++count;
    }
    const int stage = resident_.acquire();
    if (lane_index() != 0) return;
    control_.jobs[count % Control<kShape>::kJobs].steps = 0;
    for (int i = 0; i < kResidents; ++i) control_.resident.full[stage].arrive();
  }

  /// Loads tokens from `first` on. TMA fills what lies outside the tensor with zeros, but past the end of a
  /// shorter sequence lies anything. With kClean that becomes zeros too, since 0 times NaN is NaN.
  /// The map's boxes have `box_rows` rows, and kPacked of its channels count as one in the tile.
  template <bool kClean, int kPacked = 1, int kRows, int kChannels>
  __device__ __forceinline__ void load(Tile<kRows, kChannels>& tile, Barrier& full, const CUtensorMap& map,
                                       const Side& side, int sequence, int head, const Tokens& tokens,
                                       int first, int box_rows = kRows) {
    const int valid = tokens.length - first;
    const bool cleans = kClean && valid < kRows && tokens.first_slot + tokens.length < side.slots;
    if (lane_index() == 0) {
      Barrier& barrier = cleans ? control_.landed : full;
      barrier.arrive_expecting(box_rows * (sizeof tile / kRows));
#pragma unroll
      for (int box = 0; box < tile.kBoxes; ++box) {
        sm90::load_box(
            tile.boxes[box], map,
            {side.thd ? 0 : sequence, tokens.first_slot + first, head, box * kBoxChannels * kPacked},
            barrier);
      }
    }
    if (!cleans) return;
    control_.landed.wait(landed_parity_);
    landed_parity_ ^= 1;
#pragma unroll 1
    for (int byte = valid * sm90::kSwizzleBytes + 16 * lane_index(); byte < tile.kBoxBytes;
         byte += 16 * kWarpSize) {
#pragma unroll
      for (auto& box : tile.boxes) *reinterpret_cast<uint4*>(box + byte) = {};
    }
    sm90::fence_for_async_reads();
    __syncwarp();
    if (lane_index() == 0) full.arrive();
  }

 private:
  __device__ int next_index(int round) const {
    if (work_.taken == nullptr) return index_in_round(round);
    const unsigned taken = lane_index() == 0 ? atomicAdd(work_.taken, 1U) : 0;
    return static_cast<int>(gridDim.x + __shfl_sync(kWholeWarp, taken, 0));
  }

  const Work& work_;
  Control<kShape>& control_;
  Writer<kShape.resident_stages> resident_;
  uint32_t landed_parity_ = 0;
};

/// Gives the first warp to `produce()`, or if paged its whole warpgroup, and the warpgroups after its own to
/// `consume(warp among them)`.
template <Shape kShape, class Produce, class Consume>
__device__ __forceinline__ void split_roles(const Produce& produce, const Consume& consume) {
  const int warp = uniform(static_cast<int>(threadIdx.x) / kWarpSize);
  if (warp < 4) {
    sm90::give_up_registers<kShape.paged ? 56 : kShape.consumers == 2 ? 40 : 32>();
    if (warp == 0 || kShape.paged) produce();
  } else {
    sm90::take_registers<kShape.paged ? 224 : kShape.consumers == 2 ? 232 : 160>();
    consume(warp - 4);
  }
}

/// For boxes of `rows` rows, shared by `heads` heads, from a canonical view with aligned rows.
inline CUtensorMap make_token_map(TensorView view, int rows, int heads = 1) {
  for (const Axis axis : {kSequence, kSlot, kHead}) {
    if (view.shape[axis] == 1) view.strides[axis] = kBoxChannels;  // unused, but it has to be aligned
  }
  return sm90::make_tensor_map(view, {1, rows / heads, heads, sm90::kSwizzleBytes / size_of(view.dtype)});
}

/// Fills in `params.work` and launches. `counter` is workspace.
template <Shape kShape, class Shared, class Params>
void launch_jobs(void (*kernel)(Params), Params& params, const Problem& problem, bool rows_are_keys,
                 const Division& division, unsigned* counter, const Launch& launch) {
  static_assert(sizeof(Shared) <= sm90::kSharedMemoryBytes);
  const Schedule schedule = Schedule::of(problem, rows_are_keys, kShape.rows(), kShape.columns, division);
  const int blocks = std::min(schedule.jobs, usable_sms(launch));
  params.work = {problem, schedule, needs_counter(problem, schedule.jobs, blocks) ? counter : nullptr};
  if (params.work.taken != nullptr) {
    check_cuda(cudaMemsetAsync(counter, 0, sizeof *counter, static_cast<cudaStream_t>(launch.stream)),
               "clearing a counter");
  }
  launch_kernel(kernel, {static_cast<unsigned>(blocks), kShape.threads(), sizeof(Shared)}, launch, params);
}

}  // namespace karat::kernels::attention
