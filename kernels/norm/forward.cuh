// The forward norms: each row is read once, and held in registers while its team finds the statistics.
//
// The deviations from a first estimate of the mean are exact or nearly so, and their own mean corrects it.
// The result is then as accurate on a row with a large offset as on any other. Zero serves as the estimate
// where the mean is at most half the root mean square, which saves one of the two reductions.
#pragma once

#include "common/output_cast.cuh"
#include "norm/staged_rows.cuh"

namespace karat::kernels::norm {

struct Forward {
  StagedInput x;
  Matrix y, gamma, beta, mu, rsigma;
  NormOptions options;
  float epsilon;
  float inverse_cols;
  int team_bytes;
  bool has_statistics;  ///< an earlier kernel has written `mu` and `rsigma`

  static Forward of(const NormFwdArgs& args, const Tiling& tiling) {
    return {.x = StagedInput::of(args.x),
            .y = Matrix::of(args.y),
            .gamma = Matrix::of(args.gamma),
            .beta = Matrix::of(args.beta),
            .mu = Matrix::of(args.mu),
            .rsigma = Matrix::of(args.rsigma),
            .options = args.options,
            .epsilon = args.epsilon,
            .inverse_cols = 1 / static_cast<float>(args.x.shape[1]),
            .team_bytes = tiling.team_bytes,
            .has_statistics = false};
  }
};

template <int kOutBytes>
struct CastForward : Forward {
  OutputCast<kOutBytes> cast;
};

/// The mean is `estimate + correction`, which together hold more bits than one f32.
struct Statistics {
  float estimate;
  float correction;
  float rsigma;

  /// From the sum of the row's deviations from `estimate`, and of their squares.
  __device__ static Statistics of(const Forward& problem, float estimate, float2 sums) {
    const float correction = problem.options.centered ? sums.x * problem.inverse_cols : 0;
    const float variance = fmaxf(sums.y * problem.inverse_cols - correction * correction, 0);
    return {estimate, correction, rsqrtf(variance + problem.epsilon)};
  }

  __device__ static Statistics load(const Forward& problem, int64_t row) {
    return {problem.options.centered ? statistic(problem.mu, row) : 0, 0, statistic(problem.rsigma, row)};
  }

  /// From deviations from `estimate`.
  [[nodiscard]] __device__ __forceinline__ Floats normalise(const Floats& deviations, const Floats& gains,
                                                            const Floats& offsets) const {
    const float shift = -correction * rsigma;
    Floats y;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) y[i] = (deviations[i] * rsigma + shift) * gains[i] + offsets[i];
    return y;
  }

  __device__ void save(const Forward& problem, int64_t row) const {
    if (problem.options.centered) statistic(problem.mu, row) = estimate + correction;
    statistic(problem.rsigma, row) = rsigma;
  }
};

/// Elements outside the row stay 0.
__device__ __forceinline__ void subtract(Floats& values, float centre, unsigned inside) {
  if (inside == 0) return;
#pragma unroll
  for (float& value : values.values) value -= centre;
  if (inside != 0xFF) zero_outside(values, inside);
}

/// Adds the values to sums.x, and their squares to sums.y.
__device__ __forceinline__ void add_moments(const Floats& values, float2& sums) {
  float2 pack = {values[0], values[0] * values[0]};
#pragma unroll
  for (int i = 1; i < kPackSize; ++i) pack = {pack.x + values[i], pack.y + values[i] * values[i]};
  sums = {sums.x + pack.x, sums.y + pack.y};
}

