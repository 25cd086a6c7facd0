// The part of `validate` that concerns one param.
#pragma once

#include "reference/core/case.h"

namespace karat {

/// Checks that a param has one of the values that it may take beside the earlier ones. Throws Error.
void validate_param(const Case& c, const Param& param);

}  // namespace karat
