// The products on mma.sync. A block takes the jobs of the Schedule, and each of its warps a part of the tile.
//
// All threads fill a ring of stages by cp.async, a step of 128 bytes per row at a time. The one barrier of a
// step says both that its stage has landed and that every warp has left the stage before, which the copies of
// a later step then overwrite. Those are spread among the multiplies. At the end of a job the stages serve as
// output buffers.
//
// The `Multiplier` (sm80_multipliers.cuh) says what a stage holds and what the warps do with it.
#pragma once

#include "common/overlap.cuh"
#include "gemm/mma_plan.h"
#include "gemm/sm80_output.cuh"
#include "sm80/tile.cuh"

namespace karat::kernels::pipeline::mma {

/// One mma takes a quarter of a step.
inline constexpr int kSlices = 4;
inline constexpr int kSliceBytes = kStepBytes / kSlices;

struct Input {
  Stack values, scales;
  int block_rows;
  bool is_k_major;
  bool has_wide_blocks;  ///< every 64 rows share their scales
  // In bytes, and 0 along an axis of extent 1, so that even the addresses of zeros are aligned.
  int64_t pitch;       ///< between a tile's rows
  int64_t step;        ///< to the next step
  int64_t last_step;   ///< to the first step of the next batch
  int64_t scale_skip;  ///< in scales, from the end of a batch to the start of the next

  static Input of(const Operand& operand, const Plan& plan) {
    const Schedule& schedule = plan.schedule;
    Input input = {operand.values, operand.scales.stack, operand.scales.block_rows, operand.is_k_major,
                   operand.scales.block_rows % 64 == 0 || operand.scales.stack.row_stride == 0};
    Stack& values = input.values;
    const int size = size_of(values.dtype);
    if (operand.batches == 1) values.batch_stride = input.scales.batch_stride = 0;
    if (values.rows == 1) values.row_stride = 0;
    if (values.cols == 1) values.col_stride = 0;
    input.pitch = (operand.is_k_major ? values.row_stride : values.col_stride) * size;
    input.step = schedule.step_terms * values.col_stride * size;
    input.last_step = values.batch_stride * size - (schedule.steps - 1) * input.step;
    input.scale_skip = input.scales.batch_stride -
                       schedule.steps * input.scales.col_stride * (kStepBytes / plan.run_terms());
    return input;
  }
};

struct Problem {
  Input inputs[2];
  Output output;
  Schedule schedule;

  [[nodiscard]] __device__ const Input& a() const { return inputs[0]; }
  [[nodiscard]] __device__ const Input& b() const { return inputs[1]; }
};

/// One operand's part of a stage: kRows of m or n by one step.
template <int kRows, int kElementBytes, bool kIsKMajor>
struct OperandTile
    : std::conditional_t<kIsKMajor, sm80::Tile<kRows, kStepBytes>, sm80::Tile<kStepBytes / 2, 2 * kRows>> {
  /// A thread's place in the operand, which moves on with the job's steps.
  class Cursor {
   public:
    /// For the rows from `row` to `row_end`.
    __device__ Cursor(const Input& input, const Job& job, int row, int row_end) : input_(input) {
      const int rows = min(row_end - row, kRows);
      const char* start = static_cast<const char*>(input.values.data) +
                          input.values.index(job.batch, row, job.term) * kElementBytes;
      const sm80::Source own = sm80::Source{start, input.pitch, 0, rows, rows * kElementBytes}.of_thread();
      next_ = own.start;
      extent_ = kIsKMajor ? own.end_row : own.bytes;
    }

    /// Zeros if the job has no step left.
    [[nodiscard]] __device__ sm80::Source source(const Job& job) const {
      const int terms = job.steps > 0 ? static_cast<int>(input_.values.cols) - job.term : 0;
      if constexpr (kIsKMajor)
        return {next_, input_.pitch, 0, sm80::Source::own_byte() / kElementBytes < terms ? extent_ : 0, 16};
      return {next_, input_.pitch, -job.term - sm80::Source::own_row(), terms - sm80::Source::own_row(),
              extent_};
    }

    __device__ void advance(bool to_next_batch) { next_ += to_next_batch ? input_.last_step : input_.step; }

   private:
    const Input& input_;
    const char* next_;
    int extent_;  ///< along m or n, from the thread's first chunk on: rows if k-major, else bytes
  };

  /// Slice `slice` of the 16 rows from a warp's `first` row plus a constant.
  __device__ __forceinline__ void read_a(uint32_t (&a)[4], int first, int row, int slice) const {
    if constexpr (kIsKMajor) this->window(first).read_a(a, row, slice * kSliceBytes);
    if constexpr (!kIsKMajor) this->template window<true>(0, 2 * first).read_a(a, 16 * slice, 2 * row);
  }
  __device__ __forceinline__ void read_b(uint32_t (&b)[2][2], int first, int row, int slice) const {
    if constexpr (kIsKMajor) this->window(first).read_b(b, row, slice * kSliceBytes);
    if constexpr (!kIsKMajor) this->template window<true>(0, 2 * first).read_b(b, 16 * slice, 2 * row);
  }
};

/// A warp's part of a tile.
template <Shape kShape>
struct WarpTile {
  static constexpr int kSlabs = kShape.rows / kShape.warps_down / 16;
  static constexpr int kCols = kShape.cols / kShape.warps_across;
  using Sums = float[kSlabs][kCols / 2];

