// The twelve activation kinds: six functions, each plain or gated. Shared by activation_* and cast_transpose.
#pragma once

#include "reference/core/op.h"

namespace karat {

struct Model;

/// In matching order.
inline const Names kPlainKinds = {"gelu", "silu", "qgelu", "relu", "srelu", "gelu_erf"};
inline const Names kGatedKinds = {"geglu", "swiglu", "qgeglu", "reglu", "sreglu", "geglu_erf"};

Param kind_param();
Param relu_nan_param();

/// The width of `x`: `cols`, or twice that for a gated kind.
int64_t activation_width(const Case& c);

/// `x`, after `dy` for a gradient, with magnitudes at which their products stay in range.
TensorSpecs activation_inputs(const Case& c, bool is_gradient);

/// About the largest result from those inputs, for choosing an FP8 scale.
double largest_activation_result(const Case& c, const Tensors& inputs);

/// Leaves the value, bound and state of the activation in `r`, or of its gradient if `inputs` has `dy`.
void expect_activation(const Case& c, const Tensors& inputs, const Model& model, Expectation& r);

}  // namespace karat
