// sinusoidal_positions:   y[t,j] = sin or cos of t * w,   w = first * (last / first)^-share
//
// A kernel may form w and the angle in f32, so the error is absolute and grows with the angle.
#include "reference/ops/layout/layout.h"

namespace karat {
namespace {

struct Column {
  double frequency = 0;
  bool is_cosine = false;
  double relative_error = 0;  ///< of an angle
};

/// The default Column is the zero column that ends an odd split table.
Column column_at(const Case& c, const Model& model, int64_t j) {
  const bool is_split = c.is("variant", "split");
  const int64_t half = c["dim"] / 2;
  if (is_split && j == 2 * half) return {};
  const double first = is_split ? c.real("min_scale") : 1;
  const double last = c.real("max_scale");
  const double share =
      is_split ? static_cast<double>(j % half) / static_cast<double>(std::max<int64_t>(half - 1, 1))
               : static_cast<double>(j - j % 2) / static_cast<double>(c["dim"]);
  // w is an exponential. Its argument takes logarithms, a division and up to four more roundings, and the
  // argument's absolute error is w's relative error. Then come the exponential itself, an approximate
  // logarithm's absolute error, and the roundings of the ratio, of t and of two products.
  const double argument = share * (std::abs(std::log(last)) + std::abs(std::log(first)));
  return {.frequency = first * std::pow(last / first, -share),
          .is_cosine = is_split ? j >= half : j % 2 == 1,
          .relative_error =
              argument * (2 * model.function() + 4 * model.unit()) + 2 * model.function() + 4 * model.unit()};
}

}  // namespace

void sinusoidal_positions_reference(const Case& c, const Tensors& /*inputs*/, const Model& model,
                                    Expected& expected) {
  Expectation& y = expected.at("y");
  y.make_bounded();
  y.add_states();
  const int64_t dim = c["dim"];
  std::vector<Column> columns(y.size() > 0 ? dim : 0);
  for (int64_t j = 0; j < std::ssize(columns); ++j) columns[j] = column_at(c, model, j);
  const double underflow = model.underflow() * (2 + std::max(c.real("min_scale"), 1.0));
  // The hardware's approximate sine has an absolute error, where the library's has a relative one.
  const bool is_approximate = model.allows(Allowance::fast_math);
  parallel_for(y.size(), [&](int64_t i) {
    const Column& column = columns[i % dim];
    const int64_t position = i / dim;
    const auto t = static_cast<double>(position);
    const double angle = t * column.frequency;
    const double angle_error = angle * column.relative_error + t * underflow;
    y.value[i] = column.is_cosine ? std::cos(angle) : std::sin(angle);
    y.bound[i] = angle_error + model.function() * (is_approximate ? 1 : std::abs(y.value[i]));
    if (column.frequency == 0) y.bound[i] = 0;
    if (angle_error > 1 || model.may_overflow(column.frequency)) y.state[i] = State::unspecified;
  });
}

}  // namespace karat
