// A warp per query, head and run of channels. Each part's weight is its share of the whole softmax's
// denominator.
#include "attention/merge.cuh"

#include <cfloat>
#include <numbers>

#include "attention/schedule.cuh"
#include "common/overlap.cuh"
#include "common/team.cuh"

namespace karat::kernels::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kRunChannels = 4 * kWarpSize;

struct Merge {
  Problem problem;
  Tiling queries;  ///< one to a tile
  Strided part_o, part_lse, o, lse;
  int parts;
};

__device__ __forceinline__ void merge_row(const Merge& merge, int sequence, int slot, int head, int run) {
  const auto lane = static_cast<int>(threadIdx.x);
  const int first_part = head * merge.parts;
  const auto lse_of = [&](int part) { return merge.part_lse.at<float>(sequence, slot, first_part + part); };
  const bool in_base_2 = merge.problem.lse_in_base_2;
  float largest = -FLT_MAX;  // finite, so that a query that sees nothing makes no NaN
  for (int part = lane; part < merge.parts; part += kWarpSize) largest = fmaxf(largest, lse_of(part));
  largest = warp_reduce(largest, Max{});
  const float to_base_2 = in_base_2 ? 1 : std::numbers::log2e_v<float>;
  const auto weight_of = [&](int part) { return exp2f((lse_of(part) - largest) * to_base_2); };
  float total = 0;
  for (int part = lane; part < merge.parts; part += kWarpSize) total += weight_of(part);
  total = warp_reduce(total, Sum{});
  if (lane == 0 && run == 0)
    merge.lse.at<float>(sequence, slot, head) = largest + (in_base_2 ? log2f(total) : logf(total));

  const float inverse = total == 0 ? 0 : 1 / total;
  if (const int channel = run * kRunChannels + 4 * lane; channel < merge.problem.dvo) {
    float4 sums = {};
#pragma unroll 8
    for (int part = 0; part < merge.parts; ++part) {
      const auto four =
          reinterpret_cast<const float4&>(merge.part_o.at<float>(sequence, slot, first_part + part, channel));
      const float weight = weight_of(part) * inverse;
      sums = {fmaf(weight, four.x, sums.x), fmaf(weight, four.y, sums.y), fmaf(weight, four.z, sums.z),
              fmaf(weight, four.w, sums.w)};
    }
    if (merge.o.dtype == DType::f32) {
      reinterpret_cast<float4&>(merge.o.at<float>(sequence, slot, head, channel)) = sums;
    } else {
      reinterpret_cast<uint2&>(merge.o.at<uint16_t>(sequence, slot, head, channel)) = {
          narrow_pair(sums.x, sums.y, merge.o.dtype), narrow_pair(sums.z, sums.w, merge.o.dtype)};
    }
  }
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 8) merge_kernel(const __grid_constant__ Merge merge) {
  wait_for_previous_kernel();
  const Problem& problem = merge.problem;
  const int runs = ceil_div(problem.dvo, kRunChannels);
  for (int64_t job = int64_t{blockIdx.x} * kWarps + threadIdx.y; job < merge.queries.count * problem.h * runs;
       job += int64_t{gridDim.x} * kWarps) {
    const auto [row, run] = divide(job, runs);
    const auto [tile, head] = divide(row, problem.h);
    const auto [sequence, query] = merge.queries.place(problem.queries, static_cast<int>(tile));
    const Tokens tokens = problem.queries.tokens(sequence);
    if (query >= 0 && query < tokens.length)
      merge_row(merge, sequence, tokens.first_slot + query, static_cast<int>(head), static_cast<int>(run));
  }
}

}  // namespace

void merge_parts(const Problem& problem, const Results& parts, const Results& whole, const Launch& launch) {
  const Merge merge = {.problem = problem,
                       .queries = Tiling::of(problem.queries, problem.b, 1),
                       .part_o = Strided::of(parts.o),
                       .part_lse = Strided::of(parts.lse),
                       .o = Strided::of(whole.o),
                       .lse = Strided::of(whole.lse),
                       .parts = static_cast<int>(parts.o.shape[kHead] / problem.h)};
  const unsigned blocks = blocks_for(
      ceil_div(merge.queries.count * problem.h * ceil_div(problem.dvo, kRunChannels), kWarps), launch);
  launch_overlapped(merge_kernel, {blocks, {kWarpSize, kWarps}}, launch, merge);
}

}  // namespace karat::kernels::attention
