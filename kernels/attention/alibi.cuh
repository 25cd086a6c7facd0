// ALiBi's terms on a warp's scores.
#pragma once

#include "attention/warp_rows.cuh"

namespace karat::kernels::attention {

/// For a thread's two rows.
struct Alibi {
  float slopes[2];   ///< the term of a distance of 1, in the units of the scores that it is added to
  int distances[2];  ///< from the thread's first element in a tile that starts at column 0

  template <int kCount>
  __device__ __forceinline__ void add(float (&scores)[kCount], int first_column) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int h = i % 4 / 2;
      const auto first = static_cast<float>(distances[h] - first_column);
      scores[i] = fmaf(fabsf(first - static_cast<float>(i / 4 * 8 + i % 2)), slopes[h], scores[i]);
    }
  }

  /// Whether the warp's tile lies so far from the diagonal that nothing cancels in add_from_middle().
  [[nodiscard]] __device__ bool is_far(int first_column, int columns) const {
    const int middle = first_column + columns / 2;
    return __all_sync(kWholeWarp, min(abs(distances[0] - middle), abs(distances[1] - middle)) >= columns) !=
           0;
  }

  /// add() in half the instructions. It leaves out `shifts`, the terms of the middle of the thread's rows.
  template <int kCount>
  __device__ __forceinline__ void add_from_middle(float (&scores)[kCount], int first_column,
                                                  float (&shifts)[2]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int h = i % 4 / 2;
      const int middle = distances[h] - first_column - kCount;
      shifts[h] = slopes[h] * fabsf(static_cast<float>(middle));
      scores[i] = fmaf(middle > 0 ? -slopes[h] : slopes[h], static_cast<float>(i / 4 * 8 + i % 2 - kCount),
                       scores[i]);
    }
  }
};

}  // namespace karat::kernels::attention
