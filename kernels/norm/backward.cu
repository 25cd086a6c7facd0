// The portable backward norms.
//
//   row       one team has the whole row, and memory is read once.
//   two_pass  a first kernel streams rows of any length for their two means.
#include "norm/backward.cuh"

#include "norm/kernels.h"
#include "norm/streaming.cuh"

namespace karat::kernels::norm {
namespace {

__global__ void __launch_bounds__(kLargestTeam) norm_means_kernel(const __grid_constant__ Backward problem) {
  for_each_streamed_row(problem.dx, [&](int64_t row) {
    const Saved saved = Saved::of(problem, row);
    float2 sums = {0, 0};
    for_each_streamed_pack(problem.dx, row, [&](int64_t first) {
      Floats t = load_gains(problem.gamma, problem.options.gain, first);
      const Floats dy = load_floats(problem.dy.matrix, row, first);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) t[i] *= dy[i];
      const Floats x = load_floats(problem.x.matrix, row, first);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums = {sums.x + t[i], sums.y + t[i] * saved.normalise(x[i])};
    });
    sums = streamed_sums(sums);
    if (row < problem.dx.rows && threadIdx.x == 0) problem.means[row] = problem.means_of(sums);
  });
}

}  // namespace

const char* row_declines(const NormBwdArgs& args) {
  return tiling_of(args, {}).segments == 1 ? nullptr : "a row has more than 8192 columns, or 4096 with f32";
}

size_t partials_bytes(const NormBwdArgs& args, const Launch& launch) {
  const int64_t ragged_groups =
      args.x.shape[1] >= kPackSize ? ragged_tiling_of(args, launch).most_groups() : 0;
  return 2 * sizeof(float) * std::max(tiling_of(args, launch).most_groups(), ragged_groups) * args.x.shape[1];
}

size_t two_pass_bytes(const NormBwdArgs& args, const Launch& launch) {
  return partials_bytes(args, launch) + sizeof(float2) * args.x.shape[0];
}

void run_row(const NormBwdArgs& args, const Launch& launch) { launch_backward<TeamSums>(args, launch); }

void run_two_pass(const NormBwdArgs& args, const Launch& launch) {
  const Tiling tiling = tiling_of(args, launch);
  Backward problem = Backward::of(args, tiling, launch);
  problem.means =
      reinterpret_cast<float2*>(static_cast<char*>(launch.workspace) + partials_bytes(args, launch));
  launch_kernel(norm_means_kernel, streaming_grid(problem.dx, tiling), launch, problem);
  launch_backward<TeamSums>(args, launch, problem.means);
}

}  // namespace karat::kernels::norm
