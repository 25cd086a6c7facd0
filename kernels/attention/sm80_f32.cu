// Attention in f32 on tensor cores, for plain cases with head sizes up to 128.
//
// A block of four warps keeps 64 rows in shared memory, and loads the columns a step at a time. The products
// take three times as long as in tf32, so the other blocks of a multiprocessor hide the loads. The backward
// is the passes `dq` and `dk_dv`. Every sum has one owner and one order, so results repeat bit for bit.
#include "attention/backward.cuh"
#include "attention/f32.h"
#include "attention/forward.cuh"
#include "attention/sm80_f32_tiles.cuh"
#include "attention/staging.cuh"

namespace karat::kernels::attention {
namespace f32 {
namespace {

constexpr int kMostChannels = 128;
constexpr int kColumns = 32;

template <int kChannels, int kResidents>
struct Shared {
  Tile<kRows, kChannels> resident[kResidents];
  Tile<kColumns, kChannels> first, second;
};

struct ForwardParams {
  Problem problem;
  Schedule schedule;
  ForwardResults results;
};

template <int kChannels>
__global__ void __launch_bounds__(kThreads, kChannels == 64 ? 4 : 3)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  auto& shared = *shared_memory<Shared<kChannels, 1>>();
  const Problem& problem = params.problem;
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize);
  for (auto index = static_cast<int>(blockIdx.x); index < params.schedule.jobs;
       index += static_cast<int>(gridDim.x)) {
    const Job job = params.schedule.job<false>(problem, index);
    if (job.steps == 0) continue;
    const WarpScores<DType::f32, kColumns, false, false> scorer(problem, job, warp, problem.scale * kLog2E);
    RunningSoftmax softmax;
    float sums[kChannels / 2] = {};
    shared.resident[0].load(problem.q, job.sequence, job.head, job.band.q, job.first_row, problem.d);
    const int kv_head = job.head / problem.group;
    for (int step = 0, column = job.first_column; step < job.steps; ++step, column += kColumns) {
      shared.first.load(problem.k, job.sequence, kv_head, job.band.kv, column, problem.d);
      shared.second.load(problem.v, job.sequence, kv_head, job.band.kv, column, problem.dvo);
      finish_loads();
      float scores[kColumns / 2];
      find_dots(scores, shared.resident[0], warp, shared.first, problem.d);
      scorer.apply(scores, job.head, column);
      softmax.update(scores, scorer.factor(), 0);
      softmax.rescale(sums);
      add_weighted(sums, scores, shared.second, problem.dvo);
      __syncthreads();  // the next loads overwrite the tiles
    }
    float factors[2];
    finish_softmax(problem, {}, params.results, job, warp, softmax, factors);
    store_o<DType::f32>(problem, {}, params.results, job, warp, sums, factors);
  }
}

struct BackwardParams {
  Problem problem;
  Schedule schedule;
  Strided resident[2], first, second;
  PerQuery per_query;
  Strided from_ds, dv;
};

template <int kChannels, bool kRowsAreKeys>
__global__ void __launch_bounds__(kThreads, kChannels == 64 && !kRowsAreKeys ? 3 : 2)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  auto& shared = *shared_memory<Shared<kChannels, 2>>();
  const Problem& problem = params.problem;
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize);
  for (auto index = static_cast<int>(blockIdx.x); index < params.schedule.jobs;
       index += static_cast<int>(gridDim.x)) {
    const Job job = params.schedule.job<false>(problem, index);
    if (job.steps == 0) continue;
    const WarpScores<DType::f32, kColumns, false, kRowsAreKeys> scorer(problem, job, warp,
                                                                       problem.scale * kLog2E);
    shared.resident[0].load(params.resident[0], job.sequence, job.head, job.band.q, job.first_row, problem.d);
    shared.resident[1].load(params.resident[1], job.sequence, job.head, job.band.q, job.first_row,
                            problem.dvo);
    float ds_sums[kChannels / 2] = {};
    float dv_sums[kChannels / 2] = {};
    const int members = kRowsAreKeys ? problem.group : 1;
    for (int head = job.head * members; head < (job.head + 1) * members; ++head) {
      const int64_t entries = params.per_query.first_of(problem, job.sequence, head);
      const int loaded_head = kRowsAreKeys ? head : head / problem.group;
      for (int step = 0, column = job.first_column; step < job.steps; ++step, column += kColumns) {
        shared.first.load(params.first, job.sequence, loaded_head, job.band.kv, column, problem.d);
        shared.second.load(params.second, job.sequence, loaded_head, job.band.kv, column, problem.dvo);
        finish_loads();
        const auto of_query = [&](const float* numbers, int i) {
          return numbers[entries + scorer.pair_of(i, column).query];
        };
        float p[kColumns / 2], ds[kColumns / 2];
        find_dots(p, shared.resident[0], warp, shared.first, problem.d);
        scorer.apply(p, head, column);
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i)
          p[i] = exp2_flushing(fmaf(p[i], scorer.factor(), of_query(params.per_query.minus_lse, i)));
        if constexpr (kRowsAreKeys) add_weighted(dv_sums, p, shared.second, problem.dvo);
        find_dots(ds, shared.resident[1], warp, shared.second, problem.dvo);
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i) ds[i] = p[i] * (ds[i] + of_query(params.per_query.minus_d, i));
        add_weighted(ds_sums, ds, shared.first, problem.d);
        __syncthreads();  // the next loads overwrite the tiles
      }
    }
    store_gradient<DType::f32>(params.from_ds, job, warp, ds_sums, problem.d, problem.scale);
    if constexpr (kRowsAreKeys) store_gradient<DType::f32>(params.dv, job, warp, dv_sums, problem.dvo, 1);
  }
}

