// The error model that both directions share.
#pragma once

#include "reference/ops/estimate.h"
#include "reference/ops/norm/norm.h"

namespace karat {

/// The errors of a kernel's steps. Under narrow_intermediates each may be rounded to the dtype of x.
struct NormRounding {
  NormRounding(const Case& c, const Model& model)
      : step(model.unit() + model.narrow_unit(c.dtype("dtype"))),
        underflow(2 * model.underflow() + model.narrow_underflow(c.dtype("dtype"))),
        mean(model.sum(c["cols"]) + model.function()),
        largest(Rounding(model, c.dtype("dtype")).largest) {}

  /// With `steps` roundings. An operand may have been flushed to zero.
  [[nodiscard]] Estimate product(const Estimate& a, const Estimate& b, int steps = 1) const {
    return {a.value * b.value, (a.bound + underflow) * b.largest() +
                                   std::abs(a.value) * (b.bound + underflow) +
                                   steps * step * a.largest() * b.largest() + underflow};
  }

  double step;       ///< relative
  double underflow;  ///< absolute
  double mean;       ///< of a row's sum and its division, times the mean magnitude
  double largest;    ///< a step beyond this may have overflowed
};

/// g of each column.
std::vector<Estimate> norm_gains(const Case& c, const Tensor& gamma, const NormRounding& rounding);

/// Element i is unspecified if it is not `is_specified`.
inline void expect(Expectation& expected, int64_t i, const Estimate& result, bool is_specified) {
  expected.value[i] = is_specified ? result.value : kNaN;
  expected.bound[i] = is_specified ? result.bound : 0;
  expected.state[i] = is_specified ? State::checked : State::unspecified;
}

/// The output, with its arrays sized for `expect`.
inline Expectation& bounded_output(Expected& expected, const std::string& name) {
  Expectation& output = expected.at(name);
  output.make_bounded();
  output.add_states();
  return output;
}

}  // namespace karat
