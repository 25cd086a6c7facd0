// layernorm_fwd, per row:   mu = mean t     rsigma = 1 / sqrt(mean (t - mu)^2 + epsilon)
//                           y = (t - mu) * rsigma * g + beta
// rmsnorm_fwd is the same with mu = 0 and no beta. t is x, plus the residual if there is one. A gate
// multiplies t or y, and modulation comes last: y * (1 + mod_scale) + mod_shift.
//
// A kernel's mean is off by some d in proportion to mean |x|. That reaches y directly, and the variance as
// d^2 (two passes) or 2 d sigma (running or merged moments). mean x^2 - mu^2 is off by d * mu, and fails.
#include "reference/model/gates.h"
#include "reference/ops/cast/fp8_output.h"
#include "reference/ops/norm/norm_rows.h"

namespace karat {
namespace {

/// A rounding that is part of the definition. It leaves no error unless x lies close to a tie.
Estimates rounded_to(DType dtype, Estimates x) {
  const Doubles limit = x.limit();
  for (int64_t i = 0; i < limit.size(); ++i) {
    const double value = round_to(dtype, x.value(i));
    const double error = limit(i) == 0 ? 0
                                       : std::max(round_to(dtype, x.value(i) + limit(i)) - value,
                                                  value - round_to(dtype, x.value(i) - limit(i)));
    x.value(i) = value;
    x.bound(i) = x.drift(i) = error;
    x.variance(i) = 0;
    if (!std::isfinite(error)) x.leave_unspecified(i);
  }
  return x;
}

class Forward {
 public:
  Forward(const Case& c, const Tensors& inputs, const Model& model)
      : case_(c),
        inputs_(inputs),
        precision_(model, c.dtype("dtype")),
        of_statistics_(precision_),
        cols_(c["cols"]),
        g_(rounded(norm_gains(c, inputs, precision_))),
        beta_(is_layernorm(c) ? input("beta", Lines::run(0, cols_)) : Estimates{}) {
    // Even unfused code has to keep its squares from overflowing f16.
    of_statistics_.largest = Precision(model).largest;
  }

  /// What is normalised.
  [[nodiscard]] Estimates t(const Lines& lines) const {
    Estimates t = precision_.input(inputs_, "x", lines);
    if (inputs_.contains("residual")) t = with_residual(t, precision_.input(inputs_, "residual", lines));
    if (is_gated("before")) t = gated(t, lines);
    t = in(of_statistics_, std::move(t));
    const Mask is_open = lacks_statistics(t.value, precision_.model);
    return unspecified_where(is_open, std::move(t));
  }

  [[nodiscard]] Estimates y(Estimates deviations, const Estimates& rsigma, const Lines& lines) const {
    Estimates y = in(precision_, std::move(deviations)) * rsigma;
    if (case_.flag("round_before_gain")) y = rounded_to(case_.dtype("weight_dtype"), rounded(std::move(y)));
    y = y * g_;
    if (is_layernorm(case_)) y = rounded(std::move(y)) + rounded(beta_);
    if (is_gated("after")) y = gated(y, lines);

    Lines mod_lines = lines;
    for (int64_t& start : mod_lines.starts) start = start / cols_ / case_["rows_per_mod"] * cols_;
    if (inputs_.contains("mod_scale")) y = y * one_plus(input("mod_scale", mod_lines));
    return inputs_.contains("mod_shift") ? y + input("mod_shift", mod_lines) : y;
  }

 private:
  [[nodiscard]] Estimates input(const char* name, const Lines& lines) const {
    return finite(precision_.input(inputs_, name, lines));
  }

  [[nodiscard]] Estimates with_residual(const Estimates& x, const Estimates& residual) const {
    if (case_.is("norm_input", "exact")) return x + residual;
    const Estimates sum =
        with_drift(precision_.exact(rn_f32(x.value + residual.value)), x.bound + residual.bound);
    return rounded_to(case_.dtype("residual_dtype"), sum);
  }

  [[nodiscard]] bool is_gated(const char* where) const {
    return inputs_.contains("gate") && case_.is("gate_at", where);
  }

  [[nodiscard]] Estimates gated(const Estimates& x, const Lines& lines) const {
    const Estimates z = input("gate", lines);
    return case_.is("gate_kind", "silu") ? product(x, z, sigmoid(z)) : x * sigmoid(z);
  }

  const Case& case_;
  const Tensors& inputs_;
  const Precision precision_;
  Precision of_statistics_;
  const int64_t cols_;
  const Estimates g_, beta_;
};

void expect_residual_out(const Tensors& inputs, const Model& model, Expectation& output) {
  const Tensor &x = inputs.at("x"), &residual = inputs.at("residual");
  Tensor& bits = output.make_exact();
  for_each_patch(1, x.size(), [&](const Lines& lines) {
    store(rn_f32(load(x, lines) + load(residual, lines)), lines, bits);
  });
  excuse_flushed(output, model, [&](int64_t i) {
    return is_f32_subnormal(x[i]) || is_f32_subnormal(residual[i]) || is_f32_subnormal(x[i] + residual[i]);
  });
}

}  // namespace

void norm_fwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  if (inputs.contains("residual")) expect_residual_out(inputs, model, expected.at("residual_out"));
  const Forward forward(c, inputs, model);
  const double epsilon = c.real("epsilon");
  CastOutput y_output(c, inputs, model, "y", expected);
  Expectation* mu_output = is_layernorm(c) ? &bounded_sum(expected, "mu") : nullptr;
  Expectation& rsigma_output = bounded(expected, "rsigma");

  for_each_block(c["rows"], c["cols"], [&](int64_t first, int64_t end) {
    const Lines lines = Lines::rows(first, end, c["cols"]);
    Estimates t = forward.t(lines);
    if (mu_output != nullptr) {
      const Estimates mu = mean(t);
      store(mu, Lines::run(first, end), *mu_output);
      t = t - mu;
    }
    const Estimates rsigma = rsqrt(rounded(mean(square(t))) + epsilon, epsilon);
    store(rsigma, Lines::run(first, end), rsigma_output);
    y_output.store(forward.y(std::move(t), rsigma, lines), lines);
  });
  y_output.finish();
}

}  // namespace karat
