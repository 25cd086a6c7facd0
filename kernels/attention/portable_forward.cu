// The portable forward pass: the online softmax over tiles of keys, for any head size and every option.
// P stays in f32, so p_scale goes unused.
#include <numbers>

#include "attention/kernels.h"
#include "attention/portable_tile.cuh"

namespace karat::kernels {
namespace {

using namespace attention;
using namespace attention::portable;

struct Attending {
  Problem problem;
  Output o;
  Strided lse;
  Amax p_amax;
};

/// Over the threads that share a row.
template <class Combine>
__device__ __forceinline__ float across_row(float value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < kAcross; distance *= 2)
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

/// One query's softmax so far. Each thread of the row sums its own columns.
struct Running {
  float max = -INFINITY;
  float sum = 0;

  /// Turns scores into exponentials, and returns the factor that brings earlier ones to the new maximum.
  __device__ __forceinline__ float add(float (&scores)[kCols]) {
    float highest = max;
#pragma unroll
    for (const float score : scores) highest = fmaxf(highest, score);
    highest = across_row(highest, [](float a, float b) { return fmaxf(a, b); });
    const float factor = highest > max ? expf(max - highest) : 1;
    max = highest;
    sum *= factor;
#pragma unroll
    for (float& score : scores) {
      score = score == -INFINITY ? 0 : expf(score - max);
      sum += score;
    }
    return factor;
  }
};

__device__ __forceinline__ void attend(const Attending& forward, const Job& job, Shared& shared) {
  const Problem& problem = forward.problem;
  const Sequence band = problem.sequence(job.sequence);
  const Rows queries = Rows::of(job.sequence, job.head, band.q, job.first_row, band.q.length);
  if (queries.count <= 0) return;
  const Range seen = band.keys_of(Range{queries.first, queries.first + queries.count});
  const float dot_scale = problem.dot_scale();
  Running running[kRows];
  Sums sums;
  for (int first = seen.begin; first < seen.end; first += kTile) {
    const Rows keys = Rows::of(job.sequence, job.head / problem.group, band.kv, first, seen.end);
    Pairs weights;
    multiply(weights, shared, problem.q, queries, problem.k, keys, problem.d);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!queries.reach_warp()) break;
      const int query = queries.first + row_of(r);
#pragma unroll
      for (int c = 0; c < kCols; ++c) {
        weights[r][c] = score_of(problem, band, job.sequence, job.head, query, first + col_of(c),
                                 problem.modifiers.capped(dot_scale * weights[r][c]));
      }
      sums.rescale(r, running[r].add(weights[r]));
#pragma unroll
      for (int c = 0; c < kCols; ++c) {
        if (weights[r][c] != 0)
          weights[r][c] *= problem.dropout.factor(job.sequence, job.head, query, first + col_of(c));
      }
    }
    sums.add(shared, weights, queries, problem.v, keys, job.first_channel, problem.dvo);
  }

  float largest_p = 0;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (!queries.reach_warp()) break;
    const float sum = across_row(running[r].sum, [](float a, float b) { return a + b; });
    const auto [denominator, lse] = Normalizer::of(running[r].max, sum, problem.modifiers.sink(job.head));
    const float reciprocal = 1 / denominator;
    sums.rescale(r, reciprocal);
    largest_p = fmaxf(largest_p, reciprocal);
    if (row_of(r) >= queries.count || col_of(0) != 0 || job.first_channel != 0) continue;
    forward.lse.at<float>(job.sequence, queries.first_slot + row_of(r), job.head) =
        lse * (problem.lse_in_base_2 ? std::numbers::log2e_v<float> : 1);
  }
  forward.p_amax.include(largest_p);
  sums.store(shared, forward.o, problem.v.scale_inv.get(), queries, job.first_channel, problem.dvo);
}

__global__ void __launch_bounds__(kThreads, 1)
    portable_attention_fwd_kernel(const __grid_constant__ Attending forward, int64_t jobs) {
  const Problem& problem = forward.problem;
  for (int64_t job = blockIdx.x; job < jobs; job += gridDim.x)
    attend(forward, Job::of(job, problem.h, problem.queries.longest, problem.dvo), *shared_memory<Shared>());
}

}  // namespace

size_t portable_attention_fwd_workspace(const AttentionFwdArgs& /*args*/, const Launch& /*launch*/) {
  return 0;
}

void run_portable_attention_fwd(const AttentionFwdArgs& args, const Launch& launch) {
  const Problem problem = Problem::of(args.attention);
  const AttentionOutput o = canonical(args.o, args.attention.format);
  const Attending forward = {.problem = problem,
                             .o = Output::of(o),
                             .lse = Strided::of(canonical_lse(args.lse, args.attention.format)),
                             .p_amax = Amax::of(args.p_amax, problem.q.dtype)};
  begin_output(problem, problem.queries, o, launch);
  begin_amax(forward.p_amax, launch);
  const int64_t jobs = Job::count(problem.b, problem.h, problem.queries.longest, problem.dvo);
  launch_kernel(portable_attention_fwd_kernel, grid_for(jobs, launch), launch, forward, jobs);
}

}  // namespace karat::kernels
