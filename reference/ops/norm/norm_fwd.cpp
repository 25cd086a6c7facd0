// layernorm_fwd, per row:   mu = mean x     rsigma = 1 / sqrt(mean (x - mu)^2 + epsilon)
//                           y = (x - mu) * rsigma * g + beta
// rmsnorm_fwd is the same with mu = 0 and no beta.
//
// A kernel's mean is off by some d in proportion to mean |x|. That reaches y directly, and the variance as
// d^2 (two passes) or 2 d sigma (running or merged moments). mean x^2 - mu^2 is off by d * mu, and fails.
#include "reference/ops/cast/fp8_output.h"
#include "reference/ops/norm/norm_rows.h"

namespace karat {

void norm_fwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Precision precision(model, c.dtype("dtype"));
  // Even unfused code has to keep its squares from overflowing f16.
  Precision of_statistics = precision;
  of_statistics.largest = Precision(model).largest;

  const bool centered = is_layernorm(c);
  const int64_t cols = c["cols"];
  const double epsilon = c.real("epsilon");
  const Estimates g = rounded(norm_gains(c, inputs, precision));
  const Estimates beta =
      centered ? finite(precision.input(inputs, "beta", Lines::run(0, cols))) : Estimates{};
  CastOutput y_output(c, inputs, model, "y", expected);
  Expectation* mu_output = centered ? &bounded_sum(expected, "mu") : nullptr;
  Expectation& rsigma_output = bounded(expected, "rsigma");

  for_each_block(c["rows"], cols, [&](int64_t first, int64_t end) {
    const Lines lines = Lines::rows(first, end, cols);
    Estimates x = of_statistics.input(inputs, "x", lines);
    const Mask is_open = lacks_statistics(x.value, model);
    x = unspecified_where(is_open, std::move(x));
    if (centered) {
      const Estimates mu = mean(x);
      store(mu, Lines::run(first, end), *mu_output);
      x = x - mu;
    }
    const Estimates rsigma = rsqrt(rounded(mean(square(x))) + epsilon, epsilon);
    store(rsigma, Lines::run(first, end), rsigma_output);
    const Estimates y = in(precision, std::move(x)) * rsigma * g;
    y_output.store(centered ? rounded(y) + rounded(beta) : y, lines);
  });
  y_output.finish();
}

}  // namespace karat
