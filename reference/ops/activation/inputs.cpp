// The inputs of the activations that a value class alone does not make.
#include "reference/ops/activation/activation.h"

namespace karat {
namespace {

/// Normal values are spread so that some lie beyond the limit.
void make_clamped_x(Tensor& x, const InputContext& context, const Magnitudes& magnitudes) {
  fill_from_class(x, context, magnitudes);
  if (context.values.name != "normal") return;
  const double spread = power_of_two(std::clamp(exponent_of(context.c.real("limit")), -4, 4));
  parallel_for(x.size(), [&](int64_t i) { x.set(i, x[i] * spread); });
}

}  // namespace

TensorSpecs activation_inputs(const Case& c, bool is_gradient) {
  const DType dtype = c.dtype("dtype");
  TensorSpecs specs = {input("x", dtype, {c.dim("rows"), activation_width(c)})};
  if (is_gradient) specs.insert(specs.begin(), input("dy", dtype, {c.dim("rows"), c.dim("cols")}));
  const int factors = (is_squared(c) ? 2 : 1) + (is_gated(c) ? 1 : 0);
  const bool has_f16 = dtype == DType::f16 || c.dtype("out_dtype") == DType::f16;
  const Magnitudes magnitudes = {.tiny_exponent = (has_f16 ? -15 : -126) / factors,
                                 .huge_exponent = std::min((has_f16 ? 14 : 120) / factors, 60)};
  for (TensorSpec& spec : specs) spec.magnitudes = magnitudes;
  if (is_clamped(c))
    specs.back().make = [magnitudes](Tensor& x, const InputContext& context) {
      make_clamped_x(x, context, magnitudes);
    };
  return specs;
}

double largest_activation_result(const Case& c, const Tensors& inputs) {
  const Tensor& x = inputs.at("x");
  const Tensor* dy = inputs.contains("dy") ? &inputs.at("dy") : nullptr;
  const int64_t cols = c["cols"];
  const bool gated = is_gated(c);
  const bool squared = is_squared(c);
  const GateColumns columns(c, cols);
  const double limit = is_clamped(c) ? c.real("limit") : kInfinity;
  const double offset = is_clamped(c) ? std::abs(c.real("offset")) : 0;
  double largest = 0;
  // Each function is taken as |x| or x^2: inputs must not depend on the machine's exp.
  const int64_t count = c["rows"] * cols;
  for (int64_t i = 0; i < count; ++i) {
    const double a = std::min(std::abs(x[columns.activated(i)]), limit);
    const double slope = squared ? a : 1;
    const double value = slope * a;
    const double g = gated ? std::min(std::abs(x[columns.linear(i)]), limit) + offset : 1;
    const double size =
        dy == nullptr ? value * g : std::abs((*dy)[i]) * std::max(slope * g, gated ? value : 0);
    if (size < 0x1p127) largest = std::max(largest, size);
  }
  return largest;
}

}  // namespace karat
