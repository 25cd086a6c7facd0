// The pipeline's main loops, one per Method. Each leaves a warpgroup's 64 rows of a job in `sums`, and has
// released all its stages when it returns.
//
// An instance is a tile width. Dtypes and layouts choose between copies of the loop at run time, so that they
// share the producer and the epilogue, which are most of the code.
#pragma once

#include "gemm/sm90_pipeline.cuh"
#include "sm90/integer_wgmma.cuh"

namespace karat::kernels::pipeline {

struct NoScales {};

/// f16, bf16 and tf32: the tensor cores hold the whole sum.
template <int kWidth>
struct Plain {
  static constexpr int kTileN = kWidth;
  static constexpr bool kMayScaleLast = false;
  using TileB = Tile<kWidth>;
  using Scales = NoScales;
  using Sums = float[kWidth / 2];

  __device__ __forceinline__ static void multiply(Sums& sums, const Problem& problem, const Job&, int steps,
                                                  Feed<Plain>& feed) {
    if (problem.a.dtype == DType::bf16) {
      by_layout<DType::bf16>(sums, problem, steps, feed);
#ifndef KARAT_QUICK
    } else if (problem.a.dtype == DType::f16) {
      by_layout<DType::f16>(sums, problem, steps, feed);
    } else {
      loop<DType::f32, Major::k, Major::k>(sums, steps, feed);
#endif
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
                                              sm90::moved(tiles.b, slice_offset(kMajorB, slice)), slice > 0 || step > 0);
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
struct Integers {
  static constexpr int kTileN = kWidth;
  static constexpr bool kMayScaleLast = true;
  using TileB = Tile<kWidth>;
  using Scales = NoScales;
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
/// is then scaled and added to `sums` in f32. While one warpgroup does that, the other multiplies.
template <int kWidth, Method kMethod>
struct Promoted {
  static constexpr int kTileN = kWidth;
  static constexpr bool kMayScaleLast = kMethod == Method::block_scales;
  static constexpr bool kPerColumn = kMethod != Method::block_scales;
  static constexpr int kRuns = kMethod == Method::short_runs ? kStepBytes / kShortRun : 1;
  /// Two sets of over 192 columns do not fit in the registers, so such a tile's halves take turns.
  static constexpr int kPartN = kWidth > 192 ? kWidth / 2 : kWidth;
  /// Whether there are registers for a second set of partial sums.
  static constexpr bool kOverlaps = kMethod == Method::block_scales && kWidth <= 128;
  using TileB = Tile<kWidth>;
  using Scales = StageScales<kRuns, kWidth, kPerColumn ? 1 : block_scale_columns(kWidth)>;
  using Sums = float[kWidth / 2];

  __device__ __forceinline__ static void multiply(Sums& sums, const Problem& problem, const Job& job,
                                                  int steps, Feed<Promoted>& feed) {
    using enum DType;
#pragma unroll
    for (float& sum : sums) sum = 0;
    const int row = job.row % 4 + feed.warp * kChunkRows + static_cast<int>(threadIdx.x % kWarpSize / 4);
    if (problem.a.dtype == e4m3 && problem.b.dtype == e4m3) {
      if constexpr (kOverlaps)
        return overlapped_loop<e4m3, e4m3>(sums, row, steps, feed);
      else if constexpr (kRuns > 1)
        return overlapped_runs<e4m3, e4m3>(sums, row, steps, feed);
      else
        return loop<e4m3, e4m3>(sums, row, steps, feed);
    }
#ifndef KARAT_QUICK
    if (problem.a.dtype == e4m3) return loop<e4m3, e5m2>(sums, row, steps, feed);
    if (problem.b.dtype == e4m3) return loop<e5m2, e4m3>(sums, row, steps, feed);
    loop<e5m2, e5m2>(sums, row, steps, feed);
#endif
  }

  /// The other warpgroup's wgmmas barely cover the additions. So all else, such as finding the next stage,
  /// happens while this warpgroup's own are in flight.
  template <DType kTypeA, DType kTypeB>
  __device__ __forceinline__ static void loop(Sums& sums, int row, int steps, Feed<Promoted>& feed) {
    float partial[kPartN / 2];
    Descriptors tiles = feed.descriptors();
    // Only the usual dtypes are worth the code of an unrolled loop.
    constexpr bool kIsUsual =
        kTypeA == DType::e4m3 && kTypeB == DType::e4m3 && kMethod == Method::block_scales;
#pragma unroll(kIsUsual ? 2 : 1)
    for (int step = 0; step < steps; ++step) {
      const Scales& scales = feed.scales();
      const int stage = feed.ring.stage;
      bool is_next_full = false;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        float row_scales[2];
        float block_scales[block_scales_per_tile(kWidth)];
#pragma unroll
        for (int col = 0; col < kWidth; col += kPartN) {
          start_run<kTypeA, kTypeB>(partial, tiles, run, col, feed);
          if (col == 0) {
            row_scales[0] = scales.a[run][row];
            row_scales[1] = scales.a[run][row + 8];
#pragma unroll
            for (int i = 0; i < block_scales_per_tile(kWidth); ++i) block_scales[i] = scales.b[run][i];
          }
          const bool ends_step = run + 1 == kRuns && col + kPartN == kWidth;
          if (ends_step) {
            feed.ring.advance();
            tiles = feed.descriptors();
            is_next_full = feed.is_full();
          }
          sm90::wgmma_wait<0>();
          sm90::pin(partial);
          if constexpr (kPerColumn) {
            add_by_column(sums + col / 2, partial, row_scales, scales.b[run] + col);
          } else {
            if (ends_step) feed.release(stage);
            add_by_block(sums, col, partial, row_scales, block_scales);
          }
          sm90::pin(sums);  // or the compiler puts the additions off, and runs out of registers
        }
      }
      if constexpr (kPerColumn) feed.release(stage);
      if (!is_next_full && step + 1 < steps) feed.wait();
    }
  }

  /// A narrow tile's wgmmas are too short for the other warpgroup to cover the wait for them. So each step
  /// starts before the one before it is added.
  template <DType kTypeA, DType kTypeB>
  __device__ __forceinline__ static void overlapped_loop(Sums& sums, int row, int steps,
                                                         Feed<Promoted>& feed) {
    Sums even, odd;
    start_run<kTypeA, kTypeB>(even, feed.descriptors(), 0, 0, feed);
#pragma unroll 1
    for (; steps > 2; steps -= 2) {
      add_step<kTypeA, kTypeB, true>(sums, even, odd, row, feed);
      add_step<kTypeA, kTypeB, true>(sums, odd, even, row, feed);
    }
    if (steps == 1) return add_step<kTypeA, kTypeB, false>(sums, even, odd, row, feed);
    add_step<kTypeA, kTypeB, true>(sums, even, odd, row, feed);
    add_step<kTypeA, kTypeB, false>(sums, odd, even, row, feed);
  }

  /// Likewise for the short runs within a step.
  template <DType kTypeA, DType kTypeB>
  __device__ __forceinline__ static void overlapped_runs(Sums& sums, int row, int steps,
                                                         Feed<Promoted>& feed) {
    Sums partial[2];
#pragma unroll 1
    for (int step = 0; step < steps; ++step, feed.ring.advance()) {
      feed.wait();
      const Descriptors tiles = feed.descriptors();
      const Scales& scales = feed.scales();
      start_run<kTypeA, kTypeB>(partial[0], tiles, 0, 0, feed);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (run + 1 < kRuns) start_run<kTypeA, kTypeB>(partial[(run + 1) % 2], tiles, run + 1, 0, feed);
        const float row_scales[2] = {scales.a[run][row], scales.a[run][row + 8]};
        run + 1 < kRuns ? sm90::wgmma_wait<1>() : sm90::wgmma_wait<0>();
        sm90::pin(partial[run % 2]);
        add_by_column(sums, partial[run % 2], row_scales, scales.b[run]);
        sm90::pin(sums);
      }
      feed.release(feed.ring.stage);
    }
  }

  /// Adds the step in flight, whose result is `partial`. With kStartsNext, it first starts the next into
  /// `next`.
  template <DType kTypeA, DType kTypeB, bool kStartsNext>
  __device__ __forceinline__ static void add_step(Sums& sums, Sums& partial, Sums& next, int row,
                                                  Feed<Promoted>& feed) {
    const int stage = feed.ring.stage;
    const float row_scales[2] = {feed.scales().a[0][row], feed.scales().a[0][row + 8]};
    float block_scales[Scales::kBSlots];
#pragma unroll
    for (int i = 0; i < Scales::kBSlots; ++i) block_scales[i] = feed.scales().b[0][i];
    feed.ring.advance();
    if constexpr (kStartsNext) {
      feed.wait();
      start_run<kTypeA, kTypeB>(next, feed.descriptors(), 0, 0, feed);
    }
    sm90::wgmma_wait<kStartsNext ? 1 : 0>();
    sm90::pin(partial);
    feed.release(stage);
    add_by_block(sums, 0, partial, row_scales, block_scales);
    sm90::pin(sums);
  }

  template <DType kTypeA, DType kTypeB>
  __device__ __forceinline__ static void start_run(float (&partial)[kPartN / 2], Descriptors tiles, int run,
                                                   int col, const Feed<Promoted>& feed) {
    constexpr int kRunSlices = kSlices / kRuns;
    if (kRuns == 1) feed.begin_turn();
    sm90::pin(partial);
    sm90::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kRunSlices; ++i) {
      const int byte = slice_offset(Major::k, run * kRunSlices + i);
      sm90::wgmma<kTypeA, Major::k, Major::k, kTypeB>(partial, sm90::moved(tiles.a, byte),
                                                      sm90::moved(tiles.b, col * kStepBytes + byte), i);
    }
    sm90::wgmma_commit();
    if (kRuns == 1) feed.end_turn();
  }

