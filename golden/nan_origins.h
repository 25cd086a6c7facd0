#pragma once

#include "reference/core/op.h"
#include "reference/model/tolerances.h"

namespace karat {

/// One line per output that holds NaN: how many came from an input, from overflow and from the kernel, and
/// the first of each. `model` is the one that `expected` was computed under.
Names explain_nans(const Case& c, const Tensors& inputs, const Expected& expected, const Tensors& outputs,
                   const Model& model);

}  // namespace karat
