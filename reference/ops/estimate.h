// A value with the most that a kernel's version of it may be off, and how products carry that on.
#pragma once

#include "reference/core/expected.h"
#include "reference/model/tolerances.h"

namespace karat {

struct Estimate {
  double value = 0;
  double bound = 0;

  /// Correct kernels may differ on it without limit.
  static Estimate unspecified() { return {kNaN, kInfinity}; }
  [[nodiscard]] bool is_unspecified() const { return std::isinf(bound); }
  [[nodiscard]] double largest() const { return std::abs(value) + bound; }

  /// `expected` is bounded and has states.
  void store(Expectation& expected, int64_t i) const {
    expected.value[i] = value;
    expected.bound[i] = is_unspecified() ? 0 : bound;
    expected.state[i] = is_unspecified() ? State::unspecified : State::checked;
  }
};

/// The arithmetic of a kernel whose inputs are `dtype`: f32, and under narrow_intermediates `dtype` after
/// each step.
class Rounding {
 public:
  Rounding(const Model& model, DType dtype)
      : unit(model.unit() + model.narrow_unit(dtype)),
        function(model.function() + model.narrow_unit(dtype)),
        underflow(model.underflow() + model.narrow_underflow(dtype)),
        largest(0.99 *
                model.tolerances[model.allows(Allowance::narrow_intermediates) ? dtype : DType::f32].largest),
        flushes(model.flushes()) {}

  [[nodiscard]] Estimate input(double x) const {
    return {x, flushes && is_f32_subnormal(x) ? std::abs(x) : 0};
  }

  [[nodiscard]] Estimate product(Estimate a, Estimate b) const {
    if (a.is_unspecified() || b.is_unspecified()) return Estimate::unspecified();
    const double value = a.value * b.value;
    if (std::isnan(a.value) || std::isnan(b.value)) return {value, 0};
    if (may_overflow(a) || may_overflow(b)) return Estimate::unspecified();
    if (!std::isfinite(value))
      return may_vanish(a) || may_vanish(b) ? Estimate::unspecified() : Estimate{value, 0};
    if (is_zero(a) || is_zero(b)) return {value, 0};
    const double carried = std::abs(a.value) * b.bound + std::abs(b.value) * a.bound + a.bound * b.bound;
    return {value, carried + unit * (std::abs(value) + carried) + underflow};
  }

  /// Whichever two factors a kernel multiplies first.
  [[nodiscard]] Estimate product(Estimate a, Estimate b, Estimate c) const {
    Estimate result = product(product(a, b), c);
    for (const Estimate& other : {product(product(a, c), b), product(product(b, c), a)})
      result.bound = std::max(result.bound, other.bound);
    return result.is_unspecified() ? Estimate::unspecified() : result;
  }

  const double unit;       ///< relative, of one rounding
  const double function;   ///< relative, of exp, a reciprocal and the like
  const double underflow;  ///< absolute, of one rounding
  const double largest;    ///< an intermediate beyond this may have overflowed
  const bool flushes;

 private:
  static bool is_zero(Estimate x) { return x.value == 0 && x.bound == 0; }
  /// Whether a kernel may have 0, or the other sign, which decides what infinity times it is.
  static bool may_vanish(Estimate x) { return x.bound > 0 && std::abs(x.value) <= x.bound; }
  [[nodiscard]] bool may_overflow(Estimate x) const { return x.bound > 0 && x.largest() > largest; }
};

}  // namespace karat
