// The limits of a backward kernel that recomputes the forward results, as autograd does.
#pragma once

#include "reference/core/op.h"
#include "reference/model/tolerances.h"

namespace karat {

/// The op that `backward` is the gradient of, else null.
const Op* forward_of(const Op& backward);

/// As compute_expected, but each of the `ignored` inputs that is an output of the forward op has that op's
/// error.
Expected expected_after_forward(const Case& c, const Tensors& inputs, Model model, const Names& ignored);

}  // namespace karat
