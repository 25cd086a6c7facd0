// What the ops that only move data share.
#pragma once

#include "reference/ops/common.h"

namespace karat {

/// Every dtype of at least a byte.
inline Param moved_dtype_param() {
  using enum DType;
  return param::dtype("dtype", {f32, f16, bf16, f64, tf32, e4m3, e5m2, e8m0, c64, c128, i8, u8, i32, i64});
}

/// Copies the bits of `count` whole elements.
inline void copy_elements(Tensor& target, int64_t to, const Tensor& source, int64_t from, int64_t count = 1) {
  const int bytes = element_bytes(source.dtype());
  std::copy_n(source.data() + from * bytes, count * bytes, target.data() + to * bytes);
}

}  // namespace karat
