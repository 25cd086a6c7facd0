// Batched factorizations. docs/ops/linalg.md gives their exact meaning.
#pragma once

#include "karat/dispatch.h"

namespace karat::kernels {

/// How a batch of m by n matrices is stored: as [batch, n, m] or as [batch, m, n].
enum class MatrixLayout : uint8_t { col, row };

/// P * A = L * U with row pivoting. `lu` may be `a` itself.
struct GetrfArgs {
  TensorView a, lu;
  TensorView pivots;  ///< i32 [batch, min(m, n)], counted from 1
  TensorView info;    ///< i32 [batch]
  MatrixLayout layout = MatrixLayout::col;

  void check() const;
  static Kernels<GetrfArgs> kernels();
  static GetrfArgs from(const Call& call);
};

/// A = Q * R by Householder reflections, packed as LAPACK does. `qr` may be `a` itself.
struct GeqrfArgs {
  TensorView a, qr;
  TensorView tau;  ///< [batch, min(m, n)]
  MatrixLayout layout = MatrixLayout::col;

  void check() const;
  static Kernels<GeqrfArgs> kernels();
  static GeqrfArgs from(const Call& call);
};

}  // namespace karat::kernels
