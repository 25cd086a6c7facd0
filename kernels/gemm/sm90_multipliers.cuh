// The pipeline's main loops, one per Method. Each leaves a warpgroup's 64 rows of a job in `sums`, and has
// released all its stages when it returns.
//
// An instance is a tile width. Dtypes and layouts choose between copies of the loop at run time, so that they
// share the producer and the epilogue, which are most of the code.
#pragma once

#include "gemm/sm90_pipeline.cuh"
#include "sm90/integer_wgmma.cuh"

namespace karat::kernels::pipeline {

/// The traits of a multiplier whose tensor cores hold the whole sum.
struct WholeSums {
  struct Scales {};
  static constexpr bool kTakesMnMajor = false;
  static constexpr bool kMayScaleLast = false;
  static constexpr bool kHasSpareRegisters =
      true;  ///< to hold its columns' scales and bias while it multiplies
};

/// f16, bf16 and tf32.
template <int kWidth>
struct Plain : WholeSums {
  static constexpr int kTileN = kWidth;
  static constexpr bool kTakesMnMajor = true;
  using TileB = Tile<kWidth>;
  using Sums = float[kWidth / 2];

  __device__ __forceinline__ static void multiply(Sums& sums, const Problem& problem, const Job&, int steps,
                                                  Feed<Plain>& feed) {
    if (problem.a.dtype == DType::bf16) {
      by_layout<DType::bf16>(sums, problem, steps, feed);
    } else if (problem.a.dtype == DType::f16) {
      by_layout<DType::f16>(sums, problem, steps, feed);
    } else {
      loop<DType::f32, Major::k, Major::k>(sums, steps, feed);
    }
    feed.release_previous();
  }

  template <DType kDType>
  __device__ __forceinline__ static void by_layout(Sums& sums, const Problem& problem, int steps,
                                                   Feed<Plain>& feed) {
    if constexpr (kWidth % 64 == 0) {  // an mn-major tile is whole boxes
      if (!problem.b.is_k_major && problem.a.is_k_major)
        return loop<kDType, Major::k, Major::mn>(sums, steps, feed);
      if (!problem.b.is_k_major) return loop<kDType, Major::mn, Major::mn>(sums, steps, feed);
    }
    if (problem.a.is_k_major) return loop<kDType, Major::k, Major::k>(sums, steps, feed);
    loop<kDType, Major::mn, Major::k>(sums, steps, feed);
  }

  template <DType kDType, Major kMajorA, Major kMajorB, class Sum, class Multiplier>
  __device__ __forceinline__ static void loop(Sum (&sums)[kWidth / 2], int steps, Feed<Multiplier>& feed) {
    int step = 0;
#pragma unroll 1
    do {
      const Descriptors tiles = feed.descriptors();
      feed.wait();
      sm90::wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        sm90::wgmma<kDType, kMajorA, kMajorB>(sums, sm90::moved(tiles.a, slice_offset(kMajorA, slice)),
                                              sm90::moved(tiles.b, slice_offset(kMajorB, slice)),
                                              slice > 0 || step > 0);
      }
      sm90::wgmma_commit();
      sm90::wgmma_wait<1>();  // this step stays in flight; the one before has read its stage
      if (step > 0) feed.release_previous();
      feed.ring.advance();
    } while (++step < steps);
    sm90::wgmma_wait<0>();
    sm90::pin(sums);
  }
};

/// i8, by the same loop.
template <int kWidth>
struct Integers : WholeSums {
  static constexpr int kTileN = kWidth;
  static constexpr bool kMayScaleLast = true;
  using TileB = Tile<kWidth>;
  using Sums = int[kWidth / 2];

  __device__ __forceinline__ static void multiply(Sums& sums, const Problem&, const Job&, int steps,
                                                  Feed<Integers>& feed) {
    // Or they would count as read from the job before, and keep their registers while its floats are stored.
#pragma unroll
    for (int& sum : sums) sum = 0;
    Plain<kWidth>::template loop<DType::i8, Major::k, Major::k>(sums, steps, feed);
    feed.release_previous();
  }
};

