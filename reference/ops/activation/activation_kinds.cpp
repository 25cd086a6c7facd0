// Every smooth function is f(x) = x * p(x), with f'(x) = p(x) + x * p'(x), for a step p that rises from 0 to
// 1:
//
//   silu, qgelu, gelu   p = sig(t), where t is x, 1.702 x and 2 sqrt(2/pi) (x + 0.044715 x^3)
//   gelu_erf            p = Phi(x)
//
// Kernels commonly form the two gelu steps as (1 + tanh) / 2 and (1 + erf) / 2, and every 1 - p by
// subtraction. Those errors are absolute. They end where the step is so near 0 or 1 that any f32 code has
// reached it exactly.
#include "reference/ops/activation/activation_kinds.h"

#include <numbers>

#include "reference/ops/estimate.h"

namespace karat {
namespace {

enum class Function : uint8_t { gelu, silu, qgelu, relu, srelu, gelu_erf };

constexpr double kLargestActivated = 1e19;  ///< beyond it x^2 nears the end of f32
constexpr double kSaturated = 0x1p-64;

Function function_of(const Case& c) {
  const Names& kinds = is_gated(c) ? kGatedKinds : kPlainKinds;
  return static_cast<Function>(std::find(kinds.begin(), kinds.end(), c.text("kind")) - kinds.begin());
}

struct Activated {
  Estimate value;
  Estimate slope;
  double slope_over_step = 0;  ///< |f' / p|
};

class Activation {
 public:
  Activation(const Case& c, const Model& model)
      : math_(model, c.dtype("dtype")),
        function_(function_of(c)),
        is_defined_everywhere_(c.is("kind", "relu")),
        relu_at_nan_(c.is("relu_nan", "propagate") ? kNaN : 0),
        // The tanh instruction behind fast math is good to 2^-11, and any sigmoid may be built on it.
        tanh_error_(model.allows(Allowance::fast_math) ? 0x1p-11 + math_.function
                    : function_ == Function::gelu      ? math_.function
                                                       : 0),
        lost_step_(4 / math_.largest + 2 * math_.underflow) {}

  Activated operator()(double x) const {
    if (std::abs(x) > kLargestActivated && !is_defined_everywhere_)
      return {Estimate::unspecified(), Estimate::unspecified()};
    if (function_ == Function::relu || function_ == Function::srelu) return rectified(x);
    if (std::isnan(x)) return {{kNaN, 0}, {kNaN, 0}};
    const Step step = function_ == Function::gelu_erf ? normal_step(x) : sigmoid_step(x);
    const double slope = step.p.value + step.x_dp.value;
    const double last_sum = 2 * math_.unit * (step.p.value + std::abs(step.x_dp.value));
    Estimate value = math_.product(math_.input(x), step.p);
    if (x != 0) value.bound += math_.underflow;  // x / 2 may come first
    return {value,
            {slope, step.p.bound + step.x_dp.bound + last_sum},
            step.p.value > 0 ? std::abs(slope) / step.p.value : 0};
  }

 private:
  struct Step {
    Estimate p;
    Estimate x_dp;  ///< x * p'(x)
  };

  [[nodiscard]] Activated rectified(double x) const {
    if (std::isnan(x)) return {{relu_at_nan_, 0}, {relu_at_nan_, 0}};
    if (x <= 0) return {};
    const Estimate input = math_.input(x);
    if (function_ == Function::relu) return {input, {1, input.bound > 0 ? 1.0 : 0.0}};
    return {math_.product(input, input), math_.product({2, 0}, input)};
  }

  /// The error of a step that a kernel takes from a number near 1, given the smaller of p and 1 - p.
  static double cancellation(double tail, double error) { return tail < kSaturated ? tail : error; }

