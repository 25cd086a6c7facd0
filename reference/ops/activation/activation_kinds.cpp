// Every smooth function is f(x) = x * p(x), with f'(x) = p(x) + x * p'(x), for a step p that rises from 0 to
// 1:
//
//   silu, qgelu, gelu   p = sig(t), where t is x, 1.702 x and 2 sqrt(2/pi) (x + 0.044715 x^3)
//   gelu_erf            p = Phi(x)
//   swiglu_clamped      p = sig(slope x), at x = min(a, limit); the gate is clamp(g, -limit, limit) + offset
//
// Kernels commonly form the two gelu steps as (1 + tanh) / 2 and (1 + erf) / 2, and every 1 - p by
// subtraction. Those errors are absolute. They end where the step is so near 0 or 1 that any f32 code has
// reached it exactly.
#include "reference/ops/activation/activation_kinds.h"

#include <numbers>

namespace karat {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

constexpr double kLargestActivated = 1e19;  ///< beyond it x^2 nears the end of f32
constexpr double kSaturated = 0x1p-64;

int function_index(const Case& c) {
  if (is_clamped(c)) return 1;
  const Names& kinds = is_gated(c) ? kGatedKinds : kPlainKinds;
  return static_cast<int>(std::find(kinds.begin(), kinds.end(), c.text("kind")) - kinds.begin());
}

/// The error of a step that a kernel takes from a number near 1, given the smaller of p and 1 - p.
Doubles cancellation(const Doubles& tail, double error) { return (tail < kSaturated).select(tail, error); }

/// A NaN stays one.
Estimates clamped(Estimates x, double lowest, double highest) {
  const Mask is_beyond = x.value - x.bound > highest || x.value + x.bound < lowest;
  x.value = x.value.unaryExpr([=](double each) { return std::clamp(each, lowest, highest); });
  return exact_where(is_beyond, std::move(x));
}

/// A gradient is 0 where its input is `excess` beyond a clamp. Kernels differ exactly at the clamp, and on
/// whether they select that 0 or multiply by it.
Estimates zero_beyond(const Doubles& excess, Estimates gradient) {
  const Mask is_open =
      excess == 0 || (excess > 0 && !(gradient.most() < gradient.precision->largest)) || excess.isNaN();
  return unspecified_where(is_open, zero_where(excess > 0, std::move(gradient)));
}

}  // namespace

Activation::Activation(const Case& c, const Precision& precision)
    : precision_(precision),
      function_(static_cast<Function>(function_index(c))),
      clamp_(is_clamped(c) ? std::optional(Clamp{c.real("limit"), c.real("offset")}) : std::nullopt),
      slope_(clamp_                         ? c.real("slope")
             : function_ == Function::gelu  ? 2 * sqrt2 * inv_sqrtpi
             : function_ == Function::qgelu ? 1.702
                                            : 1),
      is_defined_everywhere_(c.is("kind", "relu")),
      relu_at_nan_(c.params.contains("relu_nan") && c.is("relu_nan", "propagate") ? kNaN : 0),
      // The tanh instruction behind fast math is good to 2^-11, and any sigmoid may be (1 + tanh) / 2.
      tanh_error_(precision.model.allows(Allowance::fast_math) ? 0x1.1p-12 + precision.function
                  : function_ == Function::gelu                ? precision.function
                                                               : 0),
      lost_step_(4 / precision.largest + precision.underflow) {}

Estimates Activation::value(const Estimates& x) const {
  return clamp_ ? unclamped_value(clamped(x, -kInfinity, clamp_->limit)) : unclamped_value(x);
}

Estimates Activation::linear(const Estimates& g) const {
  return clamp_ ? clamped(g, -clamp_->limit, clamp_->limit) + clamp_->offset : g;
}

Estimates Activation::gradient(const Estimates& dy, const Estimates& x, const Estimates* gate) const {
  if (!clamp_) return unclamped_gradient(dy, x, gate);
  const Estimates factor = linear(*gate);
  return zero_beyond(x.value - clamp_->limit,
                     unclamped_gradient(dy, clamped(x, -kInfinity, clamp_->limit), &factor));
}

Estimates Activation::linear_gradient(const Estimates& dy, const Estimates& a, const Estimates& g) const {
  return clamp_ ? zero_beyond(g.value.abs() - clamp_->limit, dy * value(a)) : dy * value(a);
}

Estimates Activation::unclamped_value(const Estimates& x) const {
  if (!is_rectified()) return in_range(x, rounded(x * step(x.value, false).p));
  const Estimates positive = rectified(x.value, x.value);
  return in_range(x, function_ == Function::relu ? positive : square(positive));
}

