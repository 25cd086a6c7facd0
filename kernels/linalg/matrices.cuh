// Batches of matrices in any layout, and the teams of threads that factor one matrix each.
#pragma once

#include "karat/linalg.h"
#include "linalg/scalar.cuh"

namespace karat::kernels {

/// Part of a row or column, moved to and from registers. Elements past `count` read as zero and are not
/// stored.
template <class T>
struct Segment {
  T* data;
  int64_t step;
  int count;

  __device__ Segment(T* first, int64_t stride, int64_t available)
      : data(first), step(stride), count(static_cast<int>(available < INT32_MAX ? available : INT32_MAX)) {}

  template <int kLength>
  __device__ __forceinline__ void load(T (&values)[kLength]) const {
    const T* from = data;
#pragma unroll
    for (int k = 0; k < kLength; ++k, from += step) values[k] = k < count ? *from : T{};
  }

  template <int kLength>
  __device__ __forceinline__ void store(const T (&values)[kLength]) const {
    T* to = data;
#pragma unroll
    for (int k = 0; k < kLength; ++k, to += step) {
      if (k < count) *to = values[k];
    }
  }
};

/// Outside its extents it reads as zero and ignores stores.
template <class T>
struct MatrixView {
  T* data;
  int64_t rows, cols;
  int64_t row_step, col_step;

  [[nodiscard]] __device__ T load(int64_t i, int64_t j) const {
    return i < rows && j < cols ? data[i * row_step + j * col_step] : T{};
  }
  __device__ void store(int64_t i, int64_t j, T value) const {
    if (i < rows && j < cols) data[i * row_step + j * col_step] = value;
  }
  /// From element (i, j) to the right; empty unless `wanted`.
  [[nodiscard]] __device__ Segment<T> across(int64_t i, int64_t j, bool wanted = true) const {
    return {data + i * row_step + j * col_step, col_step, wanted && i < rows ? cols - j : 0};
  }
  [[nodiscard]] __device__ Segment<T> down(int64_t i, int64_t j) const {
    return {data + i * row_step + j * col_step, row_step, j < cols ? rows - i : 0};
  }
};

template <class T>
struct Matrices {
  MatrixView<T> first;
  int64_t count, step;

  /// Past the end of the batch a matrix has no rows, so that spare teams can keep step with the others.
  __device__ MatrixView<T> operator[](int64_t b) const {
    MatrixView<T> matrix = first;
    matrix.data += b < count ? b * step : 0;
    matrix.rows = b < count ? first.rows : 0;
    return matrix;
  }
};

inline int row_axis(MatrixLayout layout) { return layout == MatrixLayout::col ? 2 : 1; }

template <class T>
Matrices<T> as_matrices(const TensorView& view, MatrixLayout layout) {
  const int i = row_axis(layout);
  const int j = 3 - i;
  return {{static_cast<T*>(view.data), view.shape[i], view.shape[j], view.strides[i], view.strides[j]},
          view.shape[0],
          view.strides[0]};
}

/// A tensor [batch] or [batch, length], as matrices of one row.
template <class T>
Matrices<T> as_rows(const TensorView& view) {
  return {{static_cast<T*>(view.data), 1, view.rank > 1 ? view.shape[1] : 1, 0, view.strides[1]},
          view.shape[0],
          view.strides[0]};
}

/// Shared memory that is read 16 bytes at a time. The padding puts neighbouring lines in different banks.
template <class T, int kLength>
struct alignas(16) SharedLine {
  T at[kLength + 16 / sizeof(T)];
};

__device__ inline void sync_team() {
  if (blockDim.x <= kWarpSize)
    __syncwarp();
  else
    __syncthreads();
}

/// Calls `body` with the index of each matrix of this team. All teams of a block make as many calls.
template <class Body>
__device__ __forceinline__ void for_each_matrix(int64_t count, const Body& body) {
  for (int64_t b = int64_t{blockIdx.x} * blockDim.y; b < count; b += int64_t{gridDim.x} * blockDim.y)
    body(b + threadIdx.y);
}

inline Grid team_grid(int64_t count, dim3 block, size_t bytes_per_team, const Launch& launch) {
  return {blocks_for(ceil_div(count, block.y), launch), block, bytes_per_team * block.y};
}

/// Calls `body(i, j)` for the elements from row and column `first` on, shared among the team.
template <class T, class Body>
__device__ void for_each_element(const MatrixView<T>& matrix, int64_t first, const Body& body) {
  const int64_t rows = matrix.rows - first;
  const int64_t cols = matrix.cols - first;
  const bool down_columns = matrix.row_step <= matrix.col_step;
  for (int64_t e = threadIdx.x; e < rows * cols; e += blockDim.x) {
    const auto [outer, inner] = divide(e, down_columns ? rows : cols);
    body(first + (down_columns ? inner : outer), first + (down_columns ? outer : inner));
  }
}

template <class T>
__device__ void copy_matrix(const MatrixView<T>& from, const MatrixView<T>& to) {
  for_each_element(to, 0, [&](int64_t i, int64_t j) { to.store(i, j, from.load(i, j)); });
  sync_team();
}

}  // namespace karat::kernels
