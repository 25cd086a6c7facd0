// The order of `scale_layout=swizzled`: tiles of 128 x 4 scales, each stored as [row % 32][row / 32][column].
#pragma once

#include "common/portable.cuh"

namespace karat::kernels {

inline constexpr int kSwizzledRows = 128;
inline constexpr int kSwizzledCols = 4;

/// Of scale (row, col), in elements. `padded_cols` is a multiple of kSwizzledCols.
__host__ __device__ inline int64_t swizzled_offset(int64_t row, int64_t col, int64_t padded_cols) {
  const auto low_row = static_cast<unsigned>(row);
  const unsigned in_tile = (low_row & 31) << 4 | (low_row >> 3 & 12) | (static_cast<unsigned>(col) & 3);
  return (row & -kSwizzledRows) * padded_cols + (col & -kSwizzledCols) * kSwizzledRows + in_tile;
}

}  // namespace karat::kernels
