// Warpgroup matrix multiplies (wgmma) on swizzled tiles in shared memory.
#pragma once

#include "sm90/tma.cuh"
#include "sm90/wgmma_instruction.cuh"

namespace karat::kernels::sm90 {

/// Describes a tile with the 128-byte swizzle. Groups of 8 rows lie 1024 bytes apart. An mn-major tile is a
/// series of boxes, each 128 bytes of m or n wide, that lie `box_bytes` apart; a k-major tile ignores that.
__device__ inline uint64_t tile_descriptor(uint32_t address, uint32_t box_bytes) {
  constexpr uint64_t kSwizzle128 = 1;
  return (address & 0x3FFFF) >> 4 | uint64_t{box_bytes >> 4} << 16 | uint64_t{1024 >> 4} << 32 |
         kSwizzle128 << 62;
}

/// The descriptor of the same tile from `bytes` further on. No carry leaves its low half.
__device__ inline uint64_t moved(uint64_t descriptor, int bytes) {
  return (descriptor >> 32 << 32) | (static_cast<uint32_t>(descriptor) + bytes / 16);
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Stops the compiler from moving uses of accumulators across this point, since it cannot see a wgmma in
/// flight.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

/// sums = (accumulate ? sums : 0) + A * B, for a 64-row A and a (2 * kCount)-column B, over 32 bytes of k.
/// Within a warp's 16 rows, sums[4j + 2h + e] is row lane / 4 + 8h, column 8j + 2 * (lane % 4) + e.
/// DType::f32 stands for tf32. Only 16-bit operands can be mn-major, and only FP8 operands can differ in
/// dtype.
template <DType kTypeA, Major kMajorA, Major kMajorB, DType kTypeB = kTypeA, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], uint64_t a, uint64_t b, int accumulate) {
  issue_wgmma<kTypeA, kTypeB, kMajorA, kMajorB>(sums, a, b, accumulate);
}

/// The same with A in registers, which must not change until the wgmma is complete. Within a warp's 16 rows,
/// a[2j + h] is row lane / 4 + 8h, bytes 16j + 4 * (lane % 4) and the next three.
template <DType kTypeA, Major kMajorB, DType kTypeB = kTypeA, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b,
                                      int accumulate) {
  issue_wgmma<kTypeA, kTypeB, Major::k, kMajorB>(sums, a, b, accumulate);
}

}  // namespace karat::kernels::sm90
