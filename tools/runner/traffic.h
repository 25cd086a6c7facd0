// The bytes that a benchmark's rate and its copy count.
#pragma once

#include "reference/core/op.h"

namespace karat {

/// Every tensor once. Of a cache that is updated in place, as X_out, only the sectors that change count: as
/// written, and as read too unless their old contents do not matter. `expected` is the case's.
double bytes_moved(const Case& c, const Tensors& inputs, const Expected& expected);

}  // namespace karat
