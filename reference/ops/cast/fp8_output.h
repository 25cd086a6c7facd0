// The FP8 output form, which an op gains when its `out_dtype` is e4m3 or e5m2. With r the unrounded result:
//
//   stored    = rn_fp8(r * scale)          saturating unless saturate=false
//   amax      = max(amax_in, max |r|)      before scaling; NaN is skipped unless amax_nan=propagate
//   scale_inv = rn_f32(1 / scale)
//
// Every function here does the plain thing, or nothing, for any other `out_dtype`.
#pragma once

#include "reference/model/amax.h"
#include "reference/ops/cast/cast.h"

namespace karat {

/// For an op whose result is the stored tensor `r`: fills expected[name], `amax` and `scale_inv`, all
/// bit-exact. The product with `scale` is rounded to f32 first, by definition.
void cast_exact(const Case& c, const Tensors& inputs, const Model& model, const Tensor& r,
                const std::string& name, Expected& expected);

/// The output `name` of an op that computes r, with `amax` and `scale_inv`.
class CastOutput {
 public:
  CastOutput(const Case& c, const Tensors& inputs, const Model& model, const std::string& name,
             Expected& expected);

  /// Takes a part of r, from any thread.
  void store(Estimates r, const Lines& lines);
  void finish();

 private:
  const Case& case_;
  const Tensors& inputs_;
  const Precision f32_;
  const bool is_scaled_;
  Expected& expected_;
  Expectation& output_;
  Amax amax_;
};

/// One correctly rounded f32 operation on each element.
inline Doubles rn_f32(const Doubles& x) { return x.cast<float>().cast<double>(); }

}  // namespace karat
