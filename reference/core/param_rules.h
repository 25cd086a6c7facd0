// The part of `validate` that needs no tensors.
#pragma once

#include "reference/core/case.h"

namespace karat {

/// Checks the values that each param may take beside the others, and Op::check_params. Throws Error.
void validate_params(const Case& c);

}  // namespace karat