/// Calls `action` with the instance's channels as a constant.
template <class Action>
void with_channels(const Problem& problem, const Action& action) {
  std::max(problem.d, problem.dvo) <= 64 ? action(std::integral_constant<int, 64>{})
                                         : action(std::integral_constant<int, kMostChannels>{});
}

const char* declines(const Attention& attention, std::initializer_list<TensorView> others) {
  const Problem problem = Problem::of(attention);
  if (problem.q.dtype != DType::f32) return "the dtype is not f32";
  if (has_extras(problem)) return kHasExtras;
  if (std::max(problem.d, problem.dvo) > kMostChannels) return "a head size is above 128";
  if (problem.b == 0 || problem.queries.longest == 0 || problem.keys.longest == 0)
    return "there are no queries or no keys";
  if (!Schedule::can_count(problem)) return "there are 2^30 tiles or more";
  const auto is_plain = [](const TensorView& view) { return is_storable(view, DType::f32); };
  const auto [q, k, v] = unpack(attention.inputs, attention);
  return is_plain(q.values) && is_plain(k.values) && is_plain(v.values) &&
                 std::all_of(others.begin(), others.end(), is_plain)
             ? nullptr
             : "a tensor is not f32 with heads of whole, aligned 16-byte words";
}

PerQuery place_per_query(const AttentionBwdArgs& args, Workspace& workspace) {
  const Problem problem = Problem::of(args.attention);
  const PerQuery shape = {.tiling = Tiling::of(problem.queries, problem.b, kRows)};
  const int64_t entries = shape.first_of_tile(problem.h, 0);
  return {.tiling = shape.tiling,
          .minus_lse = workspace.take<float>(entries),
          .minus_d = workspace.take<float>(entries),
          .deltas = take_deltas(args, workspace)};
}

}  // namespace
}  // namespace f32

const char* f32_declines(const AttentionFwdArgs& args) {
  return f32::declines(args.attention, {canonical(args.o, args.attention.format).values});
}

void run_f32(const AttentionFwdArgs& args, const Launch& launch) {
  using namespace f32;
  const Problem problem = Problem::of(args.attention);
  const AttentionOutput o = canonical(args.o, args.attention.format);
  const ForwardParams params = {
      problem, Schedule::of(problem, false, kRows, kColumns),
      ForwardResults::of(problem, {.o = o, .lse = canonical_lse(args.lse, args.attention.format)})};
  begin_output(problem, problem.queries, o, launch);
  with_channels(problem, [&](auto channels) {
    launch_kernel(forward_kernel<channels>,
                  {blocks_for(params.schedule.jobs, launch), kThreads, sizeof(Shared<channels, 1>)}, launch,
                  params);
  });
}

const char* f32_declines(const AttentionBwdArgs& args) {
  const auto [dq, dk, dv] = unpack(args.gradients, args.attention);
  return f32::declines(args.attention,
                       {canonical(args.dout, args.attention.format).values, dq.values, dk.values, dv.values});
}

size_t f32_workspace(const AttentionBwdArgs& args, const Launch& /*launch*/) {
  Workspace workspace(nullptr);
  f32::place_per_query(args, workspace);
  return workspace.bytes();
}

void run_f32(const AttentionBwdArgs& args, const Launch& launch) {
  using namespace f32;
  const AttentionFormat format = args.attention.format;
  const Problem problem = Problem::of(args.attention);
  const TensorView dout_view = canonical(args.dout, format).values;
  const Strided dout = Strided::of(dout_view);
  const auto [dq, dk, dv] = unpack(args.gradients, args.attention);
  Workspace workspace(launch.workspace);
  const PerQuery per_query = place_per_query(args, workspace);
  begin_output(problem, problem.queries, dq, launch);
  begin_output(problem, problem.keys, dk, launch);
  begin_output(problem, problem.keys, dv, launch);
  prepare_queries(problem, per_query, canonical(args.o, format), dout_view, canonical_lse(args.lse, format),
                  1, launch);
  find_dsinks(problem, canonical_lse(args.lse, format), per_query.deltas, args.dsinks, launch);
  const BackwardParams over_queries = {problem,
                                       Schedule::of(problem, false, kRows, kColumns),
                                       {problem.q, dout},
                                       problem.k,
                                       problem.v,
                                       per_query,
                                       Strided::of(dq.values)};
  const BackwardParams over_keys = {problem,
                                    Schedule::of(problem, true, kRows, kColumns),
                                    {problem.k, problem.v},
                                    problem.q,
                                    dout,
                                    per_query,
                                    Strided::of(dk.values),
                                    Strided::of(dv.values)};
  with_channels(problem, [&](auto channels) {
    const auto run = [&](auto kernel, const BackwardParams& params) {
      launch_kernel(kernel, {blocks_for(params.schedule.jobs, launch), kThreads, sizeof(Shared<channels, 2>)},
                    launch, params);
    };
    run(backward_kernel<channels, false>, over_queries);
    run(backward_kernel<channels, true>, over_keys);
  });
}

}  // namespace karat::kernels::attention
