// layernorm_fwd, per row:   mu = mean x     rsigma = 1 / sqrt(mean (x - mu)^2 + epsilon)
//                           y = (x - mu) * rsigma * g + beta
// rmsnorm_fwd is the same with mu = 0 and no beta.
//
// A kernel's mean is off by some d in proportion to mean |x|. That reaches y directly, and the variance as
// d^2 (two passes) or 2 d sigma (running or merged moments). mean x^2 - mu^2 is off by d * mu, and fails.
#include "reference/ops/cast/fp8_output.h"
#include "reference/ops/norm/norm_errors.h"

namespace karat {
namespace {

struct Statistics {
  Estimate mu;
  Estimate rsigma;
  bool is_specified = false;
};

class Forward {
 public:
  Forward(const Case& c, const Tensors& inputs, const Model& model, Expected& expected)
      : model_(model),
        rounding_(c, model),
        centered_(is_layernorm(c)),
        cols_(c["cols"]),
        epsilon_(c.real("epsilon")),
        x_(inputs.at("x")),
        beta_(centered_ ? &inputs.at("beta") : nullptr),
        gains_(norm_gains(c, inputs.at("gamma"), rounding_)),
        y_(bounded_output(expected, "y")),
        mu_(centered_ ? &bounded_output(expected, "mu") : nullptr),
        rsigma_(bounded_output(expected, "rsigma")) {}

  void compute(int64_t row) const {
    const auto [mu, rsigma, is_specified] = statistics(RowMoments(x_, row));
    if (centered_) expect(*mu_, row, mu, is_specified);
    expect(rsigma_, row, rsigma, is_specified);
    for (int64_t j = 0; j < cols_; ++j) {
      const double deviation = x_[row * cols_ + j] - mu.value;
      const Estimate n = rounding_.product({deviation, mu.bound}, rsigma, 2);
      const Estimate scaled = rounding_.product(n, gains_[j], 2);
      const double beta = centered_ ? (*beta_)[j] : 0;
      const double magnitude = scaled.largest() + std::abs(beta);
      expect(y_, row * cols_ + j, {scaled.value + beta, scaled.bound + rounding_.step * magnitude},
             is_specified && std::max(magnitude, std::abs(deviation)) < rounding_.largest);
    }
  }

 private:
  [[nodiscard]] Statistics statistics(const RowMoments& moments) const {
    const double d = rounding_.mean * moments.mean_magnitude + rounding_.step * std::abs(moments.mean) +
                     rounding_.underflow;
    const double spread = moments.spread(centered_);
    // A mean square may be formed as variance + mu^2.
    const double from_mean = 2 * d * std::sqrt(spread) + d * d;
    const double error =
        from_mean + (rounding_.mean + 4 * rounding_.step) * (spread + d * d) + 2 * rounding_.underflow;
    const double lowest = std::max(spread - error, 0.0) + epsilon_;
    const double highest = spread + error + epsilon_;

    // The reciprocal root is convex, so its upper end is the farther one unless the variance stops at 0.
    const double rsigma = 1 / std::sqrt(spread + epsilon_);
    const double largest = 1 / std::sqrt(lowest);
    const double rsigma_error = std::max(largest - rsigma, rsigma - 1 / std::sqrt(highest)) +
                                (2 * model_.function() + 2 * rounding_.step) * largest + rounding_.underflow;
    return {.mu = centered_ ? Estimate{moments.mean, d} : Estimate{},
            .rsigma = {rsigma, rsigma_error},
            .is_specified = lowest >= 0x1p-126 && !model_.may_overflow(highest) &&
                            !model_.may_overflow(moments.mean_square * static_cast<double>(cols_))};
  }

  const Model& model_;
  NormRounding rounding_;
  bool centered_;
  int64_t cols_;
  double epsilon_;
  const Tensor& x_;
  const Tensor* beta_;
  std::vector<Estimate> gains_;
  Expectation& y_;
  Expectation* mu_;
  Expectation& rsigma_;
};

}  // namespace

void norm_fwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  const Forward forward(c, inputs, model, expected);
  parallel_for(c["rows"], c["cols"], [&](int64_t row) { forward.compute(row); });
  cast_bounded(c, inputs, model, "y", expected);
}

}  // namespace karat
