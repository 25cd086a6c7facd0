// The Hopper backward. One kernel makes every pass, with queries and keys changing places:
//
//   pass             resident rows   streams   products in a step
//   dq               Q, dO           K, V      S, dP, dQ += dS K
//   dk, dv, dk_dv    K, V            Q, dO     S^T, dP^T, dK += dS^T Q, dV += P^T dO (those that it needs)
//   all              K, V            Q, dO     the same, and dS K, which is added to dQ in global memory
//
// P and dS stay in registers, and so do the sums until the job ends. Only `all` depends on the order of
// blocks. Each query's lse and D come prepared, and travel with Q where that is a stream. sm90_pipeline.cuh
// has the roles and barriers.
#pragma once

#include "attention/backward.cuh"
#include "attention/dbias_blocks.cuh"
#include "attention/sm90_bias.cuh"

namespace karat::kernels::attention {

struct BackwardParams {
  CUtensorMap resident[2], first, second;
  BiasMap bias;
  Work work;
  PerQuery per_query;
  BackwardResults results;
  int members;  ///< the query heads of a job over keys
};

/// Whether parts of dS K go through shared memory to the copy engine, or from registers to atomics. On an
/// H100 at length 4096, the first is 3% faster at 64 channels, and the second 3% faster at 128.
constexpr bool stages_dq(const Shape& shape) { return shape.channels == 64; }

/// Of PerQuery::dq_sums.
constexpr int dq_channels(const Shape& shape) {
  return ceil_div(shape.channels, kBoxChannels) * kBoxChannels;
}

template <Shape kShape, bool kUsed>
struct DqBuffers {};

template <Shape kShape>
struct DqBuffers<kShape, true> {
  static_assert(kShape.columns * dq_channels(kShape) == DqPart::kPerTile * DqPart::kFloats);
  static_assert(kShape.takes_turns && kShape.consumers == 2, "the turns guard `ds`");
  Tile<kShape.rows(), kShape.columns> ds;
  float4 parts[DqPart::kPerTile][stages_dq(kShape) ? DqPart::kFloats / 4 : 1];
};

template <Shape kShape, Pass kPass>
struct BackwardShared : DqBuffers<kShape, kPass == Pass::all>, BiasStages<kShape, rows_are_keys(kPass)> {
  static constexpr int kResidents = needs_ds(kPass) ? 2 : 1;
  struct Queries {
    alignas(16) float minus_lse[kShape.columns], minus_d[kShape.columns];
  };

  Tile<kShape.rows(), kShape.channels> resident[kShape.resident_stages][kResidents];
  Tile<kShape.columns, kShape.channels> first[kShape.first_stages];
  Tile<kShape.columns, kShape.value_channels> second[kShape.second_stages];
  Queries queries[rows_are_keys(kPass) ? kShape.first_stages : 1];
  Control<kShape> control;
};

template <Shape kShape, Pass kPass>
__device__ __forceinline__ void load_backward(const BackwardParams& params,
                                              BackwardShared<kShape, kPass>& shared) {
  constexpr bool kRowsAreKeys = rows_are_keys(kPass);
  const Problem& problem = params.work.problem;
  const Side& rows = kRowsAreKeys ? problem.keys : problem.queries;
  const Side& columns = kRowsAreKeys ? problem.queries : problem.keys;
  auto& control = shared.control;
  Loader<kShape> loader(params.work, control);
  Writer first(control.first);
  Writer second(control.second);
  // Rows past the end of a sequence spoil only their own results, unless dS K sums over them.
  loader.template for_each_job<kPass == Pass::all>(
      shared.resident, params.resident, rows, [&](const Job& job) {
#pragma unroll 1
        for (int member = 0; member < (kRowsAreKeys ? params.members : 1); ++member) {
          const int head =
              kRowsAreKeys ? job.result_head * params.members + member : job.head / problem.group;
          const int64_t entries = kRowsAreKeys ? params.per_query.first_of(problem, job.sequence, head) : 0;
#pragma unroll 1
          for (int step = 0; step < job.steps; ++step) {
            const int column = job.first_column + step * kShape.columns;
            int stage = first.acquire();
            Barrier& full = control.first.full[stage];
            if (kRowsAreKeys && lane_index() == 0) {
              auto& queries = shared.queries[stage];
              full.arrive_expecting(sizeof queries);
              sm90::load_bytes(queries.minus_lse, params.per_query.minus_lse + entries + column,
                               sizeof queries.minus_lse, full);
              sm90::load_bytes(queries.minus_d, params.per_query.minus_d + entries + column,
                               sizeof queries.minus_d, full);
            }
            loader.template load<true>(shared.first[stage], full, params.first, columns, job.sequence, head,
                                       job.band.kv, column);
            if constexpr (kShape.general)
              shared.bias[stage].load(params.bias, job, kRowsAreKeys ? head : job.head, column, full);
            stage = second.acquire();
            loader.template load<true>(shared.second[stage], control.second.full[stage], params.second,
                                       columns, job.sequence, head, job.band.kv, column);
          }
        }
      });
}

/// Starts one group of wgmmas: a warpgroup's part of dS K, from dS^T and K in shared memory.
template <DType kDType, int kKeys, int kQueries, int kChannels>
__device__ __forceinline__ void start_dq_part(float (&part)[DqPart::kFloats / kWarpSize],
                                              const Tile<kKeys, kQueries>& ds,
                                              const Tile<kKeys, kChannels>& k, int warp) {
  const DqPart place(warp, kChannels);
  sm90::wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < kKeys / 16; ++slice) {
    sm90::wgmma<kDType, Major::mn, Major::mn>(part, ds.over_rows(slice, place.query_box),
                                              k.over_rows(slice, place.channel_box), slice);
  }
  sm90::wgmma_commit();
}

