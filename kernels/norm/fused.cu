// The forward norms with any fusion, on aligned rows. A team holds its row in registers, so each tensor is
// read or written once, a quantised result too.
#include "block/quantize_held.cuh"
#include "norm/fusion.cuh"
#include "norm/kernels.h"

namespace karat::kernels::norm {
namespace {

/// Leaves a thread 96 registers.
constexpr int kMostThreads = 640;

struct Problem {
  Fused fused;
  HeldTiling tiling;
  HeldQuantizer quantizer;
  bool is_quantized;
};

__device__ __forceinline__ Statistics centre(const Fused& p, const HeldPacks& packs,
                                             Floats (&t)[kHeldPacks]) {
  const auto team_sum = [](float value) { return team_reduce(value, Sum{}, 0, shared_memory<float>()); };
  const auto moments = [&] {
    float2 sums = {0, 0};
#pragma unroll
    for (const Floats& pack : t) add_moments(pack, sums);
    return sums;
  };
  if (!p.options.centered) return Statistics::of(p, 0, {0, team_sum(moments().y)});
  const float estimate = team_sum(moments().x) * p.inverse_cols;
#pragma unroll
  for (int k = 0; k < kHeldPacks; ++k) subtract(t[k], estimate, packs.inside(k));
  const float2 sums = moments();
  return Statistics::of(p, estimate, {team_sum(sums.x), team_sum(sums.y)});
}

__global__ void __launch_bounds__(kMostThreads, 1)
    fused_norm_kernel(const __grid_constant__ Problem problem) {
  const Fused& p = problem.fused;
  let_next_kernel_start();
  wait_for_previous_kernel();
  auto cast_state = p.start_cast();
  problem.tiling.for_each([&](const HeldPacks& packs) {
    Floats values[kHeldPacks];
    load_input(p, packs, true, values);
    const Output output(p, packs);
    const Statistics statistics = centre(p, packs, values);
    if (threadIdx.x == 0 && packs.inside(0) != 0) statistics.save(p, packs.row());
    output.compute(statistics, values);
    if (problem.is_quantized) {
      problem.quantizer.store(packs, values);
    } else {
      output.store(values, cast_state);
    }
  });
  p.finish_cast(cast_state);
}

}  // namespace

const char* fused_declines(const NormFwdArgs& args) {
  if (args.x.shape[1] > int64_t{kMostThreads} * kHeldPacks * kPackSize)
    return "a row has more than 20480 elements";
  const NormFusion& fusion = args.fusion;
  for (const TensorView* view :
       {&args.x, &args.y, &args.gamma, args.options.centered ? &args.beta : &args.gamma, &fusion.residual,
        &fusion.residual_out, &fusion.gate, &fusion.mod_scale, &fusion.mod_shift}) {
    if (!has_whole_packs(*view)) return "the rows are not whole, aligned packs of 8";
  }
  return args.quantize ? HeldQuantizer::declines(*args.quantize, kMostThreads) : nullptr;
}

void run_fused(const NormFwdArgs& args, const Launch& launch) {
  begin_fp8_output(args.fp8, args.y.dtype, launch);
  const BlockQuantizeArgs quantize = args.quantize.value_or(BlockQuantizeArgs{});
  clear_scale_padding(quantize, launch);
  const Tiling whole(args.x, size_of(args.x.dtype), args.options, launch);
  const HeldTiling tiling(args.x.shape[0], args.x.shape[1],
                          args.quantize ? HeldQuantizer::fewest_threads(quantize) : 1);
  Grid grid = tiling.grid(launch);
  if (args.options.sm_margin > 0) grid.blocks.x = std::min<unsigned>(grid.blocks.x, whole.sms);
  launch_overlapped(
      fused_norm_kernel, grid, launch,
      Problem{Fused::of(args, whole), tiling, HeldQuantizer(quantize), args.quantize.has_value()});
}

}  // namespace karat::kernels::norm