/// Finds the row's statistics, and turns `values` into deviations from their estimate.
template <int kPacks, bool kPlain, class Sums>
__device__ __forceinline__ Statistics centre_row(const Forward& problem, int64_t row,
                                                 const Columns<kPacks, kPlain>& columns, Sums& row_sums,
                                                 Floats (&values)[kPacks]) {
  const bool exists = row < problem.y.rows;
  Statistics statistics = problem.has_statistics && exists ? Statistics::load(problem, row) : Statistics{};
  float2 sums;
#pragma unroll 1
  for (bool has_estimate = problem.has_statistics;; has_estimate = true) {
    if (has_estimate) {
#pragma unroll
      for (int k = 0; k < kPacks; ++k) subtract(values[k], statistics.estimate, columns.inside(k));
    }
    if (problem.has_statistics) return statistics;
    sums = {0, 0};
#pragma unroll
    for (const Floats& pack : values) add_moments(pack, sums);
    sums = row_sums.template add<2>(sums);
    if (has_estimate || !problem.options.centered) break;
    const float mean = sums.x * problem.inverse_cols;
    // Only the plain instances have the registers for this test.
    const bool zero_will_do = kPlain && 4 * mean * sums.x <= sums.y && sums.y < INFINITY;
    if (kPlain && !Sums::any_team(!zero_will_do)) break;
    statistics.estimate = zero_will_do ? 0 : mean;
  }
  statistics = Statistics::of(problem, statistics.estimate, sums);
  if (exists && threadIdx.x == 0 && blockIdx.x == 0) statistics.save(problem, row);
  return statistics;
}

template <int kBytes, int kOutBytes, bool kPlain, class Sums>
__global__ void __launch_bounds__(kBlockThreads, 1)
    norm_forward_kernel(const __grid_constant__ CastForward<kOutBytes> problem) {
  constexpr int kPacks = packs_per_thread(kBytes);
  const auto columns = Columns<kPacks, kPlain>::template aligned_with<kOutBytes>(problem.y);
  const StagedRows<kBytes, kPacks, kPlain> x(problem.x, columns);
  const auto slot = [&](int stage) { return team_slot(Sums::kScratchBytes, problem.team_bytes, stage); };
  const auto fetch = [&](int64_t row, int stage) { x.fetch(row, slot(stage)); };
  fetch_first_rows(problem.y.rows, fetch);

  Sums row_sums;
  auto cast_state = problem.cast.start();
  Floats gains[kPacks];
  Floats offsets[kPacks];
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    gains[k] = load_gains(problem.gamma, problem.options.gain, columns.start(k));
    offsets[k] = problem.options.centered ? load_floats(problem.beta, 0, columns.start(k)) : Floats{};
  }

  for_each_row(problem.y.rows, fetch, [&](int64_t row, int stage) {
    Floats values[kPacks];
    x.read(row, slot(stage), values);
    const Statistics statistics = centre_row(problem, row, columns, row_sums, values);
    if (row >= problem.y.rows) return;
    columns.template store<kOutBytes>(problem.y, row, [&](int k) {
      return problem.cast.apply(statistics.normalise(values[k], gains[k], offsets[k]), cast_state);
    });
  });
  __syncthreads();  // the cast takes over the first stage
  problem.cast.finish(cast_state, reinterpret_cast<float*>(shared_memory<char>() + Sums::kScratchBytes));
}

/// Whether the call may not have every multiprocessor.
inline bool is_capped(const NormFwdArgs& args, const Launch& launch) {
  return args.options.sm_margin > 0 || launch.sm_cap > 0;
}

inline Tiling tiling_of(const NormFwdArgs& args, const Launch& launch) {
  return {args.y, size_of(args.x.dtype), args.options, launch};
}

template <class Sums>
void launch_forward(const NormFwdArgs& args, const Launch& launch, bool has_statistics = false) {
  begin_fp8_output(args.fp8, args.y.dtype, launch);
  const Tiling tiling = tiling_of(args, launch);
  Forward problem = Forward::of(args, tiling);
  problem.has_statistics = has_statistics;
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    dispatch_size<1, 2, 4>(args.y.dtype, [&](auto out_bytes) {
      constexpr int kBytes = decltype(bytes)::value;
      constexpr int kOutBytes = decltype(out_bytes)::value;
      dispatch_plain<std::max(kBytes, kOutBytes)>(is_plain(args.x) && is_plain(args.y), [&](auto plain) {
        const auto kernel = norm_forward_kernel<kBytes, kOutBytes, plain, Sums>;
        Sums::launch(kernel, Sums::grid(kernel, tiling), launch,
                     CastForward<kOutBytes>{problem, {args.fp8, args.y.dtype}});
      });
    });
  });
}

}  // namespace karat::kernels::norm
