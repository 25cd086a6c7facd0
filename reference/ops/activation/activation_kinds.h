// The activation functions and their error model.
#pragma once

#include "reference/ops/activation/activation.h"

namespace karat {

/// Leaves the value, bound and state of the activation in `r`, or of its gradient if `inputs` has `dy`.
void expect_activation(const Case& c, const Tensors& inputs, const Model& model, Expectation& r);

}  // namespace karat
