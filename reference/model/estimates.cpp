#include "reference/model/estimates.h"

namespace karat {
namespace {

bool is_unspecified(const Estimates& x, int64_t i) { return !(x.bound(i) < kInfinity); }

/// Whether a kernel may have 0, or the other sign, which decides what infinity times it is.
bool may_vanish(const Estimates& x, int64_t i) {
  return x.bound(i) > 0 && std::abs(x.value(i)) <= x.bound(i);
}

enum class Overflows : uint8_t { matter, are_harmless };

/// The formulas of the operations hold for ordinary numbers. This corrects every other element of a result.
Estimates settled(Estimates result, std::initializer_list<const Estimates*> operands,
                  Overflows overflows = Overflows::matter) {
  if (std::isfinite(result.most().sum()) &&
      (overflows == Overflows::are_harmless || std::ranges::all_of(operands, &Estimates::is_ordinary)))
    return result;
  for (int64_t i = 0; i < result.value.size(); ++i) {
    bool is_open = false, has_nan = false, has_infinity = false, has_overflow = false;
    for (const Estimates* operand : operands) {
      is_open = is_open || is_unspecified(*operand, i);
      has_nan = has_nan || std::isnan(operand->value(i));
      has_infinity = has_infinity || std::isinf(operand->value(i));
      has_overflow = has_overflow || (overflows == Overflows::matter && operand->may_have_overflowed(i));
    }
    const bool is_exact = has_nan || (has_infinity && !has_overflow);
    if (!is_open && is_exact) {
      result.make_exact(i);
    } else if (is_open || has_overflow || !std::isfinite(result.value(i) + result.bound(i))) {
      result.leave_unspecified(i);
    }
  }
  return result;
}

/// Adds a change to the errors of the estimates, and leaves the other elements as they are.
template <class Change>
Estimates changed(Estimates x, const Change& change) {
  if (std::isfinite(x.most().sum())) {
    change(x);
    return x;
  }
  Estimates result = x;
  change(result);
  return settled(std::move(result), {&x}, Overflows::are_harmless);
}

/// A rounding to nearest errs by 0.42 of its worst case on average, and by 0.58 just above a power of two.
void round(Estimates& x, double unit, int steps = 1) {
  const Doubles error = x.most() * unit + (x.most() * 0x1p200).min(x.precision->underflow);  // 0 stays exact
  x.bound += steps * error;
  x.variance += steps * 0.25 * error.square();
}

/// x in the shape of a result. The copies of an element share its error, which thus becomes drift.
class Repeated {
 public:
  Repeated(const Estimates& x, const Estimates& other) : x_(&x) {
    const int64_t down = x.rows() == 1 ? other.rows() : 1;
    const int64_t across = x.cols() == 1 ? other.cols() : 1;
    if (down == 1 && across == 1) return;
    const auto repeat = [&](const Doubles& small) {
      Doubles large(small.rows() * down, small.cols() * across);
      for (int64_t i = 0; i < large.rows(); ++i) {
        if (across == 1) {
          large.row(i) = small.row(0);
        } else {
          large.row(i).setConstant(small(down == 1 ? i : 0));
        }
      }
      return large;
    };
    copy_ = {x.precision, repeat(x.value), repeat(x.bound), repeat(x.limit())};
    copy_.variance.setZero(copy_.rows(), copy_.cols());
    x_ = &copy_;
  }
  Repeated(const Repeated&) = delete;
  Repeated& operator=(const Repeated&) = delete;

  const Estimates& operator*() const { return *x_; }

