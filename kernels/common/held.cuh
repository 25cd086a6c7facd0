// Control over where the compiler computes a value.
#pragma once

#include "common/portable.cuh"

namespace karat::kernels {

/// Has a value computed here and kept in a register, and not again wherever it is used.
template <class T>
__device__ __forceinline__ T held(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == sizeof(uint64_t)) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

}  // namespace karat::kernels
