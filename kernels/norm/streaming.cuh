// The first pass over rows of any length: a team streams each row and keeps only two sums.
#pragma once

#include "norm/tiling.cuh"

namespace karat::kernels::norm {

inline Grid streaming_grid(const Matrix& matrix, const Tiling& tiling, int most_threads = kLargestTeam) {
  const dim3 block = team_block(
      std::min<int64_t>(ceil_div(matrix.cols, int64_t{4} * kPackSize), most_threads), kBlockThreads);
  return {static_cast<unsigned>(std::min<int64_t>(ceil_div(matrix.rows, block.y), int64_t{2} * tiling.sms)),
          block, kTeamScratchBytes};
}

/// All teams of a block make the same number of calls, so the last `row` may lie past the end.
template <class Body>
__device__ __forceinline__ void for_each_streamed_row(const Matrix& matrix, const Body& body) {
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < matrix.rows;
       first += int64_t{gridDim.x} * blockDim.y)
    body(first + threadIdx.y);
}

/// Calls `body` with the first column of each of this thread's packs.
template <class Body>
__device__ __forceinline__ void for_each_streamed_pack(const Matrix& matrix, int64_t row, const Body& body) {
  if (row >= matrix.rows) return;
  for (int64_t p = threadIdx.x; p * kPackSize < matrix.cols; p += blockDim.x) body(p * kPackSize);
}

__device__ inline float2 streamed_sums(float2 values) {
  auto* scratch = shared_memory<float>();
  return {team_reduce(values.x, Sum{}, 0, scratch), team_reduce(values.y, Sum{}, 0, scratch)};
}

}  // namespace karat::kernels::norm
