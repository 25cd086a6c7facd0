// The FP8 output form, which an op gains when its `out_dtype` is e4m3 or e5m2. With r the unrounded result:
//
//   stored    = rn_fp8(r * scale)          saturating unless saturate=false
//   amax      = max(amax_in, max |r|)      before scaling; NaN is skipped unless amax_nan=propagate
//   scale_inv = rn_f32(1 / scale)
//
// Every function here does the plain thing, or nothing, for any other `out_dtype`.
#pragma once

#include "reference/core/op.h"
#include "reference/model/tolerances.h"

namespace karat {

/// `params`, which declare `out_dtype`, followed by `saturate` and `amax_nan`.
std::vector<Param> with_fp8_params(std::vector<Param> params);

/// About the largest |r|, from the op's own inputs. Generated scales put it near the top of the FP8 range.
using LargestResult = std::function<double(const Tensors&)>;

/// `specs` with `scale` and `amax_in` after its inputs, and `amax` and `scale_inv` after its outputs.
TensorSpecs with_fp8_tensors(const Case& c, TensorSpecs specs, const LargestResult& largest_result);

/// A scale for results up to `largest`: a power of two, so that ties occur, or any number; some overflow.
double draw_fp8_scale(const Random& random, DType fp8, double largest);

void check_fp8_inputs(const Case& c, const Tensors& inputs);

/// For an op whose result is the stored tensor `r`: fills expected[name], `amax` and `scale_inv`, all
/// bit-exact. The product with `scale` is rounded to f32 first, by definition.
void cast_exact(const Case& c, const Tensors& inputs, const Model& model, const Tensor& r,
                const std::string& name, Expected& expected);

/// For an op that has left the value and bound of r in expected[name]: scales them, and fills `amax` and
/// `scale_inv`.
void cast_bounded(const Case& c, const Tensors& inputs, const Model& model, const std::string& name,
                  Expected& expected);

}  // namespace karat
