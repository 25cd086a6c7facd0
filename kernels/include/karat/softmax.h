// Softmax. docs/ops/ gives its exact meaning.
#pragma once

#include "karat/dispatch.h"

namespace karat::kernels {

enum class SoftmaxMask : uint8_t { none, tensor, causal, causal_bottom_right };
enum class MaskFill : uint8_t { exclude, minus_10000 };
enum class EmptyRow : uint8_t { zero, uniform, unspecified };

/// y = softmax(scale * x) along `axis`, both [b, h, rows, cols].
struct SoftmaxFwdArgs {
  TensorView x, y;
  TensorView mask_tensor;  ///< u8 [1 or b, 1 or h, rows, cols], where 1 hides; with SoftmaxMask::tensor only
  float scale = 1;
  int axis = -1;
  SoftmaxMask mask = SoftmaxMask::none;
  MaskFill mask_fill = MaskFill::exclude;
  EmptyRow empty_row = EmptyRow::zero;

  void check() const;
  static Kernels<SoftmaxFwdArgs> kernels();
  static SoftmaxFwdArgs from(const Call& call);
};

/// dx = scale * y * (dy - sum of dy * y along `axis`), all [b, h, rows, cols].
struct SoftmaxBwdArgs {
  TensorView dy, y, dx;
  float scale = 1;
  int axis = -1;
  SoftmaxMask mask = SoftmaxMask::none;  ///< `tensor` acts as `none`, because y is 0 where it hides

  void check() const;
  static Kernels<SoftmaxBwdArgs> kernels();
  static SoftmaxBwdArgs from(const Call& call);
};

}  // namespace karat::kernels
