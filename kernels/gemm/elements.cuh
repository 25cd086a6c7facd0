// Single elements of a Stack, in any dtype that a product takes.
#pragma once

#include "common/convert.cuh"
#include "gemm/product.h"

namespace karat::kernels {

/// Exact. `index` is what Stack::index gives.
__device__ inline float load_element(const Stack& stack, int64_t index) {
  const auto* bytes = static_cast<const uint8_t*>(stack.data);
  switch (stack.dtype) {
    case DType::e4m3:
      return __half2float(__half(__nv_cvt_fp8_to_halfraw(bytes[index], __NV_E4M3)));
    case DType::e5m2:
      return widen_f16_pair(uint32_t{bytes[index]} << 8).x;
    case DType::e2m1: {
      // The fields of the code, placed in those of an f32, are its value times 2^-126.
      const uint32_t code = bytes[index / 2] >> index % 2 * 4;
      return __uint_as_float((code & 7) << 22 | (code & 8) << 28) * 0x1p126F;
    }
    case DType::e8m0: {
      const uint32_t code = bytes[index];
      return __uint_as_float(code == 0 || code == 255 ? code << 23 | 1U << 22 : code << 23);
    }
    default:
      return load_float(stack.data, index, stack.dtype);
  }
}

}  // namespace karat::kernels