/// FP8. The tensor cores keep too few bits for a long sum, so they sum one run of terms into `partial`, which
/// is then scaled and added to `sums` in f32. Meanwhile they work on the next run, or for the other
/// warpgroup.
template <int kWidth, Method kMethod>
struct Promoted {
  static constexpr int kTileN = kWidth;
  static constexpr bool kTakesMnMajor = false;
  static constexpr bool kMayScaleLast = kMethod == Method::block_scales;
  static constexpr bool kPerColumn = kMethod != Method::block_scales;
  static constexpr int kRuns = kMethod == Method::short_runs ? kStepBytes / kShortRun : 1;
  /// Two sets of over 192 columns do not fit in the registers, so such a tile's halves take turns.
  static constexpr int kPartN = kWidth > 192 ? kWidth / 2 : kWidth;
  /// Whether there are registers for a second set of partial sums.
  static constexpr bool kOverlaps = kWidth <= 128;
  static constexpr bool kHasSpareRegisters = kWidth < (kPerColumn ? 128 : 192);
  using TileB = Tile<kWidth>;
  using Scales = StageScales<kRuns, kWidth, kPerColumn ? 1 : block_scale_columns(kWidth)>;
  using Sums = float[kWidth / 2];

  __device__ __forceinline__ static void multiply(Sums& sums, const Problem& problem, const Job& job,
                                                  int steps, Feed<Promoted>& feed) {
    using enum DType;
#pragma unroll
    for (float& sum : sums) sum = 0;
    const int row = job.row % 4 + feed.warp * kChunkRows + static_cast<int>(threadIdx.x % kWarpSize / 4);
    // Only the usual dtypes are worth the code of the faster loops. The others add with scales of 1 where
    // there are none.
    if (problem.a.dtype == e4m3 && problem.b.dtype == e4m3) [[likely]] {
      if constexpr (kMayScaleLast) {
        if (problem.scales_last) return usual_loop<PlainAdder>(sums, row, steps, feed);
      }
      return usual_loop<ScalingAdder>(sums, row, steps, feed);
    }
    if (problem.a.dtype == e4m3) return loop<e4m3, e5m2>(sums, row, steps, feed);
    if (problem.b.dtype == e4m3) return loop<e5m2, e4m3>(sums, row, steps, feed);
    loop<e5m2, e5m2>(sums, row, steps, feed);
  }

  using Partial = float[kPartN / 2];

  /// The ways to add a run, each made from its scales.
  struct PlainAdder {
    PlainAdder() = default;
    __device__ PlainAdder(const Scales&, int /*run*/, int /*row*/) {}

    __device__ __forceinline__ void add(Sums& sums, int col, const Partial& partial) const {
#pragma unroll
      for (int i = 0; i < kPartN / 2; ++i) sums[col / 2 + i] += partial[i];
    }
  };

  struct BlockAdder {
    float rows[2];
    float blocks[block_scales_per_tile(kWidth)];

    BlockAdder() = default;
    __device__ __forceinline__ BlockAdder(const Scales& scales, int run, int row)
        : rows{scales.a[run][row], scales.a[run][row + 8]} {
#pragma unroll
      for (int i = 0; i < block_scales_per_tile(kWidth); ++i) blocks[i] = scales.b[run][i];
    }

    __device__ __forceinline__ void add(Sums& sums, int col, const Partial& partial) const {
#pragma unroll
      for (int i = 0; i < kPartN / 2; ++i) {
        const float scale = rows[i / 2 % 2] * blocks[(col + i / 4 * 8) / block_scale_columns(kWidth)];
        sums[col / 2 + i] = fmaf(scale, partial[i], sums[col / 2 + i]);
      }
    }
  };

  /// This one still needs the stage.
  struct ColumnAdder {
    float rows[2];
    const float* columns;

    ColumnAdder() = default;
    __device__ __forceinline__ ColumnAdder(const Scales& scales, int run, int row)
        : rows{scales.a[run][row], scales.a[run][row + 8]}, columns(scales.b[run] + threadIdx.x % 4 * 2) {}