  __device__ __forceinline__ static void add_by_block(Sums& sums, int col, const float (&partial)[kPartN / 2],
                                                      const float (&row_scales)[2],
                                                      const float* block_scales) {
#pragma unroll
    for (int i = 0; i < kPartN / 2; ++i)
      sums[col / 2 + i] = fmaf(row_scales[i / 2 % 2] * block_scales[(col + i / 4 * 8) / block_scale_columns(kWidth)], partial[i],
                     sums[col / 2 + i]);
  }

  __device__ __forceinline__ static void add_by_column(float* sums, const float (&partial)[kPartN / 2],
                                                       const float (&row_scales)[2],
                                                       const float* column_scales) {
#pragma unroll
    for (int i = 0; i < kPartN / 2; i += 4) {
      const float2 pair = *reinterpret_cast<const float2*>(column_scales + 2 * i + threadIdx.x % 4 * 2);
#pragma unroll
      for (int e = 0; e < 4; ++e)
        sums[i + e] = fmaf(row_scales[e / 2] * (e % 2 == 0 ? pair.x : pair.y), partial[i + e], sums[i + e]);
    }
  }
};

template <int kWidth>
using BlockScales = Promoted<kWidth, Method::block_scales>;

/// hc_prenorm_gemm. A passes through registers, where it is widened to tf32 and squared.
struct Prenorm {
  static constexpr int kTileN = kPrenormWidths[0];
  static constexpr bool kMayScaleLast = false;
  using Scales = NoScales;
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
            sums, a[slice], sm90::moved(feed.descriptors().b, slice / kSlices * kTileN * kStepBytes + slice_offset(Major::k, slice % kSlices)),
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
