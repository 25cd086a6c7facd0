// Attention's tensors as kernel arguments, at any strides and in any dtype.
#pragma once

#include "attention/layout.h"
#include "common/convert.cuh"

namespace karat::kernels::attention {

/// Four axes. One of extent 1 has stride 0, so it broadcasts.
struct Strided {
  void* data = nullptr;  ///< null if absent
  DType dtype = DType::f32;
  int64_t strides[4] = {};

  static Strided of(const TensorView& view) {
    Strided strided = {.data = view.present() ? view.data : nullptr, .dtype = view.dtype};
    for (int axis = 0; axis < view.rank; ++axis)
      strided.strides[axis] = view.shape[axis] > 1 ? view.strides[axis] : 0;
    return strided;
  }

  [[nodiscard]] __host__ __device__ bool present() const { return data != nullptr; }

  [[nodiscard]] __device__ int64_t index(int64_t i0, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) const {
    return i0 * strides[0] + i1 * strides[1] + i2 * strides[2] + i3 * strides[3];
  }

  template <class T>
  [[nodiscard]] __device__ T& at(int64_t i0, int64_t i1 = 0, int64_t i2 = 0, int64_t i3 = 0) const {
    return static_cast<T*>(data)[index(i0, i1, i2, i3)];
  }

  /// The stored value of a float dtype.
  [[nodiscard]] __device__ float load(int64_t element) const {
    if (size_of(dtype) > 1) return load_float(data, element, dtype);
    return __half2float(
        __half(__nv_cvt_fp8_to_halfraw(static_cast<const uint8_t*>(data)[element], fp8_kind())));
  }

  /// Rounds to a float dtype; FP8 saturates.
  __device__ void store(int64_t element, float value) const {
    if (size_of(dtype) > 1) return store_float(data, element, dtype, value);
    static_cast<uint8_t*>(data)[element] = __nv_cvt_float_to_fp8(value, __NV_SATFINITE, fp8_kind());
  }

  [[nodiscard]] __device__ __nv_fp8_interpretation_t fp8_kind() const {
    return dtype == DType::e4m3 ? __NV_E4M3 : __NV_E5M2;
  }
};

/// An FP8 scale in device memory, or 1 where there is none.
struct Scale {
  const float* data = nullptr;

  static Scale of(const TensorView& view, DType dtype) {
    return {is_fp8(dtype) ? static_cast<const float*>(view.data) : nullptr};
  }
  [[nodiscard]] __device__ float get() const { return data != nullptr ? *data : 1; }
};

/// A largest magnitude in device memory, or nothing. begin_amax() sets it to 0.
struct Amax {
  unsigned* bits = nullptr;

  static Amax of(const TensorView& view, DType dtype) {
    return {is_fp8(dtype) ? static_cast<unsigned*>(view.data) : nullptr};
  }
  /// A whole warp calls this.
  __device__ void include(float value) const {
    if (bits == nullptr) return;
    const unsigned largest = __reduce_max_sync(kWholeWarp, __float_as_uint(fabsf(value)));
    if (threadIdx.x % kWarpSize == 0) atomicMax(bits, largest);
  }
};

/// [sequence, slot, head, channel]. The real value is load() times scale_inv.get().
struct Input : Strided {
  Scale scale_inv;

  /// From a canonical view.
  static Input of(const AttentionInput& tensor) {
    return {Strided::of(tensor.values), Scale::of(tensor.scale_inv, tensor.values.dtype)};
  }
};

/// [sequence, slot, head, channel]. A result goes into `amax` as it is, and into store() times scale.get().
struct Output : Strided {
  Scale scale;
  Amax amax;

  /// From a canonical view.
  static Output of(const AttentionOutput& tensor) {
    return {Strided::of(tensor.values), Scale::of(tensor.scale, tensor.values.dtype),
            Amax::of(tensor.amax, tensor.values.dtype)};
  }
};

}  // namespace karat::kernels::attention