    __device__ __forceinline__ void add(Sums& sums, int /*col*/, const Partial& partial) const {
#pragma unroll
      for (int i = 0; i < kPartN / 2; i += 4) {
        const float2 pair = *reinterpret_cast<const float2*>(columns + 2 * i);
#pragma unroll
        for (int e = 0; e < 4; ++e)
          sums[i + e] = fmaf(rows[e / 2] * (e % 2 == 0 ? pair.x : pair.y), partial[i + e], sums[i + e]);
      }
    }
  };

  using ScalingAdder = std::conditional_t<kPerColumn, ColumnAdder, BlockAdder>;

  template <class Adder>
  __device__ __forceinline__ static void usual_loop(Sums& sums, int row, int steps, Feed<Promoted>& feed) {
    if constexpr (kRuns > 1) {
      overlapped_runs(sums, row, steps, feed);
    } else if constexpr (kOverlaps) {
      overlapped_loop<Adder>(sums, row, steps, feed);
    } else {
      loop<DType::e4m3, DType::e4m3, Adder, std::is_same_v<Adder, BlockAdder> ? 4 : 1>(sums, row, steps,
                                                                                       feed);
    }
  }

  /// Adds a finished run. It also releases the stage, if the run was its last.
  template <class Adder>
  __device__ __forceinline__ static void add(Sums& sums, int col, const Partial& partial, const Adder& adder,
                                             bool ends_stage, int stage, const Feed<Promoted>& feed) {
    if (ends_stage && !kPerColumn) feed.release(stage);
    adder.add(sums, col, partial);
    sm90::pin(sums);  // or the compiler puts the additions off, and runs out of registers
    if (!ends_stage || !kPerColumn) return;
    // Reads of shared memory can queue behind wgmmas for so long that the next scales would overtake them.
    // The test always holds here, but without it ptxas moves the ring out of its uniform registers, and
    // spills.
    if (feed.loads_scales) sm90::fence_for_async_reads();
    feed.release(stage);
  }

  /// The other warpgroup's wgmmas barely cover the additions. So all else, such as reading scales and finding
  /// the next stage, happens while this warpgroup's own are in flight.
  template <DType kTypeA, DType kTypeB, class Adder = ScalingAdder, int kUnroll = 1>
  __device__ __forceinline__ static void loop(Sums& sums, int row, int steps, Feed<Promoted>& feed) {
    Partial partial;
    Descriptors tiles = feed.descriptors();
#pragma unroll kUnroll
    for (int step = 0; step < steps; ++step) {
      const Scales& scales = feed.scales();
      const int stage = feed.ring.stage;
      bool is_next_full = false;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        Adder adder;
#pragma unroll
        for (int col = 0; col < kWidth; col += kPartN) {
          start_run<kTypeA, kTypeB>(partial, tiles, run, col);
          if (col == 0) adder = Adder(scales, run, row);
          const bool ends_stage = run + 1 == kRuns && col + kPartN == kWidth;
          if (ends_stage) {
            feed.ring.advance();
            tiles = feed.descriptors();
            is_next_full = feed.is_full();
          }
          finish_run(partial);
          add(sums, col, partial, adder, ends_stage, stage, feed);
        }
      }
      if (!is_next_full && step + 1 < steps) feed.wait();
    }
  }

  /// Each step starts as soon as the one before it has ended, and runs while that is added.
  template <class Adder>
  __device__ __forceinline__ static void overlapped_loop(Sums& sums, int row, int steps,
                                                         Feed<Promoted>& feed) {
    Partial even, odd;
    const auto add_step = [&](Partial& partial, Partial& next, bool starts_next) {
      const Adder adder(feed.scales(), 0, row);
      const int stage = feed.ring.stage;
      feed.ring.advance();
      if (starts_next) feed.wait();
      finish_run(partial);
      if (starts_next) start_run(next, feed.descriptors(), 0, 0);
      add(sums, 0, partial, adder, true, stage, feed);
    };
    start_run(even, feed.descriptors(), 0, 0);
#pragma unroll 1
    for (; steps > 2; steps -= 2) {
      add_step(even, odd, true);
      add_step(odd, even, true);
    }
    if (steps == 1) return add_step(even, odd, false);
    add_step(even, odd, true);
    add_step(odd, even, false);
  }

  /// Likewise for the short runs within a step.
  __device__ __forceinline__ static void overlapped_runs(Sums& sums, int row, int steps,
                                                         Feed<Promoted>& feed) {
    Partial partial[2];
#pragma unroll 1
    for (int step = 0; step < steps; ++step, feed.ring.advance()) {
      feed.wait();
      const Descriptors tiles = feed.descriptors();
      start_run(partial[0], tiles, 0, 0);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const ScalingAdder adder(feed.scales(), run, row);
        finish_run(partial[run % 2]);
        if (run + 1 < kRuns) start_run(partial[(run + 1) % 2], tiles, run + 1, 0);
        add(sums, 0, partial[run % 2], adder, run + 1 == kRuns, feed.ring.stage, feed);
      }
    }
  }

  __device__ __forceinline__ static void finish_run(Partial& partial) {
    sm90::wgmma_wait<0>();
    sm90::pin(partial);
  }

  template <DType kTypeA = DType::e4m3, DType kTypeB = DType::e4m3>
  __device__ __forceinline__ static void start_run(Partial& partial, Descriptors tiles, int run, int col) {
    constexpr int kRunSlices = kSlices / kRuns;
    sm90::pin(partial);
    sm90::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kRunSlices; ++i) {
      const int byte = slice_offset(Major::k, run * kRunSlices + i);
      sm90::wgmma<kTypeA, Major::k, Major::k, kTypeB>(partial, sm90::moved(tiles.a, byte),
                                                      sm90::moved(tiles.b, col * kStepBytes + byte), i);
    }
    sm90::wgmma_commit();
  }
};

