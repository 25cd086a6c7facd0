// What the formulas of both directions share.
#pragma once

#include "reference/model/sums.h"
#include "reference/ops/norm/norm.h"

namespace karat {

/// 1 + x, as a factor. A kernel may also multiply by 1 and by x, and add the products.
inline Estimates one_plus(const Estimates& x) {
  const Precision& precision = *x.precision;
  return finite(with_drift(precision.exact(1 + x.value), precision.unit * (1 + x.value.abs()) + x.bound));
}

/// g of each column, as one row.
inline Estimates norm_gains(const Case& c, const Tensors& inputs, const Precision& precision) {
  const Estimates gamma = precision.input(inputs, "gamma", Lines::run(0, c["cols"]));
  if (!c.flag("zero_centered_gamma")) return finite(gamma);
  if (c.flag("round_gamma")) {
    const DType dtype = c.dtype("weight_dtype");
    return finite(
        precision.exact(gamma.value.unaryExpr([=](double each) { return round_to(dtype, 1 + each); })));
  }
  return one_plus(gamma);
}

/// The rows that have no statistics, because a value is not finite or the sum of their squares may overflow.
inline Mask lacks_statistics(const Doubles& x, const Model& model) {
  return x.square().rowwise().sum().unaryExpr([&](double squares) { return model.may_overflow(squares); });
}

}  // namespace karat
