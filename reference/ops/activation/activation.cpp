// activation_fwd:  y = f(x)          gated, with x = [a, g]:  y = f(a) * g
// activation_bwd:  dx = dy * f'(x)   gated:                   dx = [dy * g * f'(a), dy * f(a)]
// activation_kinds.cpp has the functions, and the clamps of swiglu_clamped.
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

GateColumns::GateColumns(const Case& c, int64_t cols) : cols_(cols) {
  if (!is_gated(c)) return;
  const std::string layout = c.params.contains("gate_layout") ? c.text("gate_layout") : "act_first";
  if (layout == "interleaved") {
    step_ = 2;
    distance_ = 1;
  } else {
    skipped_ = cols;
    distance_ = layout == "act_first" ? cols : -cols;
  }
}

Lines GateColumns::activated(Lines lines) const {
  for (int64_t& start : lines.starts) start = activated(start);
  lines.step = step_;
  return lines;
}

Lines GateColumns::linear(const Lines& lines) const { return activated(lines).shifted(distance_); }

void expect_activation(const Case& c, const Tensors& inputs, const Model& model, CastOutput& output) {
  const Precision precision(model, c.dtype("dtype"));
  const Activation f(c, precision);
  const GateColumns columns(c, c["cols"]);
  const bool gated = is_gated(c);
  const bool is_gradient = inputs.contains("dy");
  for_each_patch(c["rows"], c["cols"], [&](const Lines& lines) {
    const Estimates a = precision.input(inputs, "x", columns.activated(lines));
    const Estimates g = gated ? precision.input(inputs, "x", columns.linear(lines)) : Estimates{};
    if (!is_gradient) return output.store(gated ? f.value(a) * f.linear(g) : f.value(a), lines);
    const Estimates dy = precision.input(inputs, "dy", lines);
    output.store(f.gradient(dy, a, gated ? &g : nullptr), columns.activated(lines));
    if (gated) output.store(f.linear_gradient(dy, a, g), columns.linear(lines));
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