/// Adds a warp's part of dS K to global memory, through `buffer` if kStaged.
template <bool kStaged, int kCount>
__device__ __forceinline__ void add_dq_part(float* target, float4* buffer, const float (&part)[kCount]) {
  if constexpr (kStaged) {
    if (lane_index() == 0) sm90::wait_for_store_reads<0>();
    __syncwarp();
  }
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const int index = i / 4 * kWarpSize + lane_index();
    const float4 four = {part[i], part[i + 1], part[i + 2], part[i + 3]};
    if constexpr (kStaged) {
      buffer[index] = four;
    } else {
      atomicAdd(reinterpret_cast<float4*>(target) + index, four);
    }
  }
  if constexpr (kStaged) {
    sm90::fence_for_async_reads();
    __syncwarp();
    if (lane_index() != 0) return;
    sm90::add_floats(target, buffer, DqPart::kFloats * sizeof(float));
    sm90::commit_stores();
  }
}

/// Adds a warp's dS^T to DbiasBlocks.
template <int kCount>
__device__ __forceinline__ void add_to_blocks(const Problem& problem, const Strided& blocks, const Job& job,
                                              int warp, int head, int column, const float (&ds)[kCount]) {
  const int first_key = job.first_row + unhoisted(warp) * kWarpRows;
  if (first_key >= problem.keys.longest) return;
  float* first = &blocks.at<float>(job.sequence, head, first_key / DbiasBlocks::kKeys) +
                 int64_t{column} * DbiasBlocks::kKeys;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    if (2 * i >= problem.queries.longest - column) return;
    atomicAdd(reinterpret_cast<float4*>(first) + i / 4 * kWarpSize + lane_index(),
              {ds[i], ds[i + 1], ds[i + 2], ds[i + 3]});
  }
}