  __device__ static int row() {
    return static_cast<int>(threadIdx.x / kWarpSize / kShape.warps_across * kSlabs * 16);
  }
  __device__ static int col() {
    return static_cast<int>(threadIdx.x / kWarpSize % kShape.warps_across * kCols);
  }
};

/// A job's way through the ring. A `Stage::Loader` starts a step in kSlices parts, and moves on to the next.
template <class Stage, int kStages>
class Ring {
 public:
  static_assert(kStages * sizeof(Stage) <= sm80::kSharedMemoryBytes);

  __device__ __forceinline__ Ring(const Problem& problem, const Job& job)
      : problem_(problem), next_(job), loader_(problem, job) {
#pragma unroll 1
    for (; free_ < kStages - 1; ++free_) {
#pragma unroll
      for (int part = 0; part < kSlices; ++part) request(part);
    }
    --free_;
  }

  /// The whole block calls it once a step, and then request() for each part in order.
  __device__ __forceinline__ const Stage& wait() {
    sm80::wait_for_copies<kStages - 2>();
    __syncthreads();
    free_ = following(free_);
    return shared_memory<Stage>()[following(free_)];
  }

  __device__ __forceinline__ void request(int part) {
    loader_.request(shared_memory<Stage>()[free_], next_, part);
    if (part < kSlices - 1) return;
    sm80::commit_copies();
    const int batch = next_.batch;
    problem_.schedule.advance(next_);
    loader_.advance(next_.batch != batch);
    --next_.steps;
  }

 private:
  __device__ static int following(int stage) { return stage == kStages - 1 ? 0 : stage + 1; }

  const Problem& problem_;
  Job next_;
  typename Stage::Loader loader_;
  int free_ = 0;
};

template <class Multiplier>
__global__ void __launch_bounds__(Multiplier::kThreads, 1)
    product_kernel(const __grid_constant__ Problem problem) {
  using Warp = typename Multiplier::Warp;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Schedule& schedule = problem.schedule;
  const int panels = schedule.count_panels();
  for (unsigned index = blockIdx.x; index < schedule.count_jobs(panels); index += gridDim.x) {
    const Job job = schedule.job(static_cast<int>(index), 0, panels);
    typename Warp::Sums sums = {};
    Multiplier::multiply(sums, problem, job);
    sm80::wait_for_copies<0>();
    __syncthreads();  // the buffers overwrite the stages
    shared_memory<OutputBuffer<Warp::kCols>>()[threadIdx.x / kWarpSize].store(
        problem.output, job, schedule.group_of(job), sums, job.row + Warp::row(), job.col + Warp::col());
    __syncthreads();  // and the next job the buffers
  }
}

template <class Multiplier>
void launch_product(const Plan& plan, const Launch& launch) {
  const Schedule& schedule = plan.schedule;
  int64_t blocks = schedule.count_jobs(plan.panel_capacity);
  // Most of the panels that there is room for may not exist.
  if (schedule.walk == Walk::panels) blocks = std::min<int64_t>(blocks, 12 * usable_sms(launch));
  launch_overlapped(product_kernel<Multiplier>,
                    {blocks_for(blocks, launch), Multiplier::kThreads, Multiplier::kSharedBytes}, launch,
                    Problem{{Input::of(plan.a, plan), Input::of(plan.b, plan)}, Output::of(plan), schedule});
}

}  // namespace karat::kernels::pipeline::mma