  [[nodiscard]] Step sigmoid_step(double x) const {
    constexpr double kGeluFactor = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    const bool is_gelu = function_ == Function::gelu;
    const double linear = is_gelu ? kGeluFactor * x : function_ == Function::qgelu ? 1.702 * x : x;
    const double cubic = is_gelu ? 0.044715 * x * x * linear : 0;
    // Of t and of x * t': the constants, the products and the sum, and the change of base for exp2.
    const double t_unit = (is_gelu ? 8 : 4) * math_.unit;
    const double t = linear + cubic;
    const double e = std::exp(-std::abs(t));
    const double p = (t < 0 ? e : 1) / (1 + e);
    const double q = (t < 0 ? 1 : e) / (1 + e);
    const double tail = std::min(p, q);

    const double from_exp = e > 0 ? p * q * std::expm1(std::abs(t) * t_unit + math_.function) : 0;
    const double from_quotient = p * (math_.unit + math_.function);
    const double from_tanh = tanh_error_ > 0 ? cancellation(tail, tanh_error_) : 0;
    const double p_error = from_exp + std::max(from_quotient, from_tanh) + lost_step_;
    const double q_error = tail == q && q < kSaturated ? from_exp + q : p_error + math_.unit;

    const double x_dt = linear + 3 * cubic;
    const double pq_error = p * q_error + q * p_error + p_error * q_error;
    const double x_dp_error = pq_error + (p * q + pq_error) * (t_unit + 3 * math_.unit);
    return {{p, p_error}, {x_dt * p * q, e > 0 ? std::abs(x_dt) * x_dp_error + math_.underflow : 0}};
  }

  [[nodiscard]] Step normal_step(double x) const {
    const double tail = std::erfc(std::abs(x) / std::numbers::sqrt2) / 2;
    const double p = x < 0 ? tail : 1 - tail;
    const double x_dp = x * std::exp(-x * x / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
    // erfc is allowed twice the error of exp, as in CUDA.
    const double from_erf = std::max(cancellation(tail, 2 * math_.function), 2 * p * math_.function);
    const double p_error = 3 * math_.unit * std::abs(x_dp) + from_erf + lost_step_;
    if (x_dp == 0) return {{p, p_error}, {}};
    const double from_exp = std::expm1((2 * x * x + 3) * math_.unit + math_.function);
    // oneDNN adds x * p' to 1/2 before it adds erf / 2, so in the tail the whole term is rounded away.
    const double absorbed = std::min(std::abs(x_dp), math_.unit);
    return {{p, p_error}, {x_dp, std::max(std::abs(x_dp) * from_exp, absorbed) + std::abs(x) * lost_step_}};
  }

  Rounding math_;
  Function function_;
  bool is_defined_everywhere_;
  double relu_at_nan_;
  double tanh_error_;
  double lost_step_;  ///< a step this small may come out as 0, because exp(-t) overflows
};

/// PyTorch's silu forms dy * p first. That may underflow, and `growth` then magnifies what it lost.
Estimate with_early_underflow(Estimate result, double growth, const Rounding& math) {
  if (std::isfinite(result.value)) result.bound += std::min(std::abs(result.value), growth * math.underflow);
  return result;
}

}  // namespace

void expect_activation(const Case& c, const Tensors& inputs, const Model& model, Expectation& r) {
  const Tensor& x = inputs.at("x");
  const Tensor* dy = inputs.contains("dy") ? &inputs.at("dy") : nullptr;
  const int64_t cols = c["cols"];
  const bool gated = is_gated(c);
  const Rounding math(model, c.dtype("dtype"));
  const Activation activation(c, model);
  r.make_bounded();
  r.add_states();
  // Unfused code holds the result in the input dtype, where it may overflow although the output has room.
  const bool is_narrowed =
      model.allows(Allowance::narrow_intermediates) && c.dtype("out_dtype") != c.dtype("dtype");
  const auto store = [&](Estimate result, int64_t i) {
    const bool is_lost =
        is_narrowed && std::isfinite(result.value) && std::abs(result.value) + result.bound > math.largest;
    (is_lost ? Estimate::unspecified() : result).store(r, i);
  };
  parallel_for(c["rows"] * cols, 8, [&](int64_t i) {
    const int64_t at = activated_index(i, cols, gated);
    const Activated f = activation(x[at]);
    if (dy == nullptr) return store(gated ? math.product(f.value, math.input(x[at + cols])) : f.value, i);
    const Estimate gradient = math.input((*dy)[i]);
    if (!gated)
      return store(with_early_underflow(math.product(gradient, f.slope), f.slope_over_step, math), i);
    const Estimate g = math.input(x[at + cols]);
    const double growth = f.slope_over_step * std::max(std::abs(g.value), 1.0);
    store(with_early_underflow(math.product(gradient, f.slope, g), growth, math), at);
    store(math.product(gradient, f.value), at + cols);
  });
}

}  // namespace karat
