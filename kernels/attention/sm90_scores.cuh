// From a warp's dot products to its scores: mask, segments and bias; and which of them dropout keeps.
#pragma once

#include "attention/sm90_pipeline.cuh"

namespace karat::kernels::attention {

/// A query and a key.
struct Pair {
  int query, key;
};

/// A warp's 16 rows within one job. Where a result has a bit per element, bit i stands for element i.
template <DType kDType, Shape kShape, bool kRowsAreKeys>
class WarpScores {
 public:
  static constexpr int kColumns = kShape.columns;
  static constexpr int kCount = kColumns / 2;
  static_assert(!kShape.general || kColumns == 32 || kColumns == 64,
                "bits for a thread's elements fill one word");

  /// `dot_factor` takes a dot product to a score in base 2.
  __device__ WarpScores(const Problem& problem, const Job& job, int warp, float dot_factor)
      : problem_(problem), job_(job), first_row_(job.first_row + warp * kWarpRows), dot_factor_(dot_factor) {
    const Range first = job.band.keys_of(first_row_);
    const Range last = job.band.keys_of(first_row_ + kWarpRows - 1);
    seen_by_all_ = {last.begin, dot_factor > 0 ? std::min(first.end, last.end) : 0};
  }

  /// What apply() leaves to be multiplied by. It is positive, so it keeps maxima and minus infinity.
  [[nodiscard]] __device__ float factor() const {
    return !kShape.general && dot_factor_ > 0 ? dot_factor_ : 1;
  }

  [[nodiscard]] __device__ Pair pair_of(int element, int first_column) const {
    return pair(first_row_ + row_of(element), first_column + column_of(element));
  }

  /// Turns dot products into scores over factor(), and hidden ones into minus infinity.
  __device__ __forceinline__ void apply(float (&dots)[kCount], int head, int first_column) const {
    if constexpr (kShape.general) {
      const uint32_t visible = visible_bits(first_column);
#pragma unroll
      for (int i = 0; i < kCount; ++i) dots[i] = (visible >> i & 1) != 0 ? dots[i] * dot_factor_ : -INFINITY;
      if (!problem_.bias.present()) return;
      // Only FP8, which runs as f16, has an f32 bias.
      if (kDType == DType::f16 && !kRowsAreKeys && problem_.bias.dtype == DType::f32)
        return add_bias<DType::f32>(dots, visible, head, first_column);
      add_bias<kDType>(dots, visible, head, first_column);
    } else if (first_column < seen_by_all_.begin || first_column + kColumns > seen_by_all_.end) {
      if (!(dot_factor_ > 0)) {
#pragma unroll
        for (float& dot : dots) dot *= dot_factor_;
      }
      const Range seen[2] = {seen_from(0, first_column), seen_from(1, first_column)};
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        dots[i] = seen[i % 4 / 2].holds(i / 4 * 8 + i % 2) ? dots[i] : -INFINITY;
    }
  }

  /// Philox gives four keys at once, which other lanes own. So the lanes share out the warp's pairs in the
  /// order of queries, then keys, kCount each, and then fetch their own.
  [[nodiscard]] __device__ uint32_t kept_bits(int head, int first_column) const {
    if (!problem_.dropout.active) return ~0U;
    constexpr int kKeys = kRowsAreKeys ? kWarpRows : kColumns;
    const Pair corner = pair(first_row_, first_column);
    uint32_t share = 0;
#pragma unroll 2
    for (int bit = 0; bit < kCount; bit += 4) {
      const unsigned place = lane_index() * kCount + bit;
      share |= problem_.dropout.keeps_of_quad(job_.sequence, head, corner.query + place / kKeys,
                                              (corner.key + place % kKeys) / 4)
               << bit;
    }
    uint32_t kept = 0;
#pragma unroll 4
    for (int i = 0; i < kCount; ++i) {
      const Pair own = pair(row_of(i), column_of(i));
      const unsigned place = own.query * kKeys + own.key;
      kept |= (__shfl_sync(kWholeWarp, share, place / kCount) >> place % kCount & 1) << i;
    }
    return kept;
  }

 private:
  __device__ static Pair pair(int row, int column) {
    return kRowsAreKeys ? Pair{column, row} : Pair{row, column};
  }

  /// The columns that the thread's row h sees, counted from its first.
  [[nodiscard]] __device__ Range seen_from(int h, int first_column) const {
    const Range seen = job_.band.keys_of(first_row_ + row_of(2 * h));
    const int origin = first_column + column_of(0);
    return {seen.begin - origin, seen.end - origin};
  }

  [[nodiscard]] __device__ uint32_t visible_bits(int first_column) const {
    const bool has_segments = problem_.segment_ids_q.present();
    if (!has_segments && first_column >= seen_by_all_.begin && first_column + kColumns <= seen_by_all_.end)
      return ~0U;
    const Range seen[2] = {seen_from(0, first_column), seen_from(1, first_column)};
    uint32_t visible = 0;
#pragma unroll 1
    for (int j = 0; j < kCount / 4; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Pair own = pair_of(i, first_column + 8 * j);
        if (seen[i / 2].holds(8 * j + i % 2) && problem_.same_segment(job_.sequence, own.query, own.key))
          visible |= 1U << (4 * j + i);
      }
    }
    return visible;
  }

  template <DType kBiasType>
  __device__ __forceinline__ void add_bias(float (&scores)[kCount], uint32_t visible, int head,
                                           int first_column) const {
    const Strided& bias = problem_.bias;
    const Pair first = pair_of(0, first_column);
    const int64_t start = bias.index(job_.sequence, head, first.query, first.key);
    const float bias_factor = problem_.bias_scale * kLog2E;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Pair step = pair(i % 4 / 2 * 8, i / 4 * 8 + i % 2);
      const int64_t index = start + bias.index(0, 0, step.query, step.key);
      const float term = (visible >> i & 1) != 0 ? load_float(bias.data, index, kBiasType) : 0;
      scores[i] = fmaf(term, bias_factor, scores[i]);
    }
  }

  const Problem& problem_;
  const Job& job_;
  int first_row_;
  float dot_factor_;
  Range seen_by_all_;  ///< the columns that need no more than factor()
};

template <int kCount>
__device__ __forceinline__ void drop(float (&values)[kCount], uint32_t kept) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = (kept >> i & 1) != 0 ? values[i] : 0;
}

}  // namespace karat::kernels::attention
