// The forward norms with any fusion, on aligned rows. A team holds its row in registers, so each tensor is
// read or written once, a quantised result too.
#include "block/quantize_held.cuh"
#include "norm/fusion.cuh"
#include "norm/kernels.h"

namespace karat::kernels::norm {
namespace {

constexpr int kMostThreads = kBlockThreads;
/// On a multiprocessor, with 80 registers each.
constexpr int kResidentThreads = 768;

struct Problem {
  Fused fused;
  HeldTiling tiling;
  HeldQuantizer quantizer;
  bool is_quantized;
  int rows_ahead;  ///< a block of one team starts moving the row of x that far on to L2, unless it is 0
};

/// Hopper moves a whole 16-bit row with one instruction.
__device__ __forceinline__ void prefetch_row([[maybe_unused]] const Matrix& matrix,
                                             [[maybe_unused]] int64_t row) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if (row >= matrix.rows) return;
  const unsigned bytes = static_cast<unsigned>(matrix.cols) * 2;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(matrix.row(row).start), "r"(bytes));
#endif
}

/// Finds the statistics as centre_row does, and turns `t` into deviations from their estimate.
template <class Packs>
__device__ __forceinline__ Statistics centre(const Fused& p, const Packs& packs, Floats (&t)[kHeldPacks]) {
  TeamSums row_sums;
  const auto moments = [&] {
    float2 sums = {0, 0};
#pragma unroll
    for (const Floats& pack : t) add_moments(pack, sums);
    return sums;
  };
  if (!p.options.centered) return Statistics::of(p, 0, {0, row_sums.add<1>({moments().y, 0}).x});
  const float2 sums = row_sums.add<2>(moments());
  const float mean = sums.x * p.inverse_cols;
  const bool zero_will_do = 4 * mean * sums.x <= sums.y && sums.y < INFINITY;
  if (!TeamSums::any_team(!zero_will_do)) return Statistics::of(p, 0, sums);
  const float estimate = zero_will_do ? 0 : mean;
#pragma unroll
  for (int k = 0; k < kHeldPacks; ++k) subtract(t[k], estimate, packs.inside(k));
  return Statistics::of(p, estimate, row_sums.add<2>(moments()));
}

/// Choosing each dtype at run time doubles the instructions, and takes more registers.
template <DType kDType>
__global__ void __launch_bounds__(kDType == kMixedDTypes ? 640 : kResidentThreads, 1)
    fused_norm_kernel(const __grid_constant__ Problem problem) {
  const Fused& p = problem.fused;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (kDType != kMixedDTypes && problem.rows_ahead > 0 && threadIdx.x == 0)
    prefetch_row(p.x.matrix, blockIdx.y + problem.rows_ahead);
  auto* scratch = reinterpret_cast<float*>(shared_memory<char>() + TeamSums::kScratchBytes);
  auto cast_state = p.start_cast();
  problem.tiling.for_each<kDType, false>([&](const HeldPacks<kDType>& packs) {
    Floats values[kHeldPacks];
    load_input(p, packs, true, values);
    const Output output(p, packs);
    const Statistics statistics = centre(p, packs, values);
    if (threadIdx.x == 0 && packs.inside(0) != 0) statistics.save(p, packs.row());
    output.compute(statistics, values);
    if (problem.is_quantized) {
      problem.quantizer.store(packs, values, scratch);
    } else {
      output.store(values, cast_state);
    }
  });
  p.finish_cast(cast_state, scratch);
}

/// The 16-bit dtype that all the float matrices have, if there is one.
DType common_dtype(const NormFwdArgs& args) {
  const auto fits = [&](const TensorView& view) {
    return !view.present() || view.dtype == args.x.dtype || size_of(view.dtype) == 1;
  };
  return args.x.dtype != DType::f32 && fits(args.gamma) && fits(args.y) && fits(args.fusion.residual)
             ? args.x.dtype
             : kMixedDTypes;
}

}  // namespace

const char* fused_declines(const NormFwdArgs& args) {
  if (args.x.shape[1] > int64_t{kMostThreads} * kHeldPacks * kPackSize)
    return "a row has more than 16384 elements";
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
  Grid grid = tiling.grid(launch, TeamSums::kScratchBytes + kTeamScratchBytes);
  if (args.options.sm_margin > 0) grid.blocks.y = std::min<unsigned>(grid.blocks.y, whole.sms);
  // With fewer than four rows on a multiprocessor, too few are being loaded at any time.
  const auto resident_rows = static_cast<int>(kResidentThreads / grid.threads.x);
  const int rows_ahead = resident_rows < 4 ? resident_rows * whole.sms : 0;
  const DType dtype = common_dtype(args);
  const auto kernel = dtype == DType::bf16  ? fused_norm_kernel<DType::bf16>
                      : dtype == DType::f16 ? fused_norm_kernel<DType::f16>
                                            : fused_norm_kernel<kMixedDTypes>;
  launch_overlapped(kernel, grid, launch,
                    Problem{Fused::of(args, whole), tiling, HeldQuantizer(quantize),
                            args.quantize.has_value(), rows_ahead});
}

}  // namespace karat::kernels::norm
