// A block per head adds up its queries in a fixed order.
#include "attention/dsinks.cuh"

#include <numbers>

#include "attention/schedule.cuh"
#include "common/team.cuh"

namespace karat::kernels::attention {
namespace {

struct SinkSums {
  Problem problem;
  Tiling queries;  ///< one to a tile
  Strided lse, deltas, dsinks;
};

__global__ void __launch_bounds__(kLargestTeam) dsinks_kernel(const __grid_constant__ SinkSums sums) {
  const Problem& problem = sums.problem;
  const float lse_unit = problem.lse_in_base_2 ? std::numbers::ln2_v<float> : 1;
  for (int64_t head = blockIdx.x; head < problem.h; head += gridDim.x) {
    const float sink = problem.modifiers.sink(head);
    float sum = 0;
    for (int64_t tile = threadIdx.x; tile < sums.queries.count && sink > -INFINITY; tile += blockDim.x) {
      const auto [sequence, query] = sums.queries.place(problem.queries, static_cast<int>(tile));
      const Tokens tokens = problem.queries.tokens(sequence);
      if (query < 0 || query >= tokens.length) continue;
      const float lse = lse_unit * sums.lse.at<float>(sequence, tokens.first_slot + query, head);
      sum -= expf(sink - lse) * sums.deltas.at<float>(sequence, tokens.first_slot + query, head);
    }
    sum = team_reduce(sum, Sum{}, 0, shared_memory<float>());
    if (threadIdx.x == 0) sums.dsinks.at<float>(head) = sum;
  }
}

}  // namespace

void find_dsinks(const Problem& problem, const TensorView& lse, const Strided& deltas,
                 const TensorView& dsinks, const Launch& launch) {
  if (!problem.modifiers.sinks.present()) return;
  Tiling queries = Tiling::of(problem.queries, problem.b, 1);
  if (problem.b == 0 || problem.queries.longest == 0) queries.count = 0;
  launch_kernel(dsinks_kernel,
                {blocks_for(problem.h, launch), team_block(std::max<int64_t>(queries.count, kWarpSize), 1),
                 kTeamScratchBytes},
                launch, SinkSums{problem, queries, Strided::of(lse), deltas, Strided::of(dsinks)});
}

}  // namespace karat::kernels::attention
