// The portable backward pass, for any head size and every option.
//
// One launch leaves D = dout . o in the workspace. Then dq, dk, dv and dbias each get a launch that
// recomputes P, in which a block owns its part of that gradient: there are no atomic sums. P and dS stay in
// f32, so p_scale and ds_scale go unused.
#include <numbers>

#include "attention/dsinks.cuh"
#include "attention/kernels.h"
#include "attention/portable_tile.cuh"

namespace karat::kernels {
namespace {

using namespace attention;
using namespace attention::portable;

struct Gradients {
  Problem problem;
  Input o, dout;
  Strided lse, delta;
};

enum class Gradient : uint8_t { q, k, v, bias };

/// A warp takes one query at a time.
__global__ void __launch_bounds__(kThreads, 1)
    delta_kernel(const __grid_constant__ Gradients backward, int64_t jobs) {
  const Problem& problem = backward.problem;
  for (int64_t number = blockIdx.x; number < jobs; number += gridDim.x) {
    const Job job = Job::of(number, problem.h, problem.queries.longest, 1);
    const Tokens tokens = problem.queries.tokens(job.sequence);
    const Rows rows = Rows::of(job.sequence, job.head, tokens, job.first_row, tokens.length);
    for (int row = static_cast<int>(threadIdx.x) / kWarpSize; row < rows.count; row += kThreads / kWarpSize) {
      const auto load = [&](const Input& tensor, int p) {
        return tensor.load(tensor.index(job.sequence, rows.first_slot + row, job.head, p));
      };
      float sum = 0;
      for (int p = static_cast<int>(threadIdx.x) % kWarpSize; p < problem.dvo; p += kWarpSize)
        sum = fmaf(load(backward.dout, p), load(backward.o, p), sum);
      for (int distance = 1; distance < std::min(problem.dvo, int{kWarpSize}); distance *= 2)
        sum += __shfl_xor_sync(kWholeWarp, sum, distance);
      if (threadIdx.x % kWarpSize != 0) continue;
      backward.delta.at<float>(job.sequence, rows.first_slot + row, job.head) =
          sum * backward.dout.scale_inv.get() * backward.o.scale_inv.get();
    }
  }
}

/// For one tile, P * M if the gradient is v's and otherwise dS, which for q and k has passed back
/// through the cap; 0 for hidden pairs. Its rows are keys for the gradients of k and v, and queries for the
/// others.
__device__ __forceinline__ void weigh(Pairs& weights, Shared& shared, const Gradients& backward,
                                      Gradient gradient, const Sequence& band, const Rows& rows,
                                      const Rows& cols) {
  const Problem& problem = backward.problem;
  const bool by_query = gradient == Gradient::q || gradient == Gradient::bias;
  multiply(weights, shared, by_query ? problem.q : problem.k, rows, by_query ? problem.k : problem.q, cols,
           problem.d);
  Pairs dp = {};
  if (gradient != Gradient::v) {
    multiply(dp, shared, by_query ? backward.dout : problem.v, rows, by_query ? problem.v : backward.dout,
             cols, problem.dvo);
  }
  const int head = by_query ? rows.head : cols.head;
  const float dot_scale = problem.dot_scale();
  const float dp_scale = backward.dout.scale_inv.get() * problem.v.scale_inv.get();
  const float lse_unit = problem.lse_in_base_2 ? std::numbers::ln2_v<float> : 1;
#pragma unroll
  for (int pair = 0; pair < kRows * kCols; ++pair) {
    const int row = rows.first + row_of(pair / kCols);
    const int col = cols.first + col_of(pair % kCols);
    const int query = by_query ? row : col;
    const int key = by_query ? col : row;
    float& weight = weights[pair / kCols][pair % kCols];
    const float capped = problem.modifiers.capped(dot_scale * weight);
    const float score = score_of(problem, band, rows.sequence, head, query, key, capped);
    weight = 0;
    if (score == -INFINITY) continue;
    const int slot = band.q.first_slot + query;
    const float p = expf(score - lse_unit * backward.lse.at<float>(rows.sequence, slot, head));
    const float m = problem.dropout.factor(rows.sequence, head, query, key);
    weight = gradient == Gradient::v ? p * m
                                     : p * (m * (dp_scale * dp[pair / kCols][pair % kCols]) -
                                            backward.delta.at<float>(rows.sequence, slot, head));
    if (gradient == Gradient::q || gradient == Gradient::k) weight *= problem.modifiers.cap_slope(capped);
  }
}

__device__ __forceinline__ void sum_gradient(const Gradients& backward, Gradient gradient,
                                             const Output& output, const Amax& ds_amax, const Job& job,
                                             int width, Shared& shared) {
  const Problem& problem = backward.problem;
  const bool by_query = gradient == Gradient::q;
  const Sequence band = problem.sequence(job.sequence);
  const Sequence own = by_query ? band : band.transposed();
  const Rows rows = Rows::of(job.sequence, job.head, own.q, job.first_row, own.q.length);
  if (rows.count <= 0) return;
  const Range seen = own.keys_of(Range{rows.first, rows.first + rows.count});
  const Input& summed = by_query ? problem.k : gradient == Gradient::k ? problem.q : backward.dout;
  const int first_head = by_query ? job.head / problem.group : job.head * problem.group;
  Sums sums;
  float largest = 0;
  for (int head = first_head; head < first_head + (by_query ? 1 : problem.group); ++head) {
    for (int first = seen.begin; first < seen.end; first += kTile) {
      const Rows cols = Rows::of(job.sequence, head, own.kv, first, seen.end);
      Pairs weights;
      weigh(weights, shared, backward, gradient, band, rows, cols);
#pragma unroll
      for (int pair = 0; pair < kRows * kCols; ++pair)
        largest = fmaxf(largest, fabsf(weights[pair / kCols][pair % kCols]));
      sums.add(shared, weights, rows, summed, cols, job.first_channel, width);
    }
  }
  if (by_query) ds_amax.include(largest * problem.scale);
  const float scale = gradient == Gradient::v ? 1 : problem.scale;
  sums.store(shared, output, scale * summed.scale_inv.get(), rows, job.first_channel, width);
}

struct GradientJobs {
  Gradient gradient;
  Output output;
  int heads, longest, width;
  int64_t count;
};

__global__ void __launch_bounds__(kThreads, 1)
    gradient_kernel(const __grid_constant__ Gradients backward, const __grid_constant__ GradientJobs jobs,
                    Amax ds_amax) {
  for (int64_t number = blockIdx.x; number < jobs.count; number += gridDim.x) {
    sum_gradient(backward, jobs.gradient, jobs.output, ds_amax,
                 Job::of(number, jobs.heads, jobs.longest, jobs.width), jobs.width, *shared_memory<Shared>());
  }
}

struct BiasJobs {
  Strided dbias;
  int sequences, heads, queries, keys;  ///< its shape
  int64_t count;
};

/// A block sums one tile of dbias over the sequences and heads that share it.
__global__ void __launch_bounds__(kThreads, 1)
    dbias_kernel(const __grid_constant__ Gradients backward, const __grid_constant__ BiasJobs jobs) {
  const Problem& problem = backward.problem;
  for (int64_t number = blockIdx.x; number < jobs.count; number += gridDim.x) {
    const auto [rest, key_tile] = divide(number, ceil_div(jobs.keys, kTile));
    const Job job = Job::of(rest, jobs.heads, jobs.queries, 1);
    const int first_key = static_cast<int>(key_tile) * kTile;
    Pairs sums = {};
    for (int sequence = job.sequence; sequence < problem.b; sequence += jobs.sequences) {
      const Sequence band = problem.sequence(sequence);
      const Range seen = band.keys_of(Range{job.first_row, job.first_row + kTile});
      if (seen.empty() || seen.end <= first_key || seen.begin >= first_key + kTile) continue;
      for (int head = job.head; head < problem.h; head += jobs.heads) {
        Pairs ds;
        weigh(ds, *shared_memory<Shared>(), backward, Gradient::bias, band,
              Rows::of(sequence, head, band.q, job.first_row, band.q.length),
              Rows::of(sequence, head / problem.group, band.kv, first_key, seen.end));
#pragma unroll
        for (int pair = 0; pair < kRows * kCols; ++pair)
          sums[pair / kCols][pair % kCols] += ds[pair / kCols][pair % kCols];
      }
    }
#pragma unroll
    for (int pair = 0; pair < kRows * kCols; ++pair) {
      const int query = job.first_row + row_of(pair / kCols);
      const int key = first_key + col_of(pair % kCols);
      if (query >= jobs.queries || key >= jobs.keys) continue;
      store_float(jobs.dbias.data, jobs.dbias.index(job.sequence, job.head, query, key), jobs.dbias.dtype,
                  problem.bias_scale * sums[pair / kCols][pair % kCols]);
    }
  }
}

void launch_dbias(const Gradients& backward, const TensorView& dbias, const Launch& launch) {
  const auto extent = [&](int axis) { return static_cast<int>(dbias.shape[axis]); };
  const BiasJobs jobs = {
      Strided::of(dbias), extent(0),
      extent(1),          extent(2),
      extent(3),          Job::count(extent(0), extent(1), extent(2), 1) * ceil_div(extent(3), kTile)};
  launch_kernel(dbias_kernel, grid_for(jobs.count, launch), launch, backward, jobs);
}

}  // namespace

size_t portable_attention_bwd_workspace(const AttentionBwdArgs& args, const Launch& /*launch*/) {
  return args.lse.size() * sizeof(float);
}

void run_portable_attention_bwd(const AttentionBwdArgs& args, const Launch& launch) {
  const AttentionFormat format = args.attention.format;
  const Problem problem = Problem::of(args.attention);
  const TensorView lse = canonical_lse(args.lse, format);
  const Gradients backward = {.problem = problem,
                              .o = Input::of(canonical(args.o, format)),
                              .dout = Input::of(canonical(args.dout, format)),
                              .lse = Strided::of(lse),
                              .delta = deltas_in(launch.workspace, lse)};
  const auto [dq, dk, dv] = unpack(args.gradients, args.attention);
  const Amax ds_amax = Amax::of(args.ds_amax, problem.q.dtype);
  begin_output(problem, problem.queries, dq, launch);
  begin_output(problem, problem.keys, dk, launch);
  begin_output(problem, problem.keys, dv, launch);
  begin_amax(ds_amax, launch);

  const int64_t query_tiles = Job::count(problem.b, problem.h, problem.queries.longest, 1);
  launch_kernel(delta_kernel, {grid_for(query_tiles, launch).blocks, kThreads}, launch, backward,
                query_tiles);
  find_dsinks(problem, lse, backward.delta, args.dsinks, launch);
  const auto launch_gradient = [&](Gradient gradient, const AttentionOutput& output, const Side& side) {
    const auto heads = static_cast<int>(output.values.shape[kHead]);
    const auto width = static_cast<int>(output.values.shape[kChannel]);
    const GradientJobs jobs = {gradient, Output::of(output),
                               heads,    side.longest,
                               width,    Job::count(problem.b, heads, side.longest, width)};
    launch_kernel(gradient_kernel, grid_for(jobs.count, launch), launch, backward, jobs, ds_amax);
  };
  launch_gradient(Gradient::q, dq, problem.queries);
  launch_gradient(Gradient::k, dk, problem.keys);
  launch_gradient(Gradient::v, dv, problem.keys);
  if (args.attention.bias_type != AttentionBias::none) launch_dbias(backward, args.dbias, launch);
}

}  // namespace karat::kernels
