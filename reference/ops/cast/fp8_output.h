// The FP8 output form, which an op gains when its `out_dtype` is e4m3 or e5m2. With r the unrounded result:
//
//   stored    = rn_fp8(r * scale)          saturating unless saturate=false
//   amax      = max(amax_in, max |r|)      before scaling; NaN is skipped unless amax_nan=propagate
//   scale_inv = rn_f32(1 / scale)
//
// Every function here does the plain thing, or nothing, for any other `out_dtype`.
#pragma once

#include "reference/ops/cast/cast.h"

namespace karat {

/// For an op whose result is the stored tensor `r`: fills expected[name], `amax` and `scale_inv`, all
/// bit-exact. The product with `scale` is rounded to f32 first, by definition.
void cast_exact(const Case& c, const Tensors& inputs, const Model& model, const Tensor& r,
                const std::string& name, Expected& expected);

/// For an op that has left the value and bound of r in expected[name]: scales them, and fills `amax` and
/// `scale_inv`.
void cast_bounded(const Case& c, const Tensors& inputs, const Model& model, const std::string& name,
                  Expected& expected);

}  // namespace karat
