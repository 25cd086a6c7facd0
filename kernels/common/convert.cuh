// Conversions between f32 and the narrower float dtypes, all to nearest even.
#pragma once

#include "common/pack.cuh"

namespace karat::kernels {

__device__ inline float2 widen_f16_pair(uint32_t word) {
  return __half22float2(__half2(__half2_raw{static_cast<uint16_t>(word), static_cast<uint16_t>(word >> 16)}));
}

/// Two f16 or bf16 values, the first in the low half.
__device__ inline float2 widen_pair(uint32_t word, DType dtype) {
  if (dtype == DType::f16) return widen_f16_pair(word);
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)};
}

__device__ inline uint32_t narrow_pair(float low, float high, DType dtype) {
  if (dtype == DType::f16) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | uint32_t{pair.y} << 16;
  }
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t{pair.y} << 16;
}

template <DType kDType, int kBytes>
__device__ __forceinline__ Floats widen_as(const Pack<kBytes>& pack) {
  Floats floats;
#pragma unroll
  for (int i = 0; i < kPackSize; i += 2) {
    float2 pair;
    if constexpr (kBytes == 1) {
      const auto codes = static_cast<__nv_fp8x2_storage_t>(pack.words[i / 4] >> i % 4 * 8);
      pair = __half22float2(
          __half2(__nv_cvt_fp8x2_to_halfraw2(codes, kDType == DType::e4m3 ? __NV_E4M3 : __NV_E5M2)));
    } else if constexpr (kBytes == 2) {
      pair = widen_pair(pack.words[i / 2], kDType);
    } else {
      pair = {__uint_as_float(pack.words[i]), __uint_as_float(pack.words[i + 1])};
    }
    floats[i] = pair.x;
    floats[i + 1] = pair.y;
  }
  return floats;
}

/// FP8 saturates: infinities and overflow give the largest finite value.
template <DType kDType, int kBytes>
__device__ __forceinline__ Pack<kBytes> narrow_as(const Floats& floats) {
  Pack<kBytes> pack = {};
#pragma unroll
  for (int i = 0; i < kPackSize; i += 2) {
    if constexpr (kBytes == 1) {
      const uint32_t codes = __nv_cvt_float2_to_fp8x2({floats[i], floats[i + 1]}, __NV_SATFINITE,
                                                      kDType == DType::e4m3 ? __NV_E4M3 : __NV_E5M2);
      pack.words[i / 4] |= codes << i % 4 * 8;
    } else if constexpr (kBytes == 2) {
      pack.words[i / 2] = narrow_pair(floats[i], floats[i + 1], kDType);
    } else {
      pack.words[i] = __float_as_uint(floats[i]);
      pack.words[i + 1] = __float_as_uint(floats[i + 1]);
    }
  }
  return pack;
}

/// `dtype` is e4m3 or e5m2, f16 or bf16, or f32, as kBytes says.
template <int kBytes>
__device__ __forceinline__ Floats widen(const Pack<kBytes>& pack, DType dtype) {
  if constexpr (kBytes == 1)
    return dtype == DType::e4m3 ? widen_as<DType::e4m3>(pack) : widen_as<DType::e5m2>(pack);
  if constexpr (kBytes == 2)
    return dtype == DType::f16 ? widen_as<DType::f16>(pack) : widen_as<DType::bf16>(pack);
  return widen_as<DType::f32>(pack);
}

template <int kBytes>
__device__ __forceinline__ Pack<kBytes> narrow(const Floats& floats, DType dtype) {
  if constexpr (kBytes == 1)
    return dtype == DType::e4m3 ? narrow_as<DType::e4m3, 1>(floats) : narrow_as<DType::e5m2, 1>(floats);
  if constexpr (kBytes == 2)
    return dtype == DType::f16 ? narrow_as<DType::f16, 2>(floats) : narrow_as<DType::bf16, 2>(floats);
  return narrow_as<DType::f32, kBytes>(floats);
}

/// Element `index` of an f32, f16 or bf16 array.
__device__ inline float load_float(const void* data, int64_t index, DType dtype) {
  if (dtype == DType::f32) return static_cast<const float*>(data)[index];
  return widen_pair(static_cast<const uint16_t*>(data)[index], dtype).x;
}

__device__ inline void store_float(void* data, int64_t index, DType dtype, float value) {
  if (dtype == DType::f32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = static_cast<uint16_t>(narrow_pair(value, 0, dtype));
  }
}

}  // namespace karat::kernels
