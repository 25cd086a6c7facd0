// From a warp's mma.sync accumulators to d. Each 16 rows pass through shared memory, which gives every lane
// eight neighbours to adjust, add c to, round and store.
#pragma once

#include "common/convert.cuh"
#include "gemm/plan.h"

namespace karat::kernels::pipeline::mma {

struct Output {
  Stack c, d;
  int n;
  int head_width, head_mid, head_right;
  bool has_packs;  ///< in c and d, columns 8i to 8i + 7 are contiguous and aligned
  Adjustment adjustment;
  bool has_integers;
  ScaleSource a_scales, b_scales;  ///< for integers

  static Output of(const Plan& plan) {
    const HeadGaps gaps = plan.defers ? HeadGaps{} : plan.product.gaps;
    const auto is_aligned = [&](const Stack& stack) {
      const int64_t steps =
          (plan.d_batches > 1 ? stack.batch_stride : 0) | (stack.rows > 1 ? stack.row_stride : 0);
      return stack.data == nullptr ||
             (stack.col_stride == 1 &&
              (reinterpret_cast<uintptr_t>(stack.data) | steps * size_of(stack.dtype)) % 16 == 0);
    };
    return {.c = plan.c,
            .d = plan.d,
            .n = static_cast<int>(plan.product.n),
            .head_width = static_cast<int>(gaps.left + gaps.right),
            .head_mid = static_cast<int>(gaps.mid),
            .head_right = static_cast<int>(gaps.right),
            .has_packs = is_aligned(plan.c) && is_aligned(plan.d) &&
                         (gaps.left | gaps.mid | gaps.right) % kPackSize == 0,
            .adjustment = plan.adjustment,
            .has_integers = plan.method == Method::integers,
            .a_scales = plan.a.scales,
            .b_scales = plan.b.scales};
  }

  /// Applies to eight sums all that comes before c.
  __device__ __forceinline__ void adjust(float* sums, int group, int row, int col) const {
    if (!has_integers && !adjustment.has_alpha_or_bias()) return;
    const Stack& bias = adjustment.bias;
#pragma unroll 4
    for (int j = col; j < min(col + kPackSize, n); ++j) {
      float sum = sums[j - col];
      if (has_integers) {
        uint32_t total = __float_as_uint(sum);
        if (adjustment.column_sums != nullptr) total -= adjustment.zero_of(row) * adjustment.column_sums[j];
        sum = *a_scales.at(0, row) * *b_scales.at(0, j) * static_cast<float>(static_cast<int>(total));
      }
      sums[j - col] =
          fmaf(adjustment.alpha, sum,
               bias.data != nullptr ? load_float(bias.data, bias.index(group, 0, j), bias.dtype) : 0);
    }
  }

  /// Stores those of eight sums that lie inside d.
  __device__ __forceinline__ void store(const float* sums, int batch, int row, int col) const {
    if (has_packs && col + kPackSize <= n)
      return d.dtype == DType::f32 ? store_pack<4>(sums, batch, row, col)
                                   : store_pack<2>(sums, batch, row, col);
#pragma unroll 1
    for (int j = col; j < min(col + kPackSize, n); ++j) {
      const float addend = c.data != nullptr ? load_float(c.data, c.index(batch, row, j), d.dtype) : 0;
      store_float(d.data, d.index(batch, row, gapped(j)), d.dtype,
                  fmaf(adjustment.beta, addend, sums[j - col]));
    }
  }

 private:
  [[nodiscard]] __device__ int gapped(int col) const {
    return head_mid == 0 ? col : col + head_mid * ((col + head_right) / head_width);
  }

  template <int kBytes>
  __device__ __forceinline__ void store_pack(const float* sums, int batch, int row, int col) const {
    const auto pack_at = [&](const Stack& stack, int j) {
      return reinterpret_cast<Pack<kBytes>*>(static_cast<char*>(stack.data) +
                                             (stack.index(batch, row, 0) + j) * kBytes);
    };
    Floats values = widen(Pack<4>(*reinterpret_cast<const Pack<4>*>(sums)), DType::f32);
    if (c.data != nullptr) {
      const Floats addends = widen(Pack<kBytes>(*pack_at(c, col)), d.dtype);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) values[i] = fmaf(adjustment.beta, addends[i], values[i]);
    }
    *pack_at(d, gapped(col)) = narrow<kBytes>(values, d.dtype);
  }
};

/// A warp's buffer, for 16 rows of kCols columns.
template <int kCols>
class OutputBuffer {
 public:
  /// Stores kSlabs times 16 rows, from `row` and `col` of d on.
  template <int kSlabs>
  __device__ __forceinline__ void store(const Output& output, const Job& job, int group,
                                        const float (&sums)[kSlabs][kCols / 2], int row, int col) {
    const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
    // A slab is named by a bit: its number would become a run-time index, and move the sums to local memory.
#pragma unroll 1
    for (unsigned bit = 1; bit < 1 << kSlabs && row < job.row_end; bit *= 2, row += 16) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if ((bit >> slab & 1) == 0) continue;
#pragma unroll
        for (int i = 0; i < kCols / 2; i += 2) {
          *reinterpret_cast<float2*>(&rows_[lane / 4 + i % 4 * 4][i / 4 * 8 + lane % 4 * 2]) = {
              sums[slab][i], sums[slab][i + 1]};
        }
      }
      __syncwarp();
      constexpr int kPacks = kCols / kPackSize;
      const int j = lane % kPacks * kPackSize;
#pragma unroll 1
      for (int i = lane / kPacks; i < min(job.row_end - row, 16); i += kWarpSize / kPacks) {
        output.adjust(&rows_[i][j], group, row + i, col + j);
        output.store(&rows_[i][j], job.d_batch, row + i, col + j);
      }
      __syncwarp();  // the next slab overwrites the buffer
    }
  }

 private:
  alignas(16) float rows_[16][kCols + 8];  // the padding spreads the rows over the banks
};

}  // namespace karat::kernels::pipeline::mma
