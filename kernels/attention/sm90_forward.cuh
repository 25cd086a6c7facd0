// The Hopper forward. A job is a tile of queries; keys are the first stream and values the second.
//
// In each step a warpgroup starts Q K^T for this step and P V for the one before, hands the tensor cores on,
// and runs this step's softmax. P stays in registers. sm90_pipeline.cuh has the roles and barriers.
#pragma once

#include <cfloat>

#include "attention/sm90_scores.cuh"
#include "common/overlap.cuh"

namespace karat::kernels::attention {

/// Canonical views with aligned rows. q, k and v are 16-bit; o has their dtype, or is f32.
struct ForwardTensors {
  TensorView q, k, v, o, lse;
  Division division;  ///< o and lse have a head for each part
  Amax p_amax;
  unsigned* counter;
};

struct ForwardParams {
  CUtensorMap q, k, v;
  Work work;
  Strided o, lse;
  Amax p_amax;
  /// Weights are 2^headroom times larger, so that f16 keeps those that e5m2 with its scale would.
  int headroom;
};

template <Shape kShape>
struct ForwardShared {
  Tile<kShape.rows(), kShape.channels> q[kShape.resident_stages][1];
  Tile<kShape.columns, kShape.channels> k[kShape.first_stages], v[kShape.second_stages];
  Control<kShape> control;
};

/// The softmax of a thread's two rows so far. A weight is 2^(score - offset).
struct RunningSoftmax {
  float offsets[2] = {-FLT_MAX, -FLT_MAX};  ///< finite, so that a row with nothing visible makes no NaN
  float totals[2] = {0, 0};                 ///< of this thread's columns only
  float rescales[2];                        ///< what the last update() asks of earlier weights

  /// Turns scores over `factor` into weights.
  template <int kCount>
  __device__ __forceinline__ void update(float (&scores)[kCount], float factor, float headroom) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float highest = fmaxf(scores[2 * h], scores[2 * h + 1]);
#pragma unroll
      for (int i = 4 + 2 * h; i < kCount; i += 4) highest = fmaxf(highest, fmaxf(scores[i], scores[i + 1]));
      highest = fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, 2));
      const float offset = fmaxf(offsets[h], fmaf(highest, factor, -headroom));
      rescales[h] = exp2_flushing(offsets[h] - offset);
      offsets[h] = offset;
      totals[h] *= rescales[h];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = exp2_flushing(fmaf(scores[i], factor, -offsets[i % 4 / 2]));
      totals[i % 4 / 2] += scores[i];
    }
  }

  template <int kCount>
  __device__ __forceinline__ void rescale(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= rescales[i % 4 / 2];
    sm90::pin(sums);
  }
};

template <Shape kShape>
__device__ __forceinline__ void load_forward(const ForwardParams& params, ForwardShared<kShape>& shared) {
  const Problem& problem = params.work.problem;
  auto& control = shared.control;
  Loader<kShape> loader(params.work, control);
  Writer keys(control.first);
  Writer values(control.second);
  // Masking replaces whatever scores Q and K give past the end of a sequence, so only V needs cleaning.
  loader.template for_each_job<false>(shared.q, &params.q, problem.queries, [&](const Job& job) {
    const int kv_head = job.head / problem.group;
#pragma unroll 1
    for (int step = 0; step <= job.steps; ++step) {
      const int column = job.first_column + step * kShape.columns;
      if (step < job.steps) {
        const int stage = keys.acquire();
        loader.template load<false>(shared.k[stage], control.first.full[stage], params.k, problem.keys,
                                    job.sequence, kv_head, job.band.kv, column);
      }
      if (step > 0) {
        const int stage = values.acquire();
        loader.template load<true>(shared.v[stage], control.second.full[stage], params.v, problem.keys,
                                   job.sequence, kv_head, job.band.kv, column - kShape.columns);
      }
    }
  });
}

/// Where one of a warp's rows goes in o and lse.
struct ResultRow {
  int slot, head;
  bool exists;

  __device__ static ResultRow of(const Job& job, const Division& division, int row_in_tile) {
    const int query = job.first_row + division.packing.query_of(row_in_tile);
    return {job.band.q.first_slot + query,
            job.result_head + division.packing.head_of(row_in_tile) * division.parts,
            query < job.band.q.length};
  }
};

/// Writes a warp's lse, and gives each of the thread's rows the factor that takes its sums to `o`.
__device__ __forceinline__ void finish_softmax(const ForwardParams& params, const Job& job, int warp,
                                               const RunningSoftmax& softmax, float (&factors)[2]) {
  const Problem& problem = params.work.problem;
  const float unit = __int_as_float((127 - params.headroom) << 23);
  float highest = 0;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    float total = softmax.totals[h] * unit;
    total += __shfl_xor_sync(kWholeWarp, total, 1);
    total += __shfl_xor_sync(kWholeWarp, total, 2);
    const float peak = total > 0 ? reciprocal_flushing(total) : 0;
    highest = fmaxf(highest, peak);
    factors[h] = peak * unit * problem.dropout.kept_factor * problem.v.scale_inv.get();
    const float lse = softmax.offsets[h] + static_cast<float>(params.headroom) + log2f(total);
    const auto row = ResultRow::of(job, params.work.schedule.division, warp * kWarpRows + row_of(2 * h));
    if (row.exists && lane_index() % 4 == 0) {
      params.lse.at<float>(job.sequence, row.slot, row.head) =
          problem.lse_in_base_2 ? lse : lse * (1 / kLog2E);
    }
  }
  params.p_amax.include(highest);
}

