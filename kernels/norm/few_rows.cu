// The forward norms on few rows, as in decoding, where the time is latency and not bytes.
//
// A team per row. Every thread starts all its loads, the weights' too, before it uses any.
#include "common/held_packs.cuh"
#include "common/overlap.cuh"
#include "norm/forward.cuh"
#include "norm/kernels.h"

namespace karat::kernels::norm {
namespace {

constexpr int kPacks = 2;  // of a thread
constexpr int kMostRows = 2048;
/// Beyond this, on an H100, `row` gains more by keeping its weights and loading ahead.
constexpr int64_t kMostElements = 1 << 22;
constexpr int kLongestBytes = 32 * 1024;
/// Two such blocks leave RMSNorm 40 registers.
constexpr int kMostUsualThreads = 768;

/// Code that is not in a cache costs as much as the data, and more so with branches. So with a kDType, which
/// every tensor then has, the choices of is_usual are made at compile time, and a team has one row.
template <int kBytes, int kOutBytes, DType kDType = kMixedDTypes, bool kCentered = false>
__global__ void __launch_bounds__(kDType == kMixedDTypes ? kLongestBytes / (kPacks * sizeof(Pack<kBytes>))
                                                         : kMostUsualThreads,
                                  kDType != kMixedDTypes && !kCentered ? 2 : 1)
    few_rows_kernel(CastForward<kOutBytes> problem) {
  if constexpr (kDType != kMixedDTypes) {
    problem.x.matrix.dtype = problem.gamma.dtype = kDType;
    problem.options.centered = kCentered;
    __builtin_assume(blockDim.x > kWarpSize);
    __builtin_assume(problem.options.gain != NormGain::rounded_one_plus_gamma);
  }
  auto* scratch = shared_memory<float>();
  const auto team_sum = [&](float value) { return team_reduce(value, Sum{}, 0, scratch); };
  const bool is_centered = problem.options.centered;
  const auto pack_of = [](int k) { return k * blockDim.x + threadIdx.x; };
  let_next_kernel_start();
  wait_for_previous_kernel();
  auto cast_state = problem.cast.start();
  for (unsigned first = blockIdx.x * blockDim.y; first < problem.y.rows; first += gridDim.x * blockDim.y) {
    const unsigned row = first + threadIdx.y;
    const auto exists = [&](int k) {
      return row < problem.y.rows && pack_of(k) * kPackSize < problem.y.cols;
    };
    Pack<kBytes> x[kPacks] = {}, gamma[kPacks] = {}, beta[kPacks] = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const auto load = [&](const char* start) {
        return reinterpret_cast<const Pack<kBytes>*>(start)[pack_of(k)];
      };
      if (exists(k)) x[k] = load(problem.x.matrix.row(row).start);
      if (exists(k)) gamma[k] = load(problem.gamma.data);
      if (exists(k) && is_centered) beta[k] = load(problem.beta.data);
    }

    Floats values[kPacks];
    const auto moments = [&] {
      float2 sums = {0, 0};
#pragma unroll
      for (const Floats& pack : values) add_moments(pack, sums);
      return sums;
    };
#pragma unroll
    for (int k = 0; k < kPacks; ++k) values[k] = widen(x[k], problem.x.matrix.dtype);
    const float estimate = is_centered ? team_sum(moments().x) * problem.inverse_cols : 0;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) subtract(values[k], estimate, exists(k) ? 0xFF : 0);
    const float2 sums = moments();
    const auto statistics =
        Statistics::of(problem, estimate, {is_centered ? team_sum(sums.x) : 0, team_sum(sums.y)});
    if (row < problem.y.rows && threadIdx.x == 0) statistics.save(problem, row);

#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (!exists(k)) continue;
      const Floats gains =
          gains_of(widen(gamma[k], problem.gamma.dtype), problem.gamma.dtype, problem.options.gain);
      const Floats y = statistics.normalise(values[k], gains, widen(beta[k], problem.gamma.dtype));
      reinterpret_cast<Pack<kOutBytes>*>(problem.y.row(row).start)[pack_of(k)] =
          kDType == kMixedDTypes ? problem.cast.apply(y, cast_state) : narrow<kOutBytes>(y, kDType);
    }
    if (kDType != kMixedDTypes) return;
  }
  problem.cast.finish(cast_state, scratch);
}

bool is_usual(const NormFwdArgs& args, dim3 block) {
  return args.gamma.dtype == args.x.dtype && args.y.dtype == args.x.dtype && block.x > kWarpSize &&
         block.x <= kMostUsualThreads && args.options.gain != NormGain::rounded_one_plus_gamma;
}

template <DType kDType>
auto usual_kernel(bool centered) {
  return centered ? few_rows_kernel<2, 2, kDType, true> : few_rows_kernel<2, 2, kDType, false>;
}

}  // namespace

const char* few_rows_declines(const NormFwdArgs& args) {
  if (args.x.shape[0] > kMostRows || args.x.size() > kMostElements)
    return "there are more than 2048 rows or 2^22 elements";
  if (args.x.shape[1] * size_of(args.x.dtype) > kLongestBytes) return "a row of x takes more than 32 KiB";
  if (size_of(args.gamma.dtype) != size_of(args.x.dtype)) return "gamma and x differ in width";
  const bool are_weights_plain =
      lines_are_aligned(args.gamma, 0) && (!args.options.centered || lines_are_aligned(args.beta, 0));
  return is_plain(args.x) && is_plain(args.y) && are_weights_plain
             ? nullptr
             : "the rows are not whole, aligned packs of 8";
}

void run_few_rows(const NormFwdArgs& args, const Launch& launch) {
  begin_fp8_output(args.fp8, args.y.dtype, launch);
  const Tiling tiling = tiling_of(args, launch);
  const dim3 block = team_block(ceil_div(args.x.shape[1] / kPackSize, kPacks));
  const int64_t blocks = ceil_div(tiling.rows, block.y);
  const Grid grid = {
      blocks_for(args.options.sm_margin > 0 ? std::min<int64_t>(blocks, tiling.sms) : blocks, launch), block,
      kTeamScratchBytes};
  dispatch_size<2, 4>(args.x.dtype, [&](auto bytes) {
    dispatch_size<1, 2, 4>(args.y.dtype, [&](auto out_bytes) {
      constexpr int kBytes = decltype(bytes)::value;
      constexpr int kOutBytes = decltype(out_bytes)::value;
      auto* kernel = few_rows_kernel<kBytes, kOutBytes>;
      if constexpr (kBytes == 2 && kOutBytes == 2) {
        if (is_usual(args, block) && !is_capped(args, launch)) {
          kernel = args.x.dtype == DType::bf16 ? usual_kernel<DType::bf16>(args.options.centered)
                                               : usual_kernel<DType::f16>(args.options.centered);
        }
      }
      launch_overlapped(kernel, grid, launch,
                        CastForward<kOutBytes>{Forward::of(args, tiling), {args.fp8, args.y.dtype}});
    });
  });
}

}  // namespace karat::kernels::norm
