// A warp's product of i8 matrices.
#pragma once

#include "common/portable.cuh"

namespace karat::kernels::sm80 {

/// As `mma` in warp_mma.cuh. The sums hold the bits of i32 numbers.
__device__ __forceinline__ void integer_mma(float* sums, const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  int bits[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) bits[i] = __float_as_int(sums[i]);
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+r"(bits[0]), "+r"(bits[1]), "+r"(bits[2]), "+r"(bits[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = __int_as_float(bits[i]);
}

}  // namespace karat::kernels::sm80
