// The main loops of the mma.sync products. Each adds a job's steps to a warp's sums.
//
// An instance is a tile. Dtypes and layouts choose between copies of the loop at run time, so that they share
// the scheduler and the epilogue.
#pragma once

#include "gemm/sm80_pipeline.cuh"
#include "sm80/fp8_mma.cuh"
#include "sm80/integer_mma.cuh"

namespace karat::kernels::pipeline::mma {

template <Shape kShape, int kElementBytes, bool kAIsKMajor = true, bool kBIsKMajor = true>
struct Tiles {
  OperandTile<kShape.rows, kElementBytes, kAIsKMajor> a;
  OperandTile<kShape.cols, kElementBytes, kBIsKMajor> b;

  struct Loader {
    typename decltype(Tiles::a)::Cursor a;
    typename decltype(Tiles::b)::Cursor b;

    __device__ Loader(const Problem& problem, const Job& job)
        : a(problem.a(), job, job.row, job.row_end), b(problem.b(), job, job.col, problem.output.n) {}

    __device__ __forceinline__ void request(Tiles& tiles, const Job& job, int part) const {
      tiles.a.template start_copy<kShape.threads()>(a.source(job), part, kSlices);
      tiles.b.template start_copy<kShape.threads()>(b.source(job), part, kSlices);
    }

    __device__ void advance(bool to_next_batch) {
      a.advance(to_next_batch);
      b.advance(to_next_batch);
    }
  };
};

/// f16, bf16, tf32 and i8: the tensor cores hold the whole sum.
template <int kIndex>
struct Plain {
  static constexpr Shape kShape = kPlainShapes[kIndex];
  static constexpr int kThreads = kShape.threads();
  static constexpr size_t kSharedBytes = kShape.stages * sizeof(Tiles<kShape, 2>);
  using Warp = WarpTile<kShape>;
  using Sums = typename Warp::Sums;

  __device__ __forceinline__ static void multiply(Sums& sums, const Problem& problem, const Job& job) {
    if (problem.a().values.dtype == DType::bf16) return by_layout<DType::bf16>(sums, problem, job);
    if (problem.a().values.dtype == DType::f16) return by_layout<DType::f16>(sums, problem, job);
    if (problem.a().values.dtype == DType::i8) return loop<DType::i8, true, true>(sums, problem, job);
    loop<DType::f32, true, true>(sums, problem, job);
  }

  template <DType kDType>
  __device__ __forceinline__ static void by_layout(Sums& sums, const Problem& problem, const Job& job) {
    if constexpr (kShape.takes_m_major()) {
      if (!problem.a().is_k_major && problem.b().is_k_major)
        return loop<kDType, false, true>(sums, problem, job);
      if (!problem.a().is_k_major) return loop<kDType, false, false>(sums, problem, job);
    }
    if (problem.b().is_k_major) return loop<kDType, true, true>(sums, problem, job);
    loop<kDType, true, false>(sums, problem, job);
  }

  /// A slice's operands in registers.
  struct Slice {
    uint32_t a[Warp::kSlabs][4];
    uint32_t b[Warp::kCols / 16][2][2];

    template <class Stage>
    __device__ __forceinline__ void read(const Stage& stage, int slice) {
#pragma unroll
      for (int i = 0; i < Warp::kSlabs; ++i) stage.a.read_a(a[i], Warp::row(), 16 * i, slice);
#pragma unroll
      for (int j = 0; j < Warp::kCols / 16; ++j) stage.b.read_b(b[j], Warp::col(), 16 * j, slice);
    }

    template <DType kDType>
    __device__ __forceinline__ void add_to(Sums& sums) const {
#pragma unroll
      for (int i = 0; i < Warp::kSlabs; ++i) {
#pragma unroll
        for (int j = 0; j < Warp::kCols / 8; ++j) {
          if constexpr (kDType == DType::i8) {
            sm80::integer_mma(sums[i] + 4 * j, a[i], b[j / 2][j % 2]);
          } else {
            sm80::mma<kDType>(sums[i] + 4 * j, a[i], b[j / 2][j % 2]);
          }
        }
      }
    }
  };

