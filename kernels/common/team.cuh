// A team is the threads that share one line: threadIdx.x is the rank within it, threadIdx.y the team in the
// block.
#pragma once

#include <bit>

#include "common/portable.cuh"

namespace karat::kernels {

inline constexpr int kLargestTeam = 1024;
/// The shared memory that team_reduce needs: one value per warp.
inline constexpr size_t kTeamScratchBytes = kLargestTeam / kWarpSize * sizeof(float);

/// The block shape for teams of at least `threads`: a power of two up to a warp, and whole warps above.
inline dim3 team_block(int64_t threads, int smallest_block = 128) {
  const auto wanted = static_cast<unsigned>(std::clamp<int64_t>(threads, 1, kLargestTeam));
  const unsigned size = wanted <= kWarpSize ? std::bit_ceil(wanted) : ceil_div(wanted, kWarpSize) * kWarpSize;
  return {size, std::max(smallest_block / size, 1U)};
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

/// Ignores a NaN.
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Combines each aligned group of `width` lanes; all of them get the result.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine, unsigned width = kWarpSize) {
#pragma unroll
  for (unsigned distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < width)
      value = combine(value, __shfl_xor_sync(kWholeWarp, value, static_cast<int>(distance)));
  }
  return value;
}

/// Combines a team's values in a fixed order; every member gets the result. The whole block has to call it.
template <class Combine>
__device__ __forceinline__ float team_reduce(float value, Combine combine, float identity, float* scratch) {
  value = warp_reduce(value, combine, blockDim.x);
  if (blockDim.x <= kWarpSize) return value;
  const unsigned warps = blockDim.x / kWarpSize;
  const unsigned lane = threadIdx.x % kWarpSize;
  float* partials = scratch + size_t{threadIdx.y} * warps;
  if (lane == 0) partials[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = lane < warps ? partials[lane] : identity;
  __syncthreads();  // the next reduction overwrites the partials
  return warp_reduce(value, combine);
}

}  // namespace karat::kernels