template <DType kDType, Shape kShape>
__device__ __forceinline__ void compute_forward(const ForwardParams& params, ForwardShared<kShape>& shared,
                                                int warp) {
  const Problem& problem = params.work.problem;
  auto& control = shared.control;
  Reader queries(control.resident);
  Reader keys(control.first);
  Reader values(control.second);
  const Turns<kShape> turns(warp / 4);
  const int group_row = warp / 4 * kGroupRows;
  const Division& division = params.work.schedule.division;
  const float dot_factor = problem.dot_scale() * kLog2E;

  for (int count = 0;; ++count) {
    const auto& q = shared.q[queries.wait()][0];
    const Job& job = control.jobs[count % control.kJobs];
    if (job.steps == 0) return;
    const WarpScores<kDType, kShape, false> scorer(problem, job, warp, dot_factor,
                                                   kShape.general ? Packing{} : division.packing);
    int column = job.first_column;
    const int last_column = column + (job.steps - 1) * kShape.columns;
    RunningSoftmax softmax;
    Weights<kDType, kShape.columns> weights;
    float sums[kShape.channels / 2] = {};

    Weights<kDType, kShape.channels> held_q;
    if constexpr (kShape.rows_in_registers) held_q.load(q, warp * kWarpRows);
    const auto start_scores = [&](float (&scores)[kShape.columns / 2], const auto& k) {
      if constexpr (kShape.rows_in_registers) {
        start_dots(scores, held_q, k);
      } else {
        start_dots<kDType>(scores, q, group_row, k);
      }
    };
    const auto weigh = [&](float (&scores)[kShape.columns / 2]) {
      keys.release();
      if (column == (kShape.rows_in_registers ? job.first_column : last_column)) queries.release();
      scorer.apply(scores, job.head, column);
      softmax.update(scores, scorer.factor(), static_cast<float>(params.headroom));
      if constexpr (kShape.general) drop(scores, scorer.kept_bits(job.head, column));
      sm90::pin(scores);
    };

    {
      float scores[kShape.columns / 2];
      start_scores(scores, shared.k[keys.wait()]);
      finish<0>(scores);
      weigh(scores);
      weights.set(scores);
      sm90::pin(sums);
    }
#pragma unroll 1
    while (column != last_column) {
      column += kShape.columns;
      float scores[kShape.columns / 2];
      const auto& k = shared.k[keys.wait()];
      turns.take();
      start_scores(scores, k);
      start_sums(sums, weights, shared.v[values.wait()]);
      turns.pass();
      finish<1>(scores);
      weigh(scores);
      if (kShape.waits_after_softmax) values.stop_hoisting();
      finish<0>(sums);
      values.release();
      weights.set(scores);
      softmax.rescale(sums);
    }
    start_sums(sums, weights, shared.v[values.wait()]);
    float factors[2];
    finish_softmax(params, job, warp, softmax, factors);
    finish<0>(sums);
    values.release();
    const auto target_of = [&](int row_in_warp) {
      const auto row = ResultRow::of(job, division, warp * kWarpRows + row_in_warp);
      return RowTarget{params.o.index(job.sequence, row.slot, row.head), row.exists ? problem.dvo : 0};
    };
    store_rows<kDType>(params.o, target_of, sums, factors);
  }
}

template <DType kDType, class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  constexpr Shape kShape = Config::kShape;
  auto& shared = *shared_memory<ForwardShared<kShape>>();
  let_next_kernel_start();
  shared.control.init(1, 1);
  split_roles<kShape>([&] { load_forward(params, shared); },
                      [&](int warp) { compute_forward<kDType>(params, shared, warp); });
}

template <DType kDType, Shape kShape>
void launch_forward(const Problem& problem, const ForwardTensors& tensors, const Launch& launch) {
  ForwardParams params = {.q = make_token_map(tensors.q, kShape.rows(), tensors.division.packing.heads),
                          .k = make_token_map(tensors.k, kShape.columns),
                          .v = make_token_map(tensors.v, kShape.columns),
                          .o = Strided::of(tensors.o),
                          .lse = Strided::of(tensors.lse),
                          .p_amax = tensors.p_amax,
                          .headroom = is_fp8(problem.q.dtype) ? 14 : 0};
  launch_jobs<kShape, ForwardShared<kShape>>(forward_kernel<kDType, ShapeType<kShape>>, params, problem,
                                             false, tensors.division, tensors.counter, launch);
}

}  // namespace karat::kernels::attention