template <int kWidth>
using BlockScales = Promoted<kWidth, Method::block_scales>;

/// hc_prenorm_gemm. A passes through registers, where it is widened to tf32 and squared.
struct Prenorm : WholeSums {
  static constexpr int kTileN = kPrenormWidths[0];
  using Sums = float[kTileN / 2];

  /// A step of 64 terms is two tiles of f32.
  struct TileB {
    Tile<kTileN> halves[2];

    template <Loading kLoading>
    __device__ void load(const Share& share, int term, sm90::Barrier& full) {
      halves[0].load<kLoading>(share, term, full);
      halves[1].load<kLoading>(share, term + 32, full);
    }
  };

  __device__ __forceinline__ static void multiply(Sums& sums, const Problem& problem, const Job& job,
                                                  int steps, Feed<Prenorm>& feed) {
    const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
    const int row = feed.warp * kChunkRows + lane / 4;
    float squares[2] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, feed.ring.advance()) {
      feed.wait();
      uint32_t a[2 * kSlices][4];
#pragma unroll
      for (int i = 0; i < 8 * kSlices; ++i) {
        const char* place =
            feed.tiles().a.bytes + sm90::swizzled_offset(row + i % 2 * 8, (i / 2 * 4 + lane % 4) * 2);
        uint32_t& bits = a[i / 4][i % 4] = uint32_t{*reinterpret_cast<const uint16_t*>(place)} << 16;
        asm volatile("" : "+r"(bits));  // all are ready before the fence
        squares[i % 2] = fmaf(__uint_as_float(bits), __uint_as_float(bits), squares[i % 2]);
      }
      sm90::pin(sums);
      sm90::wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < 2 * kSlices; ++slice)
        sm90::wgmma<DType::f32, Major::k>(
            sums, a[slice],
            sm90::moved(feed.descriptors().b,
                        slice / kSlices * kTileN * kStepBytes + slice_offset(Major::k, slice % kSlices)),
            slice > 0 || step > 0);
      sm90::wgmma_commit();
      sm90::wgmma_wait<0>();
      sm90::pin(sums);
      feed.release(feed.ring.stage);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = squares[half] + __shfl_xor_sync(kWholeWarp, squares[half], 1);
      total += __shfl_xor_sync(kWholeWarp, total, 2);
      const int i = job.row + row + 8 * half;
      if (job.col == 0 && lane % 4 == 0 && i < job.row_end)
        static_cast<float*>(problem.squares.data)[problem.squares.index(job.d_batch, i, 0)] = total;
    }
  }
};

}  // namespace karat::kernels::pipeline
