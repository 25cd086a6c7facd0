// The error arithmetic. A reference is its formula in this type, which carries beside each fp64 value how far
// a correct kernel's version of it may be off.
//
// Every operation is one step of the kernel, and is rounded. An operand of one row, one column or one element
// is repeated to fit the other.
#pragma once

#include "reference/core/expected.h"
#include "reference/model/arrays.h"
#include "reference/model/tolerances.h"

namespace karat {

/// The standard deviations that an element may be off, beyond its drift.
inline constexpr double kDeviations = 8;

struct Estimates;

/// How a kernel rounds its steps: to f32, and under narrow_intermediates then to `dtype`. It has to outlive
/// the Estimates that it makes.
struct Precision {
  explicit Precision(const Model& assumed, DType narrow_dtype = DType::f32);

  /// Numbers that a kernel has exactly, unless it flushes subnormals.
  [[nodiscard]] Estimates exact(Doubles values) const;
  /// Part of an input. If the kernel computes that input again, it has the error of that.
  [[nodiscard]] Estimates input(const Tensors& inputs, const std::string& name, const Lines& lines) const;

  const Model& model;
  DType dtype;
  double unit;       ///< relative, of one rounding
  double function;   ///< relative, of exp, a reciprocal and the like
  double underflow;  ///< absolute, of one rounding
  double largest;    ///< a step beyond this may have overflowed, so what is computed from it is unspecified
};

/// An element is an estimate; or a NaN or infinity that kernels have to match, with no error; or unspecified,
/// because correct kernels may differ on it without limit.
struct Estimates {
  const Precision* precision = nullptr;
  Doubles value;
  Doubles bound;     ///< the worst case; infinite where unspecified
  Doubles drift;     ///< the error that need not average out
  Doubles variance;  ///< of the rest

  [[nodiscard]] int64_t rows() const { return value.rows(); }
  [[nodiscard]] int64_t cols() const { return value.cols(); }
  /// The largest magnitude that a kernel may have.
  [[nodiscard]] auto most() const { return value.abs() + bound; }
  /// The smaller of the worst case and drift + deviations * sigma.
  [[nodiscard]] Doubles limit(double deviations = kDeviations) const;
  /// Whether every element is an estimate that cannot have overflowed.
  [[nodiscard]] bool is_ordinary() const;

  [[nodiscard]] bool may_have_overflowed(int64_t i) const {
    return bound(i) > 0 && std::abs(value(i)) + bound(i) > precision->largest;
  }

  void leave_unspecified(int64_t i);
  void make_exact(int64_t i) { bound(i) = drift(i) = variance(i) = 0; }
};

Estimates operator+(const Estimates& a, const Estimates& b);
Estimates operator-(const Estimates& a, const Estimates& b);
Estimates operator*(const Estimates& a, const Estimates& b);
Estimates operator/(const Estimates& a, const Estimates& b);
/// The constant is rounded too.
Estimates operator*(Estimates x, double constant);
Estimates operator+(const Estimates& x, double constant);
/// Whichever two factors a kernel multiplies first.
Estimates product(const Estimates& a, const Estimates& b, const Estimates& c);
Estimates square(const Estimates& x);
/// exp(x - offset). The difference may overflow downward, which gives 0 all the same.
Estimates exp_minus(const Estimates& x, const Estimates& offset);
/// 1 / sqrt(x), where no kernel's x is below `lowest`.
Estimates rsqrt(const Estimates& x, double lowest);
/// Any other function: its values, its steepest slope within the bound of x, and its own absolute error.
Estimates function_of(const Estimates& x, Doubles value, const Doubles& slope, const Doubles& error);

/// x after more steps than the formula shows.
Estimates rounded(Estimates x, int steps = 1);
/// The same for steps that no allowance narrows, such as folding a constant into another.
Estimates rounded_in_f32(Estimates x, double steps);
/// x with a further absolute error, which need not average out.
Estimates with_drift(Estimates x, const Doubles& error);
/// The same for one that is a rounding, of this worst case.
Estimates with_noise(Estimates x, const Doubles& error);
/// The value of `a`, for a kernel that may compute it as `b` instead.
Estimates either(Estimates a, const Estimates& b);
/// x, with its further steps rounded another way.
Estimates in(const Precision& precision, Estimates x);

/// The mask may be one column or one row.
Estimates unspecified_where(const Mask& mask, Estimates x);
Estimates exact_where(const Mask& mask, Estimates x);
Estimates zero_where(const Mask& mask, Estimates x);
/// Where x is a NaN or an infinity, nothing is asked of what depends on it.
Estimates finite(Estimates x);
Estimates transposed(const Estimates& x);
/// The same elements in rows of another length.
Estimates reshaped(Estimates x, int64_t rows, int64_t cols);

/// Sizes the arrays of a bounded output, for `store`.
Expectation& bounded(Expected& expected, const std::string& name);
/// The same for an output that is a long sum, to which the noise test applies.
Expectation& bounded_sum(Expected& expected, const std::string& name);
/// The lines index the Expectation's arrays.
void store(const Estimates& x, const Lines& lines, Expectation& output);
/// Element i alone, which gets `state` if it is specified.
void store(const Estimates& x, int64_t i, Expectation& output, int64_t at, State state = State::checked);

}  // namespace karat
