// The twelve activation kinds: six functions, each plain or gated. Shared by activation_* and cast_transpose.
#pragma once

#include "reference/ops/common.h"

namespace karat {

/// In matching order.
inline const Names kPlainKinds = {"gelu", "silu", "qgelu", "relu", "srelu", "gelu_erf"};
inline const Names kGatedKinds = {"geglu", "swiglu", "qgeglu", "reglu", "sreglu", "geglu_erf"};

inline bool is_gated(const Case& c) { return contains(kGatedKinds, c.text("kind")); }
inline bool is_squared(const Case& c) { return c.is("kind", "srelu") || c.is("kind", "sreglu"); }

/// Where x holds the activated input of element i of a [rows, cols] tensor.
inline int64_t activated_index(int64_t i, int64_t cols, bool gated) {
  return gated ? i + i / cols * cols : i;
}

Param kind_param();
Param relu_nan_param();

/// The width of `x`: `cols`, or twice that for a gated kind.
DimExpr activation_width(const Case& c);

/// `x`, after `dy` for a gradient, with magnitudes at which their products stay in range.
TensorSpecs activation_inputs(const Case& c, bool is_gradient);

/// About the largest result from those inputs, for choosing an FP8 scale.
double largest_activation_result(const Case& c, const Tensors& inputs);

ReferenceFunction activation_fwd_reference, activation_bwd_reference;

}  // namespace karat