 private:
  const Estimates* x_;
  Estimates copy_;
};

Estimates add(const Estimates& left, double sign, const Estimates& right, Overflows overflows) {
  const Repeated fitted_left(left, right), fitted_right(right, left);
  const Estimates &a = *fitted_left, &b = *fitted_right;
  Estimates sum = {a.precision, a.value + sign * b.value, a.bound + b.bound, a.drift + b.drift,
                   a.variance + b.variance};
  round(sum, a.precision->unit);
  return settled(std::move(sum), {&a, &b}, overflows);
}

/// Errors that reach a result from two operands, with these slopes.
Estimates carried(Doubles value, const Doubles& a_slope, const Estimates& a, const Doubles& b_slope,
                  const Estimates& b) {
  return {a.precision, std::move(value), a_slope * a.bound + b_slope * b.bound,
          a_slope * a.drift + b_slope * b.drift,
          a_slope.square() * a.variance + b_slope.square() * b.variance};
}

/// The same from one operand, with a function's own error. That is the worst case of several roundings or of
/// an approximation, and so lies further above their RMS than one rounding's does.
Estimates carried(Doubles value, const Doubles& slope, const Estimates& x, const Doubles& error) {
  return {x.precision, std::move(value), slope * x.bound + error, slope * x.drift,
          slope.square() * x.variance + 0.1 * error.square()};
}

/// How far a constant moves when it is rounded like a step.
double constant_error(const Precision& precision, double constant) {
  const auto error_in = [&](DType dtype) {
    return std::abs(round_precision(format_of(dtype), constant) - constant);
  };
  return std::max(error_in(DType::f32), error_in(precision.dtype));
}

template <class Action>
Estimates where(const Mask& mask, Estimates x, const Action& action) {
  if (!mask.any()) return x;
  for (int64_t i = 0; i < x.rows(); ++i) {
    for (int64_t j = 0; j < x.cols(); ++j) {
      if (mask(mask.rows() == 1 ? 0 : i, mask.cols() == 1 ? 0 : j)) action(x, i * x.cols() + j);
    }
  }
  return x;
}

}  // namespace

Precision::Precision(const Model& assumed, DType narrow_dtype)
    : model(assumed),
      dtype(model.allows(Allowance::narrow_intermediates) ? narrow_dtype : DType::f32),
      unit(model.unit() + (dtype == DType::f32 ? 0 : model.narrow_unit(dtype))),
      function(model.function() + unit - model.unit()),
      underflow(2 * model.underflow() + (dtype == DType::f32 ? 0 : model.narrow_underflow(dtype))),
      largest(0.99 * model.tolerances[dtype].largest) {}

Estimates Precision::exact(Doubles values) const {
  const auto zeros = Doubles::Zero(values.rows(), values.cols());
  Estimates x = {this, std::move(values), zeros, zeros, zeros};
  if (model.flushes()) x.drift = x.bound = (x.value.abs() < 0x1p-126).select(x.value.abs(), 0);
  return x;
}

Estimates Precision::input(const Tensors& inputs, const std::string& name, const Lines& lines) const {
  Estimates x = exact(load(inputs.at(name), lines));
  if (model.input_errors == nullptr || !model.input_errors->contains(name)) return x;
  return with_drift(std::move(x), load(model.input_errors->at(name), lines));
}

Doubles Estimates::limit(double deviations) const { return bound.min(drift + deviations * variance.sqrt()); }

bool Estimates::is_ordinary() const {
  const double total = most().sum();
  return total < precision->largest || (std::isfinite(total) && most().maxCoeff() < precision->largest);
}

void Estimates::leave_unspecified(int64_t i) {
  value(i) = kNaN;
  bound(i) = drift(i) = variance(i) = kInfinity;
}

Estimates operator+(const Estimates& a, const Estimates& b) { return add(a, 1, b, Overflows::matter); }
Estimates operator-(const Estimates& a, const Estimates& b) { return add(a, -1, b, Overflows::matter); }

Estimates operator+(const Estimates& x, double constant) {
  const Doubles error = Doubles::Constant(1, 1, constant_error(*x.precision, constant));
  return x + with_drift(x.precision->exact(Doubles::Constant(1, 1, constant)), error);
}

Estimates operator*(const Estimates& a, const Estimates& b) {
  const Repeated fitted_a(a, b), fitted_b(b, a);
  const Estimates &x = *fitted_a, &y = *fitted_b;
  Estimates result = carried(x.value * y.value, y.value.abs(), x, x.most(), y);
  round(result, x.precision->unit);
  result = settled(std::move(result), {&x, &y});
  for (int64_t i = std::isfinite(result.value.sum()) ? result.value.size() : 0; i < result.value.size();
       ++i) {
    if ((std::isinf(x.value(i)) && may_vanish(y, i)) || (std::isinf(y.value(i)) && may_vanish(x, i)))
      result.leave_unspecified(i);
  }
  return result;
}

Estimates operator*(Estimates x, double constant) {
  if (constant == 1) return x;
  const double size = std::abs(constant);
  const double error = constant_error(*x.precision, constant);
  Estimates result = {x.precision, x.value * constant, size * x.bound + error * x.most(),
                      size * x.drift + error * x.most(), size * size * x.variance};
  round(result, size == power_of_two(exponent_of(size)) ? 0 : x.precision->unit);
  return settled(std::move(result), {&x});
}

Estimates operator/(const Estimates& a, const Estimates& b) {
  const Repeated fitted_a(a, b), fitted_b(b, a);
  const Estimates &x = *fitted_a, &y = *fitted_b;
  const Doubles reciprocal = (y.value.abs() - y.bound).max(0).inverse();
  const Doubles quotient = x.value / y.value;
  Estimates result = carried(quotient, reciprocal, x, quotient.abs() * reciprocal, y);
  round(result, x.precision->function + x.precision->unit);  // a reciprocal, then a product
  return settled(std::move(result), {&x, &y});
}

Estimates product(const Estimates& a, const Estimates& b, const Estimates& c) {
  return either(either(a * b * c, a * c * b), b * c * a);
}

Estimates square(const Estimates& x) {
  const Doubles squares = x.value.square();
  const Doubles slope = x.value.abs() + x.most();
  Estimates result = carried(squares, slope, x, Doubles::Zero(x.rows(), x.cols()));
  round(result, x.precision->unit);
  return settled(std::move(result), {&x});
}

Estimates exp_minus(const Estimates& x, const Estimates& offset) {
  const Estimates exponent = add(x, -1, offset, Overflows::are_harmless);
  // The library's exp, whose bits do not depend on the CPU's vectors, since some inputs are made from it.
  Doubles value = exponent.value.unaryExpr([](double z) { return std::exp(z); });
  // The polynomial is at least (exp(bound) - 1) / bound while the bound is at most 1.
  Doubles slope = value * (1 + exponent.bound * (0.5 + exponent.bound / 4));
  for (int64_t i = 0; i < slope.size(); ++i) {
    if (exponent.bound(i) > 1) slope(i) = std::exp(exponent.value(i) + exponent.bound(i)) / exponent.bound(i);
  }
  const Doubles error = (value + slope * exponent.bound) * x.precision->function + 2 * x.precision->underflow;
  Estimates result = carried(std::move(value), slope, exponent, error);
  if (std::isfinite(exponent.value.sum() + result.bound.sum())) return result;
  return settled(exact_where(exponent.value == -kInfinity, std::move(result)), {&exponent},
                 Overflows::are_harmless);
}

Estimates rsqrt(const Estimates& x, double lowest) {
  const Doubles low = (x.value - x.bound).max(lowest).min(x.value);
  const Doubles value = x.value.sqrt().inverse();
  const Doubles most = low.sqrt().inverse();
  // The function is convex, so its upper end is the farther one unless `lowest` stops it.
  const Doubles change = (most - value).max(value - (x.value + x.bound).sqrt().inverse());
  const Doubles error = most * 2 * x.precision->function + x.precision->underflow;  // a root and a reciprocal
  const Doubles slope = (x.bound > 0).select(change / x.bound, 0);
  return unspecified_where(low < 0x1p-126, function_of(x, value, slope, error));
}

Estimates function_of(const Estimates& x, Doubles value, const Doubles& slope, const Doubles& error) {
  return settled(carried(std::move(value), slope, x, error), {&x});
}

Estimates rounded(Estimates x, int steps) {
  return changed(std::move(x), [&](Estimates& y) { round(y, y.precision->unit, steps); });
}

Estimates rounded_in_f32(Estimates x, double steps) {
  const Doubles error = x.most() * (steps * x.precision->model.unit());
  return with_drift(std::move(x), error);
}

Estimates with_drift(Estimates x, const Doubles& error) {
  x = changed(std::move(x), [&](Estimates& y) {
    y.bound += error;
    y.drift += error;
  });
  if (std::isfinite(x.bound.sum())) return x;
  const Mask is_open = !x.bound.isFinite();
  return unspecified_where(is_open, std::move(x));
}

Estimates with_noise(Estimates x, const Doubles& error) {
  return changed(std::move(x), [&](Estimates& y) {
    y.bound += error;
    y.variance += 0.25 * error.square();
  });
}

Estimates either(Estimates a, const Estimates& b) {
  a.bound = a.bound.max(b.bound);
  a.drift = a.drift.max(b.drift);
  a.variance = a.variance.max(b.variance);
  if (std::isfinite(b.bound.sum())) return a;
  return unspecified_where(!b.bound.isFinite(), std::move(a));
}

Estimates in(const Precision& precision, Estimates x) {
  for (int64_t i = x.is_ordinary() ? x.value.size() : 0; i < x.value.size(); ++i) {
    if (x.precision->largest < precision.largest && x.may_have_overflowed(i)) x.leave_unspecified(i);
  }
  x.precision = &precision;
  return x;
}

Estimates unspecified_where(const Mask& mask, Estimates x) {
  return where(mask, std::move(x), [](Estimates& y, int64_t i) { y.leave_unspecified(i); });
}

Estimates exact_where(const Mask& mask, Estimates x) {
  return where(mask, std::move(x), [](Estimates& y, int64_t i) {
    if (!is_unspecified(y, i)) y.make_exact(i);
  });
}

Estimates zero_where(const Mask& mask, Estimates x) {
  return where(mask, std::move(x), [](Estimates& y, int64_t i) {
    y.value(i) = 0;
    y.make_exact(i);
  });
}

Estimates finite(Estimates x) {
  if (std::isfinite(x.value.sum())) return x;
  const Mask is_open = !x.value.isFinite();
  return unspecified_where(is_open, std::move(x));
}

Estimates transposed(const Estimates& x) {
  return {x.precision, x.value.transpose(), x.bound.transpose(), x.drift.transpose(), x.variance.transpose()};
}

Estimates reshaped(Estimates x, int64_t rows, int64_t cols) {
  for (Doubles* array : {&x.value, &x.bound, &x.drift, &x.variance}) array->resize(rows, cols);
  return x;
}

Expectation& bounded(Expected& expected, const std::string& name) {
  Expectation& output = expected.at(name);
  output.make_bounded();
  output.add_states();
  return output;
}

Expectation& bounded_sum(Expected& expected, const std::string& name) {
  Expectation& output = bounded(expected, name);
  output.add_noise_model();
  return output;
}

void store(const Estimates& x, int64_t i, Expectation& output, int64_t at, State state) {
  // An overflow in the last step shows only in an output that has more room than the step.
  const bool is_open = is_unspecified(x, i) || (x.may_have_overflowed(i) && format_of(output.dtype).largest >
                                                                                1.02 * x.precision->largest);
  const double sigma = is_open ? 0 : std::sqrt(x.variance(i));
  const double drift = is_open ? 0 : x.drift(i);
  output.value[at] = is_open ? kNaN : x.value(i);
  output.bound[at] = is_open ? 0 : std::min(x.bound(i), drift + kDeviations * sigma);
  output.state[at] = is_open ? State::unspecified : state;
  if (output.sigma.empty()) return;
  output.drift[at] = drift;
  output.sigma[at] = sigma;
}

void store(const Estimates& x, const Lines& lines, Expectation& output) {
  if (lines.step != 1 || lines.length == 1 || !output.sigma.empty() || !x.is_ordinary())
    return lines.for_each([&](int64_t i, int64_t at) { store(x, i, output, at); });
  const Doubles limit = x.limit();
  for (int64_t line = 0, first = 0; line < lines.count(); ++line, first += lines.length) {
    const int64_t at = lines.starts[line];
    std::copy_n(x.value.data() + first, lines.length, output.value.data() + at);
    std::copy_n(limit.data() + first, lines.length, output.bound.data() + at);
    std::fill_n(output.state.data() + at, lines.length, State::checked);
  }
}

}  // namespace karat
