// The scales of an FP8 product, on their way from global memory into a stage.
#pragma once

#include "gemm/sm90_tiles.cuh"
#include "sm80/copies.cuh"

namespace karat::kernels::pipeline {

/// A lane's place in one operand's scales. A tile has kSlots of them in a run, each for kSlotRows rows. They
/// land from place `first_row % 4` on, since the copy engine starts at a multiple of 16 bytes. The places of
/// rows past the operand's end keep stale values, which reach only sums that are not stored. Several runs to
/// a step are always staged, so kAlwaysBulk spares them the registers for gathering.
template <int kSlots, int kSlotRows, bool kAlwaysBulk>
class ScaleCursor {
 public:
  __device__ ScaleCursor(const Input& input, const ScaleSource& source, const Job& job, int first_row,
                         int run, int capacity)
      : source_(source) {
    const int skip = kSlotRows > 1 && lane() >= kSlots / 2 ? input.skip : 0;
    // Where each row has a slot, a block is one row, or all of them with a stride of 0.
    const int row = is_bulk() ? first_row & ~3 : first_row + lane() * kSlotRows + skip;
    rows_left_ = source_.rows - row;
    bulk_bytes_ = is_bulk() ? std::clamp(rows_left_, 0, capacity) * 4 : 0;
    next_ = source_.at(input.batch_of(job), kSlotRows == 1 ? row : source_.per_block.times(row), run);
  }

  /// What each load() adds to the barrier's bytes.
  [[nodiscard]] __device__ int bulk_bytes() const { return bulk_bytes_; }

  __device__ void skip(int runs) { next_ += runs * source_.stack.col_stride; }

  /// The whole warp starts loading one run's scales, and moves on to the next.
  __device__ __forceinline__ void load(float* places, int skew, sm90::Barrier& full) {
    if (!is_bulk()) {
#pragma unroll
      for (int slot = 0; slot < kSlots; slot += kWarpSize) {
        if (slot + lane() < kSlots && slot * kSlotRows < rows_left_)
          sm80::copy_float(places[skew + slot + lane()], next_ + slot * source_.stack.row_stride, true);
      }
    } else if (bulk_bytes_ > 0 && sm90::is_elected()) {
      sm90::load_bytes(places, next_, bulk_bytes_, full);
    }
    skip(1);
  }

 private:
  [[nodiscard]] __device__ bool is_bulk() const { return kAlwaysBulk || (kSlotRows == 1 && source_.is_bulk); }
  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

  const ScaleSource& source_;
  const float* next_;
  int rows_left_;
  int bulk_bytes_;
};

/// A stage's scales, for kRuns runs of terms and a tile kWidth wide. Each of B's covers kColumns columns.
template <int kRuns, int kWidth, int kColumns>
struct alignas(16) StageScales {
  static constexpr int kBSlots = kWidth / kColumns;

  float a[kRuns][kTileM + 4];
  float b[kRuns][ceil_div(kBSlots, 4) * 4];

  /// The lanes that gather. Each arrives at a stage's barrier when its copies have landed.
  static int count_gathering_lanes(const Plan& plan) {
    if (!plan.a.scales.is_bulk) return kWarpSize;
    return plan.b.scales.is_bulk ? 0 : std::min(kBSlots, kWarpSize);
  }

  /// Follows a job from its next step to the end of that step's batch.
  struct Cursor {
    ScaleCursor<kTileM, 1, (kRuns > 1)> a;
    ScaleCursor<kBSlots, kColumns, (kRuns > 1)> b;
    int skew;

    __device__ Cursor(const Input& input_a, const Input& input_b, const ScaleSource (&sources)[2],
                      const Job& job)
        : a(input_a, sources[0], job, job.row, job.term / kStepBytes * kRuns, kTileM + 4),
          b(input_b, sources[1], job, job.col, job.term / kStepBytes * kRuns, kWidth),
          skew(job.row % 4) {}

    __device__ void skip_step() {
      a.skip(kRuns);
      b.skip(kRuns);
    }
  };

  __device__ __forceinline__ void load(Cursor& cursor, int gathering_lanes, sm90::Barrier& full) {
    if (sm90::is_elected()) full.arrive_expecting(kRuns * (cursor.a.bulk_bytes() + cursor.b.bulk_bytes()));
#pragma unroll 1
    for (int run = 0; run < kRuns; ++run) {
      cursor.a.load(a[run], cursor.skew, full);
      cursor.b.load(b[run], 0, full);
    }
    if (static_cast<int>(threadIdx.x % kWarpSize) < gathering_lanes) full.arrive_after_copies();
  }

  /// The consumers' threads call it.
  __device__ void fill_with_ones(unsigned thread) {
    if (thread < kTileM + 4) a[0][thread] = 1;
    if (thread < kBSlots) b[0][thread] = 1;
  }
};

}  // namespace karat::kernels::pipeline
