// activation_fwd:  y = f(x)          gated, with x = [a, g]:  y = f(a) * g
// activation_bwd:  dx = dy * f'(x)   gated:                   dx = [dy * g * f'(a), dy * f(a)]
// activation_kinds.cpp has the functions.
#include <utility>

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

void expect_activation(const Case& c, const Tensors& inputs, const Model& model, CastOutput& output) {
  const Precision precision(model, c.dtype("dtype"));
  const Activation f(c, precision);
  const int64_t cols = c["cols"];
  const bool gated = is_gated(c);
  const bool is_gradient = inputs.contains("dy");
  for_each_patch(c["rows"], cols, [&](const Lines& lines) {
    Lines a_lines = lines;
    for (int64_t& start : a_lines.starts) start = activated_index(start, cols, gated);
    const Estimates a = precision.input(inputs, "x", a_lines);
    const Estimates g = gated ? precision.input(inputs, "x", a_lines.shifted(cols)) : Estimates{};
    if (!is_gradient) return output.store(gated ? f.value(a) * g : f.value(a), lines);
    const Estimates dy = precision.input(inputs, "dy", lines);
    output.store(f.gradient(dy, a, gated ? &g : nullptr), a_lines);
    if (gated) output.store(dy * f.value(a), a_lines.shifted(cols));
  });
}

void activation_fwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  if (c.is("kind", "relu")) return expect_relu(c, inputs, model, expected);
  CastOutput y(c, inputs, model, "y", expected);
  expect_activation(c, inputs, model, y);
  y.finish();
}

void activation_bwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  CastOutput dx(c, inputs, model, "dx", expected);
  expect_activation(c, inputs, model, dx);
  dx.finish();
}

}  // namespace karat
