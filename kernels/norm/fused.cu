// The forward norms with any fusion, on contiguous rows. A team holds its row in registers, so each tensor is
// read or written once, a quantised result too.
#include "block/quantize_held.cuh"
#include "common/realigned_packs.cuh"
#include "norm/fusion.cuh"
#include "norm/kernels.h"

namespace karat::kernels::norm {
namespace {

constexpr int kMostThreads = kBlockThreads;
/// Choosing each dtype at run time doubles the instructions. It takes more registers, and so does a loop over
/// rows: without kIsGeneral each team has only one.
template <class Packs>
constexpr bool kIsGeneral = std::is_same_v<Packs, HeldPacks<>> || !Packs::kAreWhole;

/// On a multiprocessor, with 96 or 64 registers each; f16 needs 80.
template <class Packs>
constexpr int kResidentThreads = kIsGeneral<Packs> ? 640 : 1024;
template <>
constexpr int kResidentThreads<HeldPacks<DType::f16>> = 768;

struct Problem {
  Fused fused;
  HeldTiling tiling;
  HeldQuantizer quantizer;
  bool is_quantized;
  int rows_ahead;  ///< a block of one team starts moving the row of x that far on to L2, unless it is 0
};

/// Hopper moves the aligned part of a row with one instruction.
__device__ __forceinline__ void prefetch_row([[maybe_unused]] const Matrix& matrix,
                                             [[maybe_unused]] unsigned row) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if (row >= matrix.rows) return;
  const auto start = reinterpret_cast<uintptr_t>(matrix.row(row).start);
  const unsigned head = -start % 16, bytes = matrix.cols * (matrix.dtype == DType::f32 ? 4 : 2);
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + head), "r"((bytes - head) & ~15U));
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

template <class Packs>
__global__ void __launch_bounds__(kResidentThreads<Packs>, 1)
    fused_norm_kernel(const __grid_constant__ Problem problem) {
  static_assert(TeamSums::kScratchBytes + kTeamScratchBytes <= kReductionBytes);
  const Fused& p = problem.fused;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (threadIdx.x == 0) {
    const unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
    if (problem.rows_ahead > 0) prefetch_row(p.x.matrix, row + problem.rows_ahead);
    if (row == 0) {  // they are loaded only after the statistics
      prefetch_row(p.gamma, 0);
      if (p.options.centered) prefetch_row(p.beta, 0);
    }
  }
  auto* scratch = reinterpret_cast<float*>(shared_memory<char>() + TeamSums::kScratchBytes);
  OutputCast<1>::State cast_state = {};
#pragma unroll 1
  for (unsigned batch = blockIdx.x;;) {
    const auto packs = problem.tiling.packs<Packs>(batch, 0);
    Floats values[kHeldPacks];
    load_input(p, packs, true, values);
    const Statistics statistics = centre(p, packs, values);
    if (threadIdx.x == 0 && packs.inside(0) != 0) statistics.save(p, packs.row());
    compute_output(p, packs, statistics, values);
    if (problem.is_quantized) {
#pragma unroll
      for (int k = 0; k < kHeldPacks; ++k) {
        if (!Packs::kAreWhole && packs.inside(k) != 0xFF) zero_outside(values[k], packs.inside(k));
      }
      problem.quantizer.store(packs, values, scratch);
    } else {
      store_output(p, packs, values, cast_state);
    }
    batch += gridDim.x;
    if (!kIsGeneral<Packs> || batch >= problem.tiling.batches()) break;
    __syncthreads();  // this row's shared memory may still be being read
  }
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

template <class Packs>
const char* declines(const NormFwdArgs& args) {
  if (args.x.shape[1] > int64_t{kMostThreads} * kHeldPacks * kPackSize)
    return "a row has more than 16384 elements";
  const NormFusion& fusion = args.fusion;
  for (const TensorView* view :
       {&args.x, &args.y, &args.gamma, args.options.centered ? &args.beta : &args.gamma, &fusion.residual,
        &fusion.residual_out, &fusion.gate, &fusion.mod_scale, &fusion.mod_shift}) {
    if (const char* reason = Packs::declines(*view)) return reason;
  }
  return args.quantize ? HeldQuantizer::declines<Packs>(*args.quantize, kMostThreads) : nullptr;
}

template <class Packs>
void launch_fused(const NormFwdArgs& args, const Launch& launch) {
  begin_fp8_output(args.fp8, args.y.dtype, launch);
  const BlockQuantizeArgs quantize = args.quantize.value_or(BlockQuantizeArgs{});
  clear_scale_padding(quantize, launch);
  const Tiling whole(args.x, size_of(args.x.dtype), args.options, launch);
  const HeldTiling tiling(
      args.x, args.quantize ? HeldQuantizer::fewest_threads<Packs>(quantize) : Packs::kFewestThreads);
  Grid grid = tiling.grid<Packs>(launch);
  grid.blocks = is_capped(args, launch) ? std::min<unsigned>(tiling.batches(), whole.sms) : tiling.batches();
  // With few rows on a multiprocessor, too few are being loaded at any time. A gate is such a load itself.
  const auto resident_rows = static_cast<int>(kResidentThreads<Packs> / grid.threads.x);
  const int rows_ahead =
      resident_rows <= 4 && !args.fusion.gate.present() ? resident_rows * whole.sms / 3 : 0;
  launch_overlapped(fused_norm_kernel<Packs>, grid, launch,
                    Problem{Fused::of(args, whole), tiling, HeldQuantizer(quantize),
                            args.quantize.has_value(), rows_ahead});
}

}  // namespace

const char* fused_declines(const NormFwdArgs& args) { return declines<HeldPacks<>>(args); }

void run_fused(const NormFwdArgs& args, const Launch& launch) {
  const DType dtype = is_capped(args, launch) ? kMixedDTypes : common_dtype(args);
  if (dtype == DType::bf16) return launch_fused<HeldPacks<DType::bf16>>(args, launch);
  if (dtype == DType::f16) return launch_fused<HeldPacks<DType::f16>>(args, launch);
  launch_fused<HeldPacks<>>(args, launch);
}

const char* realigned_declines(const NormFwdArgs& args) { return declines<RealignedPacks<kWarpSize>>(args); }

void run_realigned(const NormFwdArgs& args, const Launch& launch) {
  launch_fused<RealignedPacks<kWarpSize>>(args, launch);
}

}  // namespace karat::kernels::norm
