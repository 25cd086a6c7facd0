// What happens to a warp's finished sums while they are in registers: zero points, the scales that do not
// change along k, alpha and the bias.
#pragma once

#include "common/convert.cuh"
#include "gemm/sm90_tiles.cuh"
#include "sm80/copies.cuh"

namespace karat::kernels::pipeline {

/// The lane, which the compiler has to read here. It would otherwise compute all that follows from it once
/// for every job, and hold that in registers which the main loop needs.
__device__ inline int fresh_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

/// The rows and columns of a warp's sums. Those beyond d stand for its last.
template <int kCount>
struct Patch {
  int first_row, m;
  int first_col, skip, n;
  int lane = fresh_lane();

  /// Of this lane's upper sums, or its lower ones.
  [[nodiscard]] __device__ int row(int half) const { return min(first_row + lane / 4 + 8 * half, m - 1); }
  [[nodiscard]] __device__ int col(int in_tile) const {
    return min(first_col + in_tile + (in_tile >= kCount ? skip : 0), n - 1);
  }

  /// Calls `visit(index of a sum, load(its column))`. Each column is loaded by one lane.
  template <class Load, class Visit>
  __device__ __forceinline__ void by_column(const Load& load, const Visit& visit) const {
    decltype(load(0)) held[ceil_div(2 * kCount, kWarpSize)];
#pragma unroll
    for (int r = 0; r < ceil_div(2 * kCount, kWarpSize); ++r) held[r] = load(col(r * kWarpSize + lane));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i % 4 >= 2) continue;
      const auto value = __shfl_sync(kWholeWarp, held[i / 16], i / 4 % 4 * 8 + lane % 4 * 2 + i % 2);
      visit(i, value);
      visit(i + 2, value);
    }
  }
};

/// Brings what scale_sums() reads into L2 while the job multiplies.
template <int kCount>
__device__ void prefetch_last_scales(const Input& a, const Input& b, const Job& job,
                                     const Patch<kCount>& patch) {
  sm80::prefetch_address(a.scales.of_row(a.batch_of(job), patch.row(patch.lane % 2)));
  sm80::prefetch_address(b.scales.of_row(b.batch_of(job), patch.col(8 * patch.lane)));
}

template <int kCount>
__device__ __forceinline__ void scale_sums(float (&sums)[kCount], const Input& a, const Input& b,
                                           const Job& job, const Patch<kCount>& patch) {
  const auto column_scale = [&](int col) { return __ldg(b.scales.of_row(b.batch_of(job), col)); };
  const bool is_per_column = b.scales.stack.row_stride != 0;
  const float shared = is_per_column ? 1 : column_scale(0);
  const float row_scales[2] = {shared * __ldg(a.scales.of_row(a.batch_of(job), patch.row(0))),
                               shared * __ldg(a.scales.of_row(a.batch_of(job), patch.row(1)))};
  if (is_per_column) patch.by_column(column_scale, [&](int i, float scale) { sums[i] *= scale; });
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] *= row_scales[i / 2 % 2];
}

template <int kCount>
__device__ __forceinline__ void subtract_zeros(int (&sums)[kCount], const Adjustment& adjustment,
                                               const Patch<kCount>& patch) {
  const uint32_t zeros[2] = {adjustment.zero_of(patch.row(0)), adjustment.zero_of(patch.row(1))};
  patch.by_column([&](int col) { return adjustment.column_sums[col]; },
                  [&](int i, int total) { sums[i] = static_cast<int>(sums[i] - zeros[i / 2 % 2] * total); });
}

template <int kCount>
__device__ void prefetch_bias(const Stack& bias, int group, const Patch<kCount>& patch) {
  const int64_t index = bias.index(group, 0, patch.col(8 * patch.lane));
  sm80::prefetch_address(static_cast<const char*>(bias.data) + index * (bias.dtype == DType::f32 ? 4 : 2));
}

/// Also applies alpha.
template <int kCount>
__device__ __forceinline__ void add_bias(float (&sums)[kCount], const Adjustment& adjustment, int group,
                                         const Patch<kCount>& patch) {
  const Stack& bias = adjustment.bias;
  const int halves = bias.dtype == DType::f32 ? 2 : 1;
  const uint16_t* start = static_cast<const uint16_t*>(bias.data) + bias.index(group, 0, 0) * halves;
  // Without a branch on the dtype, all the loads are in flight together.
  const auto load = [&](int col) {
    const uint16_t* element = start + col * bias.col_stride * halves;
    const uint32_t low = bias.data != nullptr ? __ldg(element) : 0;
    const uint32_t high = bias.data != nullptr ? __ldg(element + halves - 1) : 0;
    return bias.dtype == DType::f16 ? widen_f16_pair(low).x
                                    : __uint_as_float(high << 16 | low * (halves - 1));
  };
  patch.by_column(load, [&](int i, float value) { sums[i] = fmaf(adjustment.alpha, sums[i], value); });
}

}  // namespace karat::kernels::pipeline
