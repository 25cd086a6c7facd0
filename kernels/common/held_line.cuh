// A line kept in shared memory as it is stored, for kernels that pass over it several times.
//
// The copies are asynchronous, so a whole line is in flight at once and takes no registers. Each thread reads
// back only the packs that it fetched, so no barrier is needed.
#pragma once

#include "common/pack.cuh"
#include "common/team.cuh"

namespace karat::kernels {

/// What a block may hold on every supported architecture.
inline constexpr size_t kLargestHeldBytes = 98 * size_t{1024};
inline constexpr int kLargestHoldingTeam = 256;

/// Teams whose threads take about 8 packs each, and at least 128 contiguous bytes together.
inline dim3 holding_block(int64_t packs) {
  return team_block(
      std::clamp<int64_t>(ceil_div(packs, 8), std::min<int64_t>(packs, 8), kLargestHoldingTeam));
}

/// Starts copying an aligned pack into shared memory; wait_for_packs() completes this thread's copies.
template <int kBytes>
__device__ __forceinline__ void fetch_aligned(Pack<kBytes>& slot, const void* source) {
#ifdef __CUDA_ARCH__
  if constexpr (kBytes > 1) {
    const auto target = static_cast<uint32_t>(__cvta_generic_to_shared(&slot));
#pragma unroll
    for (int offset = 0; offset < kBytes * kPackSize; offset += 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target + offset),
                   "l"(static_cast<const char*>(source) + offset)
                   : "memory");
    }
    return;
  }
#endif
  slot = *static_cast<const Pack<kBytes>*>(source);
}

/// The same for any pack of a line.
template <int kBytes>
__device__ __forceinline__ void fetch_pack(Pack<kBytes>& slot, const Line& line, int64_t first) {
  if (is_whole_and_aligned<kBytes>(line, first)) return fetch_aligned(slot, line.start + first * kBytes);
  slot = load_pack<kBytes>(line, first);
}

template <int kBytes>
__device__ __forceinline__ void fetch_pack(Pack<kBytes>& slot, const PackedLine<kBytes>& line, int p) {
  if (line.is_vector(p)) return fetch_aligned(slot, line.address(p));
  slot = line.load(p);
}

__device__ inline void wait_for_packs() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/// Closes a group of this thread's copies. A group may be empty.
__device__ inline void commit_fetches() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits until at most kPending of this thread's groups, the latest ones, are in flight.
template <int kPending>
__device__ void wait_for_fetches() {
#ifdef __CUDA_ARCH__
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace karat::kernels
