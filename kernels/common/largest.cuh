// A warp's choice of the few largest keys: each is the largest (key, index) below the one before.
#pragma once

#include "common/scan.cuh"

namespace karat::kernels {

inline constexpr uint64_t kAboveAll = UINT64_MAX;

/// Never 0, which a caller may give to what is ruled out, and never the largest key.
__device__ inline uint32_t key_of_score(float score) {
  return std::clamp<uint32_t>(ordered_key(score), 1, UINT32_MAX - 1);
}

/// Of the keys first, first + step, ... before `end`. 0 if there is none.
__device__ inline uint64_t largest_below(uint64_t limit, const uint32_t* keys, unsigned first, unsigned end,
                                         unsigned step) {
  uint64_t best = 0;
  for (unsigned j = first; j < end; j += step) {
    const uint64_t rank = ranked(keys[j], j);
    if (rank < limit && rank > best) best = rank;
  }
  return best;
}

/// The warp lies along x.
__device__ inline uint64_t warp_largest_below(uint64_t limit, const uint32_t* keys, unsigned count) {
  const uint64_t own = largest_below(limit, keys, threadIdx.x, count, kWarpSize);
  const uint32_t key = __reduce_max_sync(kWholeWarp, static_cast<uint32_t>(own >> 32));
  return uint64_t{key} << 32 |
         __reduce_max_sync(kWholeWarp, own >> 32 == key ? static_cast<uint32_t>(own) : 0);
}

}  // namespace karat::kernels
