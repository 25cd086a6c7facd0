// Warpgroup matrix multiplies (wgmma) on swizzled tiles in shared memory.
#pragma once

#include "sm90/tma.cuh"

namespace karat::kernels::sm90 {

/// Which axis of an operand runs along the 128-byte rows of its tile.
enum class Major : uint8_t { k, mn };

/// Describes a tile with the 128-byte swizzle. Groups of 8 rows lie 1024 bytes apart. An mn-major tile is a
/// series of boxes, each 128 bytes of m or n wide, that lie `box_bytes` apart; a k-major tile ignores that.
__device__ inline uint64_t tile_descriptor(uint32_t address, uint32_t box_bytes) {
  constexpr uint64_t kSwizzle128 = 1;
  return (address & 0x3FFFF) >> 4 | uint64_t{box_bytes >> 4} << 16 | uint64_t{1024 >> 4} << 32 |
         kSwizzle128 << 62;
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
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// Inline assembly has to name every register. Operands 0 to 2 are the descriptors and the accumulate flag,
// the accumulators follow, and the two transpose flags come last.
// clang-format off
#define KARAT_NAMES_64 \
  "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, " \
  "%35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, " \
  "%51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define KARAT_NAMES_96 KARAT_NAMES_64 ", " \
  "%67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, " \
  "%83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define KARAT_NAMES_128 KARAT_NAMES_96 ", " \
  "%99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, " \
  "%115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define KARAT_SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define KARAT_SUMS_16(i) KARAT_SUMS_4(i), KARAT_SUMS_4((i) + 4), KARAT_SUMS_4((i) + 8), KARAT_SUMS_4((i) + 12)
#define KARAT_SUMS_64 KARAT_SUMS_16(0), KARAT_SUMS_16(16), KARAT_SUMS_16(32), KARAT_SUMS_16(48)
#define KARAT_SUMS_96 KARAT_SUMS_64, KARAT_SUMS_16(64), KARAT_SUMS_16(80)
#define KARAT_SUMS_128 KARAT_SUMS_96, KARAT_SUMS_16(96), KARAT_SUMS_16(112)
#define KARAT_WGMMA(type, n, count, transposes)                                             \
  if constexpr (kDType == DType::type && kCount == (count))                                 \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0;\n"                                \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." #type "." #type            \
               " {" KARAT_NAMES_##count "}, %0, %1, add, 1, 1, " transposes "; }"           \
               : "+l"(a), "+l"(b), "+r"(accumulate), KARAT_SUMS_##count                     \
               : "n"(kMajorA == Major::mn ? 1 : 0), "n"(kMajorB == Major::mn ? 1 : 0))
// clang-format on

/// sums = (accumulate ? sums : 0) + A * B for a 64 x 16 A and a 16 x (2 * kCount) B. Within a warp's 16 rows,
/// sums[4j + 2h + e] is row lane / 4 + 8h, column 8j + 2 * (lane % 4) + e.
template <DType kDType, Major kMajorA, Major kMajorB, int kCount>
__device__ __forceinline__ void wgmma(float (&sums)[kCount], uint64_t a, uint64_t b, int accumulate) {
  static_assert(kDType == DType::f16 || kDType == DType::bf16);
  static_assert(kCount == 64 || kCount == 96 || kCount == 128);
  KARAT_WGMMA(f16, 128, 64, "%67, %68");
  KARAT_WGMMA(f16, 192, 96, "%99, %100");
  KARAT_WGMMA(f16, 256, 128, "%131, %132");
  KARAT_WGMMA(bf16, 128, 64, "%67, %68");
  KARAT_WGMMA(bf16, 192, 96, "%99, %100");
  KARAT_WGMMA(bf16, 256, 128, "%131, %132");
}

}  // namespace karat::kernels::sm90
