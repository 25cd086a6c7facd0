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
  for_each_patch(1, y.size(),
                 [&](const Lines& lines) { store(rn_f32(load(x, lines) * scale_inv), lines, y); });
  excuse_flushed(expected.at("y"), model, [&](int64_t i) {
    return is_f32_subnormal(scale_inv) || is_f32_subnormal(x[i] * scale_inv);
  });
}

}  // namespace karat
