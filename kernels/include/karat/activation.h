// Activation functions, plain and gated. docs/ops/activation.md gives their exact meaning.
#pragma once

#include "karat/cast.h"

namespace karat::kernels {

/// The `kind` and `relu_nan` attributes.
struct Activation {
  enum class Function : uint8_t { gelu, silu, qgelu, relu, srelu, gelu_erf };

  Function function = Function::gelu;
  /// A row of `x` is the activated half followed by the linear half.
  bool gated = false;
  /// Otherwise relu, srelu and their derivatives are 0 at NaN.
  bool relu_propagates_nan = false;

  [[nodiscard]] int64_t halves() const { return gated ? 2 : 1; }
  static Activation from(const Call& call);
};

/// y [rows, cols] = f(x), or f(a) * g for x = [a, g].
struct ActivationFwdArgs {
  TensorView x, y;
  Activation activation;
  Fp8Output fp8;

  void check() const;
  static Kernels<ActivationFwdArgs> kernels();
  static ActivationFwdArgs from(const Call& call);
};

/// dx, shaped like x, from dy [rows, cols].
struct ActivationBwdArgs {
  TensorView dy, x, dx;
  Activation activation;
  Fp8Output fp8;

  void check() const;
  static Kernels<ActivationBwdArgs> kernels();
  static ActivationBwdArgs from(const Call& call);
};

}  // namespace karat::kernels
