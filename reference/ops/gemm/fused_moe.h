// What the declaration and the reference of fused_moe share.
#pragma once

#include "reference/ops/common.h"

namespace karat {

inline bool has_scaled_weights(const Case& c) { return c.text("w_dtype") != c.text("dtype"); }

ReferenceFunction fused_moe_reference;

}  // namespace karat