  /// Each slice is multiplied while the next is read, also across the barrier. The one before the first is
  /// zeros.
  template <DType kDType, bool kAIsKMajor, bool kBIsKMajor>
  __device__ __forceinline__ static void loop(Sums& sums, const Problem& problem, const Job& job) {
    Ring<Tiles<kShape, size_of(kDType), kAIsKMajor, kBIsKMajor>, kShape.stages> ring(problem, job);
    Slice slices[2] = {};
    int steps = job.steps;
#pragma unroll 1
    do {
      const auto& stage = ring.wait();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        slices[slice % 2].read(stage, slice);
        ring.request(slice);
        slices[1 - slice % 2].template add_to<kDType>(sums);
      }
    } while (--steps > 0);
    slices[1].template add_to<kDType>(sums);
  }
};

/// FP8. The tensor cores sum one run of terms, which is then multiplied by the scales of its row and column
/// and added in f32. A step is one run, or one per slice for Method::short_runs.
template <int kIndex, int kRuns>
struct Promoted {
  static constexpr Shape kShape = kScaledShapes[kIndex];
  static constexpr int kThreads = kShape.threads();
  using Warp = WarpTile<kShape>;
  using Sums = typename Warp::Sums;

  struct Stage {
    Tiles<kShape, 1> tiles;
    float scales[kRuns][kShape.rows + kShape.cols];

    /// A thread also copies the scales of one row or column.
    class Loader {
     public:
      __device__ Loader(const Problem& problem, const Job& job) : problem_(problem), tiles_(problem, job) {
        static_assert(kShape.rows + kShape.cols <= kThreads);
        const bool is_row = own() < kShape.rows;
        const Input& input = input_of(problem);
        const int row = is_row ? min(job.row + own(), job.row_end - 1)
                               : min(job.col + own() - kShape.rows, problem.output.n - 1);
        next_ = static_cast<const float*>(input.scales.data) +
                input.scales.index(job.batch, row / input.block_rows, job.term / kStepBytes * kRuns);
      }

      __device__ __forceinline__ void request(Stage& stage, const Job& job, int part) {
        tiles_.request(stage.tiles, job, part);
        if (part >= kRuns) return;
        if (kShape.rows + kShape.cols == kThreads || own() < kShape.rows + kShape.cols)
          sm80::copy_float(stage.scales[part][own()], next_, job.steps > 0);
        next_ += input_of(problem_).scales.col_stride;
      }

      __device__ void advance(bool to_next_batch) {
        tiles_.advance(to_next_batch);
        if (to_next_batch) next_ += input_of(problem_).scale_skip;
      }

     private:
      __device__ static int own() { return static_cast<int>(threadIdx.x); }

      __device__ static const Input& input_of(const Problem& problem) {
        return problem.inputs[own() < kShape.rows ? 0 : 1];
      }

      const Problem& problem_;
      typename decltype(Stage::tiles)::Loader tiles_;
      const float* next_;
    };
  };

  static constexpr int kStages = std::min<int>(kShape.stages, sm80::kSharedMemoryBytes / sizeof(Stage));
  static constexpr size_t kSharedBytes = kStages * sizeof(Stage);

  __device__ __forceinline__ static void multiply(Sums& sums, const Problem& problem, const Job& job) {
    using enum DType;
    const DType a = problem.a().values.dtype;
    const DType b = problem.b().values.dtype;
    Ring<Stage, kStages> ring(problem, job);
    // Only the usual dtypes are worth the code of a loop with one scale for all of a warp's columns.
    if (kRuns == 1 && a == e4m3 && b == e4m3 && problem.b().has_wide_blocks)
      return loop<e4m3, e4m3, false>(sums, ring, job);
    if (a == e4m3) return b == e4m3 ? loop<e4m3, e4m3>(sums, ring, job) : loop<e4m3, e5m2>(sums, ring, job);
    b == e4m3 ? loop<e5m2, e4m3>(sums, ring, job) : loop<e5m2, e5m2>(sums, ring, job);
  }

