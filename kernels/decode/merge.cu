// Joins the partial results of each query's ranges of keys, in a fixed order.
//
// A warp takes a run of one head's channels, four to a lane. Where heads are few and ranges many, runs are
// short, and the warp's groups of lanes share out the ranges.
#include "common/held.cuh"
#include "common/overlap.cuh"
#include "common/team.cuh"
#include "decode/attention.cuh"

namespace karat::kernels::decode {
namespace {

constexpr int kWarps = 4, kBlocksPerSm = 8;
constexpr int kBatch = 6;  ///< ranges whose loads are in flight together

struct Merge {
  PagedAttention problem;
  int width_shift;  ///< a group has 2^width_shift lanes
  int64_t runs;
  float unit;
};

/// One lane's channels of a partial result. The default is that of no tokens.
struct Partial {
  Statistics statistics = {kLowestScore, 0};
  float4 sums = {};

  __device__ __forceinline__ void raise_to(float largest) {
    const float decay = fast_exp(statistics.largest - largest);
    statistics = {largest, statistics.sum * decay};
    sums = {sums.x * decay, sums.y * decay, sums.z * decay, sums.w * decay};
  }

  /// Its largest score is at most this one's.
  __device__ __forceinline__ void add(const Partial& other) {
    const float weight = fast_exp(other.statistics.largest - statistics.largest);
    statistics.sum = fmaf(weight, other.statistics.sum, statistics.sum);
    add_scaled(sums, weight, other.sums);
  }
};

/// A lane's part of slot 0, and how far the slots lie apart.
struct Source {
  const Statistics* statistics;
  const float4* sums;
  int64_t heads, fours;
  float unit;
};

/// Every `groups`-th of `count` slots from `first` on.
__device__ __forceinline__ Partial merge_slots(const Source& source, int64_t first, int count, int groups) {
  const Statistics* statistics = source.statistics + first * source.heads;
  const float4* sums = source.sums + first * source.fours;
  Partial total;
#pragma unroll 1
  while (count > 0) {
    Partial batch[kBatch];
#pragma unroll
    for (Partial& each : batch) {
      if (count > 0) each.statistics = *statistics;
      if (count > 0 && source.fours > 0) each.sums = *sums;
      count -= groups;
      statistics += groups * source.heads;
      sums += groups * source.fours;
    }
    float largest = total.statistics.largest;
#pragma unroll
    for (Partial& each : batch) {
      each.statistics.largest *= source.unit;
      largest = fmaxf(largest, each.statistics.largest);
    }
    total.raise_to(largest);
#pragma unroll
    for (const Partial& each : batch) total.add(each);
  }
  return total;
}

__device__ __forceinline__ void merge_groups(Partial& total, int width) {
  float largest = total.statistics.largest;
#pragma unroll 1
  for (int distance = width; distance < kWarpSize; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  total.raise_to(largest);
#pragma unroll 1
  for (int distance = width; distance < kWarpSize; distance *= 2) {
    const auto add = [&](float& sum) { sum += __shfl_xor_sync(kWholeWarp, sum, distance); };
    add(total.statistics.sum);
    add(total.sums.x);
    add(total.sums.y);
    add(total.sums.z);
    add(total.sums.w);
  }
}

__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm)
    merge_kernel(const __grid_constant__ Merge merge) {
  const PagedAttention& problem = merge.problem;
  let_next_kernel_start();
  const int width = 1 << merge.width_shift, group = static_cast<int>(threadIdx.x) >> merge.width_shift;
  for (int64_t job = int64_t{blockIdx.x} * kWarps + threadIdx.y;
       job < problem.rows * problem.heads * merge.runs; job += int64_t{gridDim.x} * kWarps) {
    const auto [line, run] = divide(job, merge.runs);
    const auto [row, head] = divide(line, problem.heads);
    const int64_t p = 4 * (run * width + (threadIdx.x & (width - 1)));
    // What is found before the wait takes no time.
    const Source source = {problem.statistics + held(head),
                           reinterpret_cast<const float4*>(problem.partials) +
                               held((head * problem.partial_pitch() + (p < problem.dvo ? p : 0)) / 4),
                           problem.heads, held(problem.heads * problem.partial_pitch() / 4), merge.unit};
    wait_for_previous_kernel();
    const Ranges ranges = problem.ranges[row];
    if (ranges.first_slot == ranges.end_slot) continue;
    Partial total = merge_slots(source, ranges.first_slot + group,
                                static_cast<int>(ranges.end_slot - ranges.first_slot) - group,
                                kWarpSize >> merge.width_shift);
    if (width < kWarpSize) merge_groups(total, width);
    if (group > 0) continue;
    const float factor = problem.finish(row, head, total.statistics, p == 0);
    if (p < problem.dvo) problem.store_four(row, head, p, total.sums, factor);
  }
}

}  // namespace

void merge_partials(const PagedAttention& problem, int64_t most_ranges, const Launch& launch, float unit) {
  const int64_t resident = int64_t{usable_sms(launch)} * kBlocksPerSm;
  // There is an lse even without channels.
  const auto runs = [&](int shift) {
    return std::max<int64_t>(ceil_div(problem.dvo, int64_t{4} << shift), 1);
  };
  const auto blocks = [&](int shift) { return ceil_div(problem.rows * problem.heads * runs(shift), kWarps); };
  int shift = 5;
  while (shift > 2 && int64_t{kWarpSize >> shift} * kBatch < most_ranges && blocks(shift - 1) <= resident)
    --shift;
  launch_overlapped(merge_kernel,
                    {blocks_for(std::min(blocks(shift), resident), launch), {kWarpSize, kWarps}}, launch,
                    Merge{problem, shift, runs(shift), unit});
}

}  // namespace karat::kernels::decode
