// Running a reference.
#pragma once

#include "reference/core/op.h"
#include "reference/model/tolerances.h"

namespace karat {

/// Runs the op's reference.
Expected compute_expected(const Case& c, const Tensors& inputs, const Model& model = {});

}  // namespace karat
