// The inputs of the norms that a value class alone does not make.
#include "reference/ops/norm/norm.h"

namespace karat {
namespace {

struct RowMoments {
  double mean = 0;
  double mean_square = 0;
  double variance = 0;

  RowMoments(const Tensor& x, int64_t row) {
    const int64_t cols = x.shape()[1];
    for (int64_t i = row * cols; i < (row + 1) * cols; ++i) {
      mean += x[i];
      mean_square += x[i] * x[i];
    }
    const auto count = static_cast<double>(cols);
    mean /= count;
    mean_square /= count;
    for (int64_t i = row * cols; i < (row + 1) * cols; ++i) variance += (x[i] - mean) * (x[i] - mean);
    variance /= count;
  }

  /// What epsilon is added to.
  [[nodiscard]] double spread(bool centered) const { return centered ? variance : mean_square; }
};

/// Even the cube of rsigma then stays within f32.
constexpr int kLargestExponent = 30;
/// From about 2^16, the error that an f32 mean may have exceeds a unit spread, and any result would pass.
constexpr int kLargestOffsetExponent = 14;

/// From the case's class. A special value spoils its row, so every other row gets none and has to survive.
void fill_norm_rows(Tensor& matrix, const InputContext& context, const Magnitudes& magnitudes) {
  fill_from_class(matrix, context, magnitudes);
  if (!context.values.is_special()) return;
  const int64_t cols = matrix.shape()[1];
  parallel_for(matrix.size(), [&](int64_t i) {
    if ((i / cols + context.values.seed) % 2 == 0) matrix.set(i, context.random.normal(i));
  });
}

void make_x(Tensor& x, const InputContext& context) {
  const int huge = context.values.name == "offset" ? kLargestOffsetExponent : kLargestExponent;
  fill_norm_rows(x, context, {.tiny_exponent = -kLargestExponent, .huge_exponent = huge});
}

/// Gates and modulation.
void make_factor(Tensor& factor, const InputContext& context) {
  fill_norm_rows(factor, context, {.tiny_exponent = -10, .huge_exponent = 6});
}

/// A statistic that the forward pass would have saved.
template <class Statistic>
void make_saved(Tensor& tensor, const InputContext& context, Statistic statistic) {
  const Tensor& x = context.earlier.at("x");
  parallel_for(tensor.size(), x.shape()[1],
               [&](int64_t row) { tensor.set(row, statistic(RowMoments(x, row))); });
}

}  // namespace

TensorSpec norm_x(const Case& c) {
  TensorSpec x = input("x", c.dtype("dtype"), {c.dim("rows"), c.dim("cols")});
  x.make = make_x;
  return x;
}

TensorSpec norm_weight(const Case& c, std::string name) {
  TensorSpec weight = input(std::move(name), c.dtype("weight_dtype"), {c.dim("cols")});
  // One infinite weight spoils every row's gradient, and the amax of an FP8 output.
  weight.make = [](Tensor& tensor, const InputContext& context) {
    InputContext finite = context;
    if (context.values.is_special()) finite.values.name = "outliers";
    fill_from_class(tensor, finite, {.tiny_exponent = -10, .huge_exponent = 6});
  };
  return weight;
}

TensorSpecs norm_fusion_inputs(const Case& c) {
  const DType dtype = c.dtype("dtype");
  const DimExprs shape = {c.dim("rows"), c.dim("cols")};
  const DimExprs mod_shape = {ceil_div(c.dim("rows"), c["rows_per_mod"]), c.dim("cols")};
  TensorSpecs specs = {input("residual", c.dtype("residual_dtype"), shape), input("gate", dtype, shape),
                       input("mod_scale", dtype, mod_shape), input("mod_shift", dtype, mod_shape)};
  for (TensorSpec& spec : specs) {
    spec.optional = true;
    spec.make = spec.name == "residual" ? make_x : make_factor;
  }
  return specs;
}

double largest_norm_result(const Case& c, const Tensors& inputs) {
  // A special value leaves its row unspecified, and should not set the scale of the others.
  const auto largest = [&](const char* name) {
    return inputs.contains(name) ? std::min(inputs.at(name).largest_finite(), 256.0) : 0;
  };
  const double beta = inputs.contains("beta") ? inputs.at("beta").largest_finite() : 0;
  const double plain =
      2 * ((c.flag("zero_centered_gamma") ? 1 : 0) + inputs.at("gamma").largest_finite()) + beta;
  const bool is_gated = inputs.contains("gate") && c.is("gate_at", "after") && c.is("gate_kind", "silu");
  return plain * (is_gated ? largest("gate") : 1) * (1 + largest("mod_scale")) + largest("mod_shift");
}

void make_norm_dy(Tensor& dy, const InputContext& context) {
  fill_norm_rows(dy, context, {.tiny_exponent = -20, .huge_exponent = 8});
}

void make_mu(Tensor& mu, const InputContext& context) {
  make_saved(mu, context, [](const RowMoments& row) { return row.mean; });
}

void make_rsigma(Tensor& rsigma, const InputContext& context) {
  make_saved(rsigma, context, [centered = is_layernorm(context.c)](const RowMoments& row) {
    return 1 / std::sqrt(row.spread(centered) + kDefaultEpsilon);
  });
}

}  // namespace karat