template <DType kDType, Shape kShape, Pass kPass>
__device__ __forceinline__ void compute_backward(const BackwardParams& params,
                                                 BackwardShared<kShape, kPass>& shared, int warp) {
  constexpr bool kRowsAreKeys = rows_are_keys(kPass);
  constexpr bool kDs = needs_ds(kPass);
  constexpr bool kDv = makes_dv(kPass);
  constexpr int kCount = kShape.columns / 2;
  constexpr int kFewestTerms = kShape.general && kPass != Pass::all ? 4 : 2;  // of a cap's polynomial
  const Problem& problem = params.work.problem;
  auto& control = shared.control;
  Reader residents(control.resident);
  Reader firsts(control.first);
  Reader seconds(control.second);
  const Turns<kShape> turns(warp / 4);
  const int group_row = warp / 4 * kGroupRows;

  for (int count = 0;; ++count) {
    const auto& resident = shared.resident[residents.wait()];
    const Job& job = control.jobs[count % control.kJobs];
    const int steps = uniform(job.steps);
    if (steps == 0) break;
    const int first_column = uniform(job.first_column);
    const int first_head = uniform(job.result_head) * (kRowsAreKeys ? params.members : 1);
    WarpScores<kDType, kShape.columns, kShape.general, kRowsAreKeys, kShape.modifies> scorer(
        problem, job, warp, problem.scale * kLog2E);
    scorer.make_uniform();
    QueryNumbers<kRowsAreKeys> minus_lse, minus_d;
    if constexpr (!kRowsAreKeys) {
      const int64_t entries = params.per_query.first_of(problem, job.sequence, job.head);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int row = std::min(job.first_row + warp * kWarpRows + row_of(2 * h), job.band.q.length - 1);
        minus_lse.of_rows[h] = params.per_query.minus_lse[entries + row];
        minus_d.of_rows[h] = params.per_query.minus_d[entries + row];
      }
    }
    float ds_sums[kShape.channels / 2] = {};
    float dv_sums[kShape.value_channels / 2] = {};
    if constexpr (kDs) sm90::pin(ds_sums);
    if constexpr (kDv) sm90::pin(dv_sums);

    const int members = kRowsAreKeys ? params.members : 1;
#pragma unroll 1
    for (int head = first_head; head < first_head + members; ++head) {
      const int64_t entries =
          kPass == Pass::all ? uniform(params.per_query.first_of(problem, job.sequence, head)) : 0;
      const int end = first_column + steps * kShape.columns;
#pragma unroll 1
      for (int column = first_column; column < end; column += kShape.columns) {
        typename decltype(scorer)::Bits kept = 0;
        if constexpr (kShape.general) kept = scorer.kept_bits(head, column);
        float p[kCount], ds[kCount];
        const int stage = firsts.wait();
        const auto& first = shared.first[stage];
        const auto& queries = shared.queries[kRowsAreKeys ? stage : 0];
        turns.take();
        start_dots<kDType>(p, resident[0], group_row, first);
        const auto& second = shared.second[seconds.wait()];
        if constexpr (kDs) start_dots<kDType>(ds, resident[1], group_row, second);
        turns.pass();

        const auto wait_for_dp = [&] {
          finish<0>(ds);
          if constexpr (!kDv) seconds.release();
          if (kShape.general && problem.dropout.active) drop(ds, kept);
        };
        const float dp_factor =
            kShape.general ? problem.dropout.kept_factor * early_scale(problem) : problem.scale;
        finish<kDs ? 1 : 0>(p);
        if (kDs && scorer.caps()) {
          // No registers are left for the cap's derivative, so it joins dP before the scores become P.
          scorer.template cap<kFewestTerms>(p, column);
          sm90::pin(p);
          wait_for_dp();
          dp_to_ds(ds, [&](int i) { return Tanh::slope(p[i]); }, dp_factor, minus_d, queries.minus_d);
          scorer.apply_with(p, column, [&] {  // with a cap there is no bias
            if (scorer.has_slopes()) scorer.alibi(head).add(p, column);
          });
          scores_to_p(p, scorer.factor(), minus_lse, queries.minus_lse);
#pragma unroll
          for (int i = 0; i < kCount; ++i) ds[i] *= p[i];
        } else {
          if (!kDs && scorer.caps()) scorer.template cap<kFewestTerms>(p, column);
          if constexpr (kShape.general) {
            shared.bias[stage].apply(scorer, p, params.bias, unhoisted(warp), head, column);
          } else {
            scorer.apply(p, head, column);
          }
          scores_to_p(p, scorer.factor(), minus_lse, queries.minus_lse);
          sm90::pin(p);
          if constexpr (kDs) {
            seconds.stop_hoisting();
            wait_for_dp();
            dp_to_ds(ds, [&](int i) { return p[i]; }, dp_factor, minus_d, queries.minus_d);
          }
        }

        Weights<kDType, kShape.columns> p_weights, ds_weights;
        if constexpr (kDs && !kShape.general) ds_weights.set(ds);
        if constexpr (kDv) {
          if (kShape.general && problem.dropout.active) drop(p, kept);
          p_weights.set(p);
        }
        if constexpr (kDs && kShape.general) {
          if (scorer.has_bias()) {
            if constexpr (kPass == Pass::dq) {
              add_to_dbias(params.results, job, scorer, column, p, ds, head);
            } else if constexpr (kPass == Pass::all) {
              if (params.results.shares_dbias) {
                add_to_blocks(problem, params.results.dbias, job, warp, head, column, ds);
              } else {
                shared.bias[stage].template keep_gradient<kDType>(ds, unhoisted(warp));
              }
            }
#pragma unroll
            for (float& value : ds) value *= late_scale(problem);
          }
          ds_weights.set(ds);
        }

        turns.take();
        if constexpr (kDv) start_sums(dv_sums, p_weights, second);
        if constexpr (kPass == Pass::all) {
          // Holding the turn shows that the other warpgroup has finished with the last step's dS, and the
          // next turn that it has written its half of this one.
          ds_weights.store(shared.ds, warp * kWarpRows);
          sm90::fence_for_async_reads();
          turns.pass();
          float part[DqPart::kFloats / kWarpSize];
          turns.take();
          start_dq_part<kDType>(part, shared.ds, resident[0], warp);
          start_sums(ds_sums, ds_weights, first);
          turns.pass();
          if constexpr (kShape.general) {
            if (scorer.has_bias() && !params.results.shares_dbias)
              shared.bias[stage].store_gradient(problem, params.results.dbias, job, warp, head, column);
          }
          finish<1>(part);
          seconds.release();
          float* target =
              params.per_query.dq_sums + (entries + column) * dq_channels(kShape) + warp * DqPart::kFloats;
          add_dq_part<stages_dq(kShape)>(target, shared.parts[warp], part);
        } else {
          if constexpr (kDs) start_sums(ds_sums, ds_weights, first);
          turns.pass();
        }
        if constexpr (kDs) finish<0>(ds_sums);
        if constexpr (kDv) finish<0>(dv_sums);
        if constexpr (kDv && kPass != Pass::all) seconds.release();
        firsts.release();
      }
    }
    residents.release();

    if constexpr (kDs) store_gradient<kDType>(params.results.from_ds, job, warp, ds_sums, problem.d, 1);
    if constexpr (kDv)
      store_gradient<kDType>(params.results.dv, job, warp, dv_sums, problem.dvo,
                             kShape.general ? problem.dropout.kept_factor : 1);
  }
  // Shared memory has to outlast the additions that read it.
  if (kPass == Pass::all && lane_index() == 0) sm90::wait_for_store_reads<0>();
}

