// The inputs of the activations that a value class alone does not make.
#include "reference/ops/activation/activation.h"

namespace karat {

TensorSpecs activation_inputs(const Case& c, bool is_gradient) {
  const DType dtype = c.dtype("dtype");
  TensorSpecs specs = {input("x", dtype, {c.dim("rows"), activation_width(c)})};
  if (is_gradient) specs.insert(specs.begin(), input("dy", dtype, {c.dim("rows"), c.dim("cols")}));
  const int factors = (is_squared(c) ? 2 : 1) + (is_gated(c) ? 1 : 0);
  const bool has_f16 = dtype == DType::f16 || c.dtype("out_dtype") == DType::f16;
  const Magnitudes magnitudes = {.tiny_exponent = (has_f16 ? -15 : -126) / factors,
                                 .huge_exponent = std::min((has_f16 ? 14 : 120) / factors, 60)};
  for (TensorSpec& spec : specs) spec.magnitudes = magnitudes;
  return specs;
}

double largest_activation_result(const Case& c, const Tensors& inputs) {
  const Tensor& x = inputs.at("x");
  const Tensor* dy = inputs.contains("dy") ? &inputs.at("dy") : nullptr;
  const int64_t cols = c["cols"];
  const bool gated = is_gated(c);
  const bool squared = is_squared(c);
  double largest = 0;
  // Each function is taken as |x| or x^2: inputs must not depend on the machine's exp.
  const int64_t count = c["rows"] * cols;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t at = activated_index(i, cols, gated);
    const double slope = squared ? std::abs(x[at]) : 1;
    const double value = slope * std::abs(x[at]);
    const double g = gated ? std::abs(x[at + cols]) : 1;
    const double size =
        dy == nullptr ? value * g : std::abs((*dy)[i]) * std::max(slope * g, gated ? value : 0);
    if (size < 0x1p127) largest = std::max(largest, size);
  }
  return largest;
}

}  // namespace karat
