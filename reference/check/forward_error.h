// The bound of a backward kernel that recomputes the forward results, as autograd does.
#pragma once

#include "reference/core/op.h"
#include "reference/model/tolerances.h"

namespace karat {

/// X_fwd for X_bwd, else null.
const Op* forward_of(const Op& backward);

/// Widens `expected` by how far it moves when each of the `ignored` inputs that is an output of the
/// forward op moves within that op's bound. Trial moves can miss the worst direction of a long sum, so the
/// reference is first offered an f64 input `NAME_error` for each; if it reads those, its own bound stands.
void add_forward_error(const Case& c, const Tensors& inputs, const Model& model, const Names& ignored,
                       Expected& expected);

}  // namespace karat