Estimates Activation::unclamped_gradient(const Estimates& dy, const Estimates& x,
                                         const Estimates* gate) const {
  const auto multiply = [&](const Estimates& factor, const Estimates& slope) {
    return gate != nullptr ? product(factor, in_range(x, slope), *gate) : factor * in_range(x, slope);
  };
  const auto times = [&](const Estimates& slope) { return multiply(dy, slope); };
  if (function_ == Function::srelu) {
    const Estimates positive = rectified(x.value, x.value);
    return either(times(positive * 2), multiply(dy * 2, positive));
  }
  if (function_ == Function::relu) {
    const Doubles may_be_flushed = (x.value > 0 && x.bound > 0).cast<double>();
    return times(with_drift(rectified(x.value, Doubles::Ones(x.rows(), x.cols())), may_be_flushed));
  }
  const auto [p, x_dp] = step(x.value, true);
  const Estimates slope = rounded(p) + rounded(x_dp, 2);
  Estimates result = times(slope);
  // The slope is a multiple of p. If dy meets p first, the other factors magnify what that loses to
  // underflow.
  Doubles others = (p.value > 0).select(slope.value.abs() / p.value, 0);
  if (gate != nullptr) others *= gate->value.abs().max(1);
  const Doubles lost = result.value.abs().min(others * precision_.underflow);
  return with_drift(std::move(result), lost);
}

Estimates Activation::in_range(const Estimates& x, Estimates result) const {
  return is_defined_everywhere_ ? result
                                : unspecified_where(x.value.abs() > kLargestActivated, std::move(result));
}

Estimates Activation::rectified(const Doubles& x, const Doubles& where_positive) const {
  return precision_.exact(x.isNaN().select(relu_at_nan_, (x > 0).select(where_positive, 0)));
}

Activation::Step Activation::step(const Doubles& x, bool wants_slope) const {
  // From here on the step is exactly 0 or 1 even in fp64, and it does not matter what its argument does.
  const double reach = function_ == Function::gelu       ? 30
                       : function_ == Function::gelu_erf ? 40
                                                         : 750 / std::min(slope_, 1.0);
  const Estimates near =
      precision_.exact(x.unaryExpr([=](double each) { return std::clamp(each, -reach, reach); }));
  return function_ == Function::gelu_erf ? normal_step(near, wants_slope) : sigmoid_step(near, wants_slope);
}

Activation::Step Activation::sigmoid_step(const Estimates& x, bool wants_slope) const {
  const bool is_gelu = function_ == Function::gelu;
  const Estimates linear = x * slope_;
  const Estimates cubic = is_gelu ? square(x) * 0.044715 * linear : Estimates{};
  const Estimates t = rounded(is_gelu ? linear + cubic : linear, 2);  // the change of base for exp2

  const Doubles e = t.value.unaryExpr([](double each) { return std::exp(-std::abs(each)); });
  const Doubles tail = e / (1 + e);
  const Doubles p = (t.value < 0).select(tail, 1 / (1 + e));
  const Doubles slope = tail / (1 + e) * (t.bound + precision_.function).exp();
  const Doubles from_exp = slope * precision_.function;
  Doubles from_quotient = p * (precision_.unit + precision_.function);
  if (tanh_error_ > 0) from_quotient = from_quotient.max(cancellation(tail, tanh_error_));
  Step result = {.p = function_of(t, p, slope, from_exp + from_quotient + lost_step_)};
  if (!wants_slope) return result;

  const Doubles q = (t.value < 0).select(1 / (1 + e), tail);
  const Doubles from_difference = (q < kSaturated).select(q, from_quotient + lost_step_ + precision_.unit);
  const Estimates x_dt = is_gelu ? linear + cubic * 3 : linear;
  result.x_dp = x_dt * result.p * function_of(t, q, slope, from_exp + from_difference);
  return result;
}

Activation::Step Activation::normal_step(const Estimates& x, bool wants_slope) const {
  const Doubles tail = x.value.unaryExpr([](double each) { return std::erfc(std::abs(each) / sqrt2) / 2; });
  const Doubles p = (x.value < 0).select(tail, 1 - tail);
  const Estimates zero = precision_.exact(Doubles::Zero(1, 1));
  const Estimates density = exp_minus(rounded(square(x) * -0.5, 2), zero) * (inv_sqrtpi / sqrt2);
  // erfc is allowed twice the error of exp, as in CUDA.
  const Doubles from_erf = cancellation(tail, 2 * precision_.function).max(2 * precision_.function * p);
  Step result = {.p = function_of(rounded(x, 3), p, density.most(), from_erf + lost_step_)};
  if (!wants_slope) return result;
  // The slope is 1/2 + erf/2 + x * p' in any order, so the last term may be rounded beside 1/2.
  const Estimates x_dp = x * density;
  result.x_dp = with_drift(x_dp, x_dp.value.abs().min(precision_.unit) + x.value.abs() * lost_step_);
  return result;
}

}  // namespace karat
