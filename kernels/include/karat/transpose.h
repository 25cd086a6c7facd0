// Transposes. docs/ops/transpose.md gives their exact meaning.
#pragma once

#include "karat/activation.h"

namespace karat::kernels {

/// y [cols, rows] from x [rows, cols], bit for bit.
struct TransposeArgs {
  TensorView x, y;

  void check() const;
  static Kernels<TransposeArgs> kernels();
  static TransposeArgs from(const Call& call);
};

/// One cast result as y and as its transpose y_t. The tensors that are present select the fusion:
///   x             the result is x
///   dy, dbias     the result is dy, and dbias its column sums
///   dy, x, dbias  the result is the gradient of a plain activation, and dbias its column sums
///   dy, x         the result is the gradient of a gated activation
struct CastTransposeArgs {
  TensorView dy, x, y, y_t, dbias;
  Activation activation;
  Fp8Output fp8;

  [[nodiscard]] bool has_activation() const { return dy.present() && x.present(); }
  /// The input that is [rows, cols].
  [[nodiscard]] const TensorView& source() const { return dy.present() ? dy : x; }

  void check() const;
  static Kernels<CastTransposeArgs> kernels();
  static CastTransposeArgs from(const Call& call);
};

}  // namespace karat::kernels
