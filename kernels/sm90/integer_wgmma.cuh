// wgmma on i8 operands, whose sums are exact.
#pragma once

#include "sm90/wgmma.cuh"

namespace karat::kernels::sm90 {

template <int kCount>
__device__ __forceinline__ void pin(int (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

// clang-format off
#define KARAT_4_INTEGERS(i) "+r"(sums[i]), "+r"(sums[(i) + 1]), "+r"(sums[(i) + 2]), "+r"(sums[(i) + 3])
#define KARAT_16_INTEGERS(i) \
  KARAT_4_INTEGERS(i), KARAT_4_INTEGERS((i) + 4), KARAT_4_INTEGERS((i) + 8), KARAT_4_INTEGERS((i) + 12)
#define KARAT_INTEGERS_32 KARAT_16_INTEGERS(0), KARAT_16_INTEGERS(16)
#define KARAT_INTEGERS_64 KARAT_INTEGERS_32, KARAT_16_INTEGERS(32), KARAT_16_INTEGERS(48)
#define KARAT_INTEGERS_96 KARAT_INTEGERS_64, KARAT_16_INTEGERS(64), KARAT_16_INTEGERS(80)
#define KARAT_INTEGERS_128 KARAT_INTEGERS_96, KARAT_16_INTEGERS(96), KARAT_16_INTEGERS(112)
#define KARAT_INTEGER_WGMMA(n, count, b_name, add)                                                    \
  if constexpr (kCount == (count))                                                                    \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #add ", 0;\n"                                 \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8 {" KARAT_NAMES_##count "}, %"  \
                 #count ", %" #b_name ", add; }"                                                      \
                 : KARAT_INTEGERS_##count : "l"(a), "l"(b), "r"(accumulate))
// clang-format on

/// As the one for floats.
template <DType kDType, Major kMajorA, Major kMajorB, int kCount>
__device__ __forceinline__ void wgmma(int (&sums)[kCount], uint64_t a, uint64_t b, int accumulate) {
  static_assert(kDType == DType::i8 && kMajorA == Major::k && kMajorB == Major::k && kCount % 32 == 0);
  KARAT_INTEGER_WGMMA(64, 32, 33, 34);
  KARAT_INTEGER_WGMMA(128, 64, 65, 66);
  KARAT_INTEGER_WGMMA(192, 96, 97, 98);
  KARAT_INTEGER_WGMMA(256, 128, 129, 130);
}

}  // namespace karat::kernels::sm90
