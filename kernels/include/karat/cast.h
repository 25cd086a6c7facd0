// Element-wise ops and casts. docs/ops/ gives their exact meaning.
#pragma once

#include "karat/dispatch.h"

namespace karat::kernels {

/// What an op needs when its output is e4m3 or e5m2. Each tensor is one f32.
struct Fp8Output {
  TensorView scale;
  TensorView amax_in;  ///< optional; may be the same memory as `amax`
  TensorView amax;
  TensorView scale_inv;
  bool saturate = true;
  bool propagate_nan = false;  ///< into `amax`

  /// Does nothing unless `out_dtype` is FP8.
  void check(const char* op, DType out_dtype) const;
  static Fp8Output from(const Call& call);
};

/// y = a + b, all [n].
struct AddArgs {
  TensorView a, b, y;

  void check() const;
  static Kernels<AddArgs> kernels();
  static AddArgs from(const Call& call);
};

/// y = fp8(x * scale), both [rows, cols].
struct QuantizeArgs {
  TensorView x, y;
  Fp8Output fp8;

  void check() const;
  static Kernels<QuantizeArgs> kernels();
  static QuantizeArgs from(const Call& call);
};

/// y = x * scale_inv, both [rows, cols].
struct DequantizeArgs {
  TensorView x, scale_inv, y;

  void check() const;
  static Kernels<DequantizeArgs> kernels();
  static DequantizeArgs from(const Call& call);
};

}  // namespace karat::kernels
