#pragma once

#include "reference/core/op.h"

namespace karat {

/// The input bits that a case line stands for. Throws Error for `values=given`.
Tensors make_inputs(const Case& c);
/// One of them, given those declared before it.
Tensor make_input(const Case& c, const TensorSpec& spec, const Tensors& earlier);
/// Valid inputs from the next seed, or `inputs` again where the line cannot make any.
Tensors make_other_inputs(Case c, const Tensors& inputs);

/// Checks that `inputs` are exactly the case's inputs, in dtype, shape and the op's rules on contents.
void validate_inputs(const Case& c, const Tensors& inputs);

/// What TensorSpec::make does when it is unset. For a `make` that starts from the value class and adjusts it.
void fill_from_class(Tensor& tensor, const Making& making, const Magnitudes& magnitudes = {});

}  // namespace karat
