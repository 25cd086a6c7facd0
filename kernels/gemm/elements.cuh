// Single elements of a Stack, in any dtype that a product takes.
#pragma once

#include "block/swizzle.cuh"
#include "common/convert.cuh"
#include "gemm/product.h"

namespace karat::kernels {

/// An element as loaded. Nothing waits for the load until value() is called.
struct Code {
  uint32_t bits = 0;
  int shift = 0;  ///< of an e2m1 code within its byte

  /// `index` is what Stack::index gives.
  __device__ __forceinline__ static Code load(const Stack& stack, int64_t index) {
    if (stack.dtype == DType::f32) return {static_cast<const uint32_t*>(stack.data)[index]};
    if (stack.dtype == DType::f16 || stack.dtype == DType::bf16)
      return {static_cast<const uint16_t*>(stack.data)[index]};
    const int is_packed = stack.dtype == DType::e2m1 ? 1 : 0;
    return {static_cast<const uint8_t*>(stack.data)[index >> is_packed],
            static_cast<int>(index & is_packed) * 4};
  }

  /// Exact.
  [[nodiscard]] __device__ __forceinline__ float value(DType dtype) const {
    switch (dtype) {
      case DType::f32:
        return __uint_as_float(bits);
      case DType::e4m3:
        return __half2float(__half(__nv_cvt_fp8_to_halfraw(static_cast<uint8_t>(bits), __NV_E4M3)));
      case DType::e5m2:
        return widen_f16_pair(bits << 8).x;
      case DType::e2m1:
        // The fields of the code, placed in those of an f32, are its value times 2^-126.
        return __uint_as_float((bits >> shift & 7) << 22 | (bits >> shift & 8) << 28) * 0x1p126F;
      case DType::e8m0:
        return __uint_as_float(bits == 0 || bits == 255 ? bits << 23 | 1U << 22 : bits << 23);
      case DType::i8:
        return static_cast<int8_t>(bits);
      default:
        return widen_pair(bits, dtype).x;
    }
  }
};

__device__ inline float load_element(const Stack& stack, int64_t index) {
  return Code::load(stack, index).value(stack.dtype);
}

/// Where a factor has the scale of a block.
__device__ inline int64_t scale_index(const Factor& factor, int64_t batch, int64_t row_block, int64_t block) {
  return factor.is_swizzled ? swizzled_offset(row_block, block, factor.scales.row_stride)
                            : factor.scales.index(batch, row_block, block);
}

__device__ inline float scale_of(const Factor& factor, int64_t batch, int64_t row, int64_t term) {
  return load_element(factor.scales, scale_index(factor, batch, divide(row, factor.block_rows).quotient,
                                                 divide(term, factor.block_terms).quotient));
}

}  // namespace karat::kernels
