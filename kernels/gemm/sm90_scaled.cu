// The instances of the Hopper pipeline for FP8.
#include "gemm/sm90_multipliers.cuh"

namespace karat::kernels::pipeline {
namespace {

template <int kWidth>
using ColumnScales = Promoted<kWidth, Method::column_scales>;
template <int kWidth>
using ShortRuns = Promoted<kWidth, Method::short_runs>;

}  // namespace

void launch_scaled(const Plan& plan, const Launch& launch) {
  if (plan.method == Method::block_scales) return launch_width<BlockScales, kBlockScaleWidths>(plan, launch);
  if (plan.method == Method::short_runs) return launch_width<ShortRuns, kShortRunWidths>(plan, launch);
  launch_width<ColumnScales, kColumnScaleWidths>(plan, launch);
}

}  // namespace karat::kernels::pipeline
