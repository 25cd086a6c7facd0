// Tiles of a matrix in which each thread takes a strip: the same pack of columns in several rows. What
// depends on the column alone is then worked out once per strip.
#pragma once

#include <bit>

#include "common/divisor.cuh"
#include "common/pack.cuh"

namespace karat::kernels {

inline constexpr int kStripThreads = 256;

/// A thread's rows are `row`, `row + blockDim.y` and so on. They and `col` may lie beyond the matrix.
struct Strip {
  int64_t row;
  int64_t col;

  [[nodiscard]] __device__ int64_t row_at(int i) const { return row + int64_t{i} * blockDim.y; }
};

/// A block shape at least `lanes` wide. A strip's rows are a multiple of kPackSize apart, so that they are
/// all aligned alike.
inline dim3 strip_threads(int64_t rows, int64_t packs_per_row, int64_t lanes = 1) {
  const auto power_of_two = [](int64_t count, int64_t limit) {
    return std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(count, 1, limit)));
  };
  const unsigned width = rows < kPackSize ? kStripThreads / power_of_two(rows, kPackSize)
                                          : power_of_two(std::max(packs_per_row, lanes), kWarpSize);
  return {width, kStripThreads / width};
}

/// A kernel argument; blocks walk over the tiles with a grid stride.
template <int kDepth>
struct Strips {
  Strips(int64_t rows, int64_t packs_per_row, dim3 block)
      : threads(block),
        across(ceil_div(packs_per_row, block.x)),
        tiles(across.value() * ceil_div(rows, int64_t{block.y} * kDepth)) {}

  [[nodiscard]] Grid grid(const Launch& launch, size_t shared_bytes = 0) const {
    return {.blocks = blocks_for(tiles, launch), .threads = threads, .shared_bytes = shared_bytes};
  }

  [[nodiscard]] __device__ Strip in_tile(int64_t tile) const {
    const Quotient place = across.into(tile);
    return {.row = place.quotient * blockDim.y * kDepth + threadIdx.y,
            .col = (place.remainder * blockDim.x + threadIdx.x) * kPackSize};
  }

  dim3 threads;
  Divisor across;
  int64_t tiles;
};

}  // namespace karat::kernels
