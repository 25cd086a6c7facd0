// sinusoidal_positions:   y[t,j] = sin or cos of t * w,   w = first * (last / first)^-share
//
// A kernel may form w and the angle in f32, so the error is absolute and grows with the angle.
#include "reference/model/estimates.h"
#include "reference/ops/layout/layout.h"

namespace karat {

void sinusoidal_positions_reference(const Case& c, const Tensors& /*inputs*/, const Model& model,
                                    Expected& expected) {
  const Precision f32(model);
  Expectation& y = bounded(expected, "y");
  if (y.size() == 0) return;
  const bool is_split = c.is("variant", "split");
  const int64_t dim = c["dim"];
  const int64_t half = dim / 2;
  const double first = is_split ? c.real("min_scale") : 1;
  const double last = c.real("max_scale");

  Doubles share(1, dim);
  Mask is_cosine(1, dim), is_padding(1, dim);  // a zero column ends an odd split table
  for (int64_t j = 0; j < dim; ++j) {
    is_padding(j) = is_split && j == 2 * half;
    is_cosine(j) = is_split ? j >= half : j % 2 == 1;
    share(j) = is_split ? static_cast<double>(j % std::max<int64_t>(half, 1)) /
                              static_cast<double>(std::max<int64_t>(half - 1, 1))
                        : static_cast<double>(j - j % 2) / static_cast<double>(dim);
  }
  const Doubles frequency =
      share.unaryExpr([&](double each) { return first * std::pow(last / first, -each); });
  // w is an exponential. Its argument takes logarithms, a division and up to four more roundings, and the
  // argument's absolute error is w's relative error. Then come the exponential itself, an approximate
  // logarithm's absolute error, and the roundings of the ratio, of t and of a product.
  const Doubles argument = share * (std::abs(std::log(last)) + std::abs(std::log(first)));
  const Doubles relative = argument * (2 * f32.function + 4 * f32.unit) + 2 * f32.function + 3 * f32.unit;
  const Estimates w =
      with_drift(f32.exact(frequency), frequency * relative + model.underflow() * (2 + std::max(first, 1.0)));

  for_each_block(y.size() / dim, dim, [&](int64_t begin, int64_t end) {
    const Doubles t =
        Eigen::ArrayXd::LinSpaced(end - begin, static_cast<double>(begin), static_cast<double>(end - 1));
    const Estimates angle = f32.exact(t.replicate(1, dim)) * w;
    const Doubles value = is_cosine.replicate(t.rows(), 1).select(angle.value.cos(), angle.value.sin());
    const Doubles ones = Doubles::Ones(value.rows(), dim);
    // The hardware's approximate sine has an absolute error, where the library's has a relative one.
    const Doubles error = f32.function * (model.allows(Allowance::fast_math) ? ones : value.abs());
    const Estimates table = unspecified_where(angle.bound > 1, function_of(angle, value, ones, error));
    store(zero_where(is_padding, table), Lines::rows(begin, end, dim), y);
  });
}

}  // namespace karat
