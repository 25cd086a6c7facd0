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

/// How far a tile's scales or bias come before they are needed.
enum class Fetch : uint8_t { into_cache, into_registers };

/// A value for each column of a tile. Each is held by one lane.
template <class Value, int kCount>
struct ByColumn {
  static constexpr int kHeld = ceil_div(2 * kCount, kWarpSize);
  Value held[kHeld];

  /// Calls `visit(index of a sum, its column's value)`.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    const int first = fresh_lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i % 4 >= 2) continue;
      const Value value = __shfl_sync(kWholeWarp, held[i / 16], i / 4 % 4 * 8 + first + i % 2);
      visit(i, value);
      visit(i + 2, value);
    }
  }
};

/// The rows and columns of a warp's sums. Those beyond d stand for its last.
template <int kCount>
struct Patch {
  int first_row, m;
  int first_col, skip, n;
  int lane = fresh_lane();

  /// Of this lane's upper sums, or its lower ones.
  [[nodiscard]] __device__ unsigned row(int half) const {
    return min(first_row + lane / 4 + 8 * half, m - 1);
  }
  [[nodiscard]] __device__ unsigned col(int in_tile) const {
    return min(first_col + in_tile + (in_tile >= kCount ? skip : 0), n - 1);
  }

  /// Column j's element is at first[j * stride].
  template <Fetch kFetch, class Value, class Element>
  __device__ __forceinline__ void load_columns(ByColumn<Value, kCount>& values, const Element* first,
                                               int64_t stride) const {
    if constexpr (kFetch == Fetch::into_cache) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(first + col(8 * lane) * stride));
    } else {
#pragma unroll
      for (int r = 0; r < values.kHeld; ++r)
        values.held[r] = __ldg(first + col(r * kWarpSize + lane) * stride);
    }
  }
};

/// The scales of Plan::scales_last. They load while the job multiplies.
template <int kCount>
class LastScales {
 public:
  /// With B's first scale, which may be its only one.
  __device__ __forceinline__ void load_rows(const ScaleSource& a, int a_batch, const ScaleSource& b,
                                            int b_batch, const Patch<kCount>& patch) {
    for (const int half : {0, 1}) rows_[half] = __ldg(a.at(a_batch, patch.row(half)));
    first_ = __ldg(b.at(b_batch, 0));
  }

  template <Fetch kFetch>
  __device__ __forceinline__ void load_columns(const ScaleSource& b, int batch, const Patch<kCount>& patch) {
    patch.template load_columns<kFetch>(columns_, b.at(batch, 0), b.stack.row_stride);
  }

  __device__ __forceinline__ void apply(float (&sums)[kCount], bool is_per_column) const {
    if (is_per_column) columns_.for_each([&](int i, float scale) { sums[i] *= scale; });
    const float shared = is_per_column ? 1 : first_;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= shared * rows_[i / 2 % 2];
  }

 private:
  float rows_[2] = {};
  float first_ = 0;
  ByColumn<float, kCount> columns_ = {};
};

template <int kCount>
__device__ __forceinline__ void subtract_zeros(int (&sums)[kCount], const Adjustment& adjustment,
                                               const Patch<kCount>& patch) {
  const uint32_t zeros[2] = {adjustment.zero_of(patch.row(0)), adjustment.zero_of(patch.row(1))};
  ByColumn<int, kCount> totals;
  patch.template load_columns<Fetch::into_registers>(totals, adjustment.column_sums, 1);
  totals.for_each([&](int i, int total) { sums[i] = static_cast<int>(sums[i] - zeros[i / 2 % 2] * total); });
}

/// The bias as it is stored, so that nothing waits for its loads before apply(). It belongs to the rows of a
/// transposed tile, and to the columns of any other.
template <int kCount>
class Bias {
 public:
  template <Fetch kFetch>
  __device__ __forceinline__ void load(const Stack& bias, int group, bool by_row,
                                       const Patch<kCount>& patch) {
    const auto load_as = [&]<class Bits>(Bits) {
      const Bits* first = static_cast<const Bits*>(bias.data) + bias.index(group, 0, 0);
      if (!by_row) return patch.template load_columns<kFetch>(columns_, first, bias.col_stride);
      if (kFetch == Fetch::into_cache)
        return sm80::prefetch_address(first + patch.row(patch.lane % 2) * bias.col_stride);
      columns_.held[0] = __ldg(first + patch.row(0) * bias.col_stride);
      lower_ = __ldg(first + patch.row(1) * bias.col_stride);
    };
    bias.dtype == DType::f32 ? load_as(uint32_t{}) : load_as(uint16_t{});
  }

  /// Also applies alpha. A bias that was not loaded is 0.
  __device__ __forceinline__ void apply(float (&sums)[kCount], float alpha, DType dtype, bool by_row) {
    const int shift = dtype == DType::f32 ? 0 : 16;
    const auto widened = [&](uint32_t bits) {
      const float half = widen_f16_pair(bits).x;
      return dtype == DType::f16 ? half : __uint_as_float(bits << shift);
    };
    if (by_row) {
      const float rows[2] = {widened(columns_.held[0]), widened(lower_)};
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = fmaf(alpha, sums[i], rows[i / 2 % 2]);
      return;
    }
    ByColumn<float, kCount> values;
#pragma unroll
    for (int r = 0; r < values.kHeld; ++r) values.held[r] = widened(columns_.held[r]);
    values.for_each([&](int i, float value) { sums[i] = fmaf(alpha, sums[i], value); });
  }

 private:
  ByColumn<uint32_t, kCount> columns_ = {};
  uint32_t lower_ = 0;
};

}  // namespace karat::kernels::pipeline
