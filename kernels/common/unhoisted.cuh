// A way to trade a few instructions for registers.
#pragma once

#include "common/portable.cuh"

namespace karat::kernels {

/// Makes the compiler work out anew what follows from `value`, where it would keep that in registers for a
/// whole loop.
__device__ __forceinline__ unsigned unhoisted(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace karat::kernels