template <DType kDType, class Config, Pass kPass>
__global__ void __launch_bounds__(Config::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  constexpr Shape kShape = Config::kShape;
  auto& shared = *shared_memory<BackwardShared<kShape, kPass>>();
  shared.control.init(shared.kResidents, 1 + (rows_are_keys(kPass) ? 1 : 0) + (kShape.general ? 1 : 0));
  split_roles<kShape>([&] { load_backward(params, shared); },
                      [&](int warp) { compute_backward<kDType>(params, shared, warp); });
}

template <DType kDType, Shape kShape, Pass kPass>
void launch_pass(const Problem& problem, const BackwardTensors& tensors, const Launch& launch) {
  constexpr bool kKeys = rows_are_keys(kPass);
  BackwardParams params = {.resident = {make_token_map(kKeys ? tensors.k : tensors.q, kShape.rows()),
                                        make_token_map(kKeys ? tensors.v : tensors.dout, kShape.rows())},
                           .first = make_token_map(kKeys ? tensors.q : tensors.k, kShape.columns),
                           .second = make_token_map(kKeys ? tensors.dout : tensors.v, kShape.columns),
                           .bias = BiasMap::of(tensors.bias, BiasTile<kShape, kKeys>::kQueries),
                           .per_query = tensors.per_query,
                           .results = BackwardResults::of(tensors, kPass),
                           .members = problem.group / tensors.division.parts};
  launch_jobs<kShape, BackwardShared<kShape, kPass>>(
      backward_kernel<kDType, ShapeType<kShape>, kPass>, params, problem, kKeys,
      kKeys ? tensors.division : Division{}, tensors.counter, launch);
}

}  // namespace karat::kernels::attention
