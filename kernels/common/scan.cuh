// Running sums over a block of whole warps, and the order of floats as integers.
#pragma once

#include "common/team.cuh"

namespace karat::kernels {

/// The sum over this lane and the ones before it.
template <class T>
__device__ __forceinline__ T warp_scan(T value) {
#pragma unroll
  for (unsigned distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += earlier;
  }
  return value;
}

struct Prefix {
  uint64_t before;  ///< this thread
  uint64_t total;
};

/// The whole block has to call it. `scratch` has a place for each warp.
template <class T>
__device__ Prefix block_scan(T value, uint64_t* scratch) {
  const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const T in_warp = warp_scan(value);
  if (lane == kWarpSize - 1) scratch[warp] = in_warp;
  __syncthreads();
  const T of_warp = lane < blockDim.x / kWarpSize ? static_cast<T>(scratch[lane]) : 0;
  __syncthreads();  // the next scan overwrites them
  const T of_warps = warp_scan(of_warp);
  return {__shfl_sync(kWholeWarp, of_warps - of_warp, static_cast<int>(warp)) + in_warp - value,
          __shfl_sync(kWholeWarp, of_warps, kWarpSize - 1)};
}

/// Rises with x, and is the same for -0 and 0.
__device__ __forceinline__ uint32_t ordered_key(float x) {
  const uint32_t bits = __float_as_uint(x + 0.0F);
  return bits ^ (bits >> 31 != 0 ? 0xFFFFFFFF : 0x80000000);
}

__device__ __forceinline__ float value_of_key(uint32_t key) {
  return __uint_as_float(key ^ (key >> 31 != 0 ? 0x80000000 : 0xFFFFFFFF));
}

/// A key with its index, of which the lower one wins a tie.
__device__ __forceinline__ uint64_t ranked(uint32_t key, uint32_t index) {
  return uint64_t{key} << 32 | ~index;
}
__device__ __forceinline__ uint32_t index_of(uint64_t rank) { return ~static_cast<uint32_t>(rank); }

}  // namespace karat::kernels