  static constexpr int kRunSlices = kSlices / kRuns;
  static constexpr int kAcross = Warp::kCols / 8;

  /// A run of B stays in registers while the slabs of A pass, two at a time, so that one's scaling hides
  /// behind the other's multiplies. The branch around them also keeps ptxas from reading so far ahead that it
  /// spills.
  template <DType kTypeA, DType kTypeB, bool kPerColumn = true>
  __device__ __forceinline__ static void loop(Sums& sums, Ring<Stage, kStages>& ring, const Job& job) {
    constexpr int kTogether = std::min(Warp::kSlabs, 2);
    constexpr int kParts = kSlices * kTogether / Warp::kSlabs;
    const int rows = job.row_end - job.row - Warp::row();
    int steps = job.steps;
#pragma unroll 1
    do {
      const Stage& stage = ring.wait();
#pragma unroll 1
      for (int run = 0; run < kRuns; ++run) {
        sm80::Fp8Operand<kTypeB, 2> b[kRunSlices][kAcross];
        read_run(b, stage, run);
#pragma unroll
        for (int first = 0; first < Warp::kSlabs; first += kTogether) {
#pragma unroll
          for (int part = 0; part < kParts && run == 0; ++part)
            ring.request(first / kTogether * kParts + part);
          if (first > 0 && 16 * first >= rows) continue;
#pragma unroll
          for (int slab = first; slab < first + kTogether; ++slab)
            add_run<kTypeA, kPerColumn>(sums[slab], stage, run, slab, b);
        }
      }
    } while (--steps > 0);
  }

  template <class Operand>
  __device__ __forceinline__ static void read_run(Operand (&b)[kRunSlices][kAcross], const Stage& stage,
                                                  int run) {
#pragma unroll
    for (int slice = 0; slice < kRunSlices; ++slice) {
#pragma unroll
      for (int j = 0; j < kAcross; j += 2) {
        uint32_t codes[2][2];
        stage.tiles.b.read_b(codes, Warp::col(), 8 * j, run + slice);
        b[slice][j].set(codes[0]);
        b[slice][j + 1].set(codes[1]);
      }
    }
  }

  template <DType kTypeA, bool kPerColumn, class Operand>
  __device__ __forceinline__ static void add_run(float (&sums)[4 * kAcross], const Stage& stage, int run,
                                                 int slab, const Operand (&b)[kRunSlices][kAcross]) {
    float partial[4 * kAcross] = {};
#pragma unroll
    for (int slice = 0; slice < kRunSlices; ++slice) {
      uint32_t codes[4];
      stage.tiles.a.read_a(codes, Warp::row(), 16 * slab, run + slice);
      sm80::Fp8Operand<kTypeA, 4> a;
      a.set(codes);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) sm80::mma(partial + 4 * j, a, b[slice][j]);
    }
    const unsigned lane = threadIdx.x % kWarpSize;
    const float* row_scales = stage.scales[run] + Warp::row() + lane / 4 + 16 * slab;
    const float* column_scales = stage.scales[run] + kShape.rows + Warp::col() + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4 * kAcross; i += 2) {
      const float2 pair = kPerColumn ? *reinterpret_cast<const float2*>(column_scales + i / 4 * 8)
                                     : float2{*column_scales, *column_scales};
      sums[i] = fmaf(row_scales[i % 4 * 4] * pair.x, partial[i], sums[i]);
      sums[i + 1] = fmaf(row_scales[i % 4 * 4] * pair.y, partial[i + 1], sums[i + 1]);
    }
  }
};

/// Launches the instance of Promoted that the plan names.
void launch_scaled(const Plan& plan, const Launch& launch);

}  // namespace karat::kernels::pipeline::mma
