// The portable forward norms.
//
//   row       one team has the whole row, and memory is read once.
//   two_pass  a first kernel streams rows of any length for their statistics.
#include "norm/forward.cuh"

#include "norm/kernels.h"
#include "norm/streaming.cuh"

namespace karat::kernels::norm {
namespace {

__global__ void __launch_bounds__(kLargestTeam)
    norm_statistics_kernel(const __grid_constant__ Forward problem) {
  const Matrix& x = problem.x.matrix;
  for_each_streamed_row(x, [&](int64_t row) {
    const auto moments = [&](float centre) {
      float2 sums = {0, 0};
      for_each_streamed_pack(x, row, [&](int64_t first) {
        Floats values = load_floats(x, row, first);
        subtract(values, centre, bits_within(first, 0, x.cols));
        add_moments(values, sums);
      });
      return streamed_sums(sums);
    };
    const float estimate = problem.options.centered ? moments(0).x * problem.inverse_cols : 0;
    const Statistics statistics = Statistics::of(problem, estimate, moments(estimate));
    if (row < x.rows && threadIdx.x == 0) statistics.save(problem, row);
  });
}

}  // namespace

const char* row_declines(const NormFwdArgs& args) {
  return tiling_of(args, {}).segments == 1 ? nullptr : "a row of x takes more than 32 KiB";
}

void run_row(const NormFwdArgs& args, const Launch& launch) { launch_forward<TeamSums>(args, launch); }

void run_two_pass(const NormFwdArgs& args, const Launch& launch) {
  const Tiling tiling = tiling_of(args, launch);
  const Forward problem = Forward::of(args, tiling);
  launch_kernel(norm_statistics_kernel, streaming_grid(problem.x.matrix, tiling), launch, problem);
  launch_forward<TeamSums>(args, launch, /*has_statistics=*/true);
}

}  // namespace karat::kernels::norm
