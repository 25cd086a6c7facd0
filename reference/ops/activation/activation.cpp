// activation_fwd:  y = f(x)          gated, with x = [a, g]:  y = f(a) * g
// activation_bwd:  dx = dy * f'(x)   gated:                   dx = [dy * g * f'(a), dy * f(a)]
// activation_kinds.cpp has the functions and their error model.
#include "reference/ops/activation/activation_kinds.h"
#include "reference/ops/cast/fp8_output.h"

namespace karat {
namespace {

/// Plain relu is exact, as quantize is. It becomes a bound of 0, so that a zero may have either sign.
void expect_relu(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Tensor r = inputs.at("x");
  const bool keeps_nan = c.is("relu_nan", "propagate");
  parallel_for(r.size(), [&](int64_t i) {
    if (r[i] <= 0 || (std::isnan(r[i]) && !keeps_nan)) r.set_code(i, 0);
  });
  cast_exact(c, inputs, model, r, "y", expected);
  Expectation& y = expected.at("y");
  const Tensor bits = std::exchange(y.bits, {});
  y.make_bounded();
  parallel_for(y.size(), [&](int64_t i) {
    y.value[i] = bits[i];
    y.bound[i] = 0;
  });
}

}  // namespace

void activation_fwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  if (c.is("kind", "relu")) return expect_relu(c, inputs, model, expected);
  expect_activation(c, inputs, model, expected.at("y"));
  cast_bounded(c, inputs, model, "y", expected);
}

void activation_bwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  expect_activation(c, inputs, model, expected.at("dx"));
  cast_bounded(c, inputs, model, "dx", expected);
}

}  // namespace karat
