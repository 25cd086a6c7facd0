// quantize:   y = rn_fp8(rn_f32(x * scale)), with amax and scale_inv (fp8_output.h)
// dequantize: y = rn_out(rn_f32(x * scale_inv))
// The f32 rounding is part of both definitions, which makes them bit-exact.
#include "reference/ops/cast/fp8_output.h"

namespace karat {

void quantize_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  cast_exact(c, inputs, model, inputs.at("x"), "y", expected);
}

void dequantize_reference(const Case& /*c*/, const Tensors& inputs, const Model& model, Expected& expected) {
  const Tensor& x = inputs.at("x");
  const double scale_inv = inputs.at("scale_inv")[0];
  Tensor& y = expected.at("y").make_exact();
  parallel_for(y.size(), [&](int64_t i) { y.set(i, rn_f32(x[i] * scale_inv)); });
  excuse_flushed(expected.at("y"), model, [&](int64_t i) {
    return is_f32_subnormal(scale_inv) || is_f32_subnormal(x[i] * scale_inv);
  });
}

}  // namespace karat
