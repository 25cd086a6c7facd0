// layernorm_bwd:   n = (x - mu) * rsigma     t = dy * g
//                  dx = rsigma * (t - mean t - n * mean (t * n))     the means run along a row
//                  dgamma = sum dy * n       dbeta = sum dy          the sums run down a column
// rmsnorm_bwd is the same without mu, mean t and dbeta. dresidual_out, if given, is added to dx.
//
// mu and rsigma are taken as given. dx cancels, so its bound follows the sizes of its terms.
#include "reference/ops/norm/norm_rows.h"

namespace karat {
namespace {

class Backward {
 public:
  Backward(const Case& c, const Tensors& inputs, const Model& model)
      : inputs_(inputs),
        model_(model),
        precision_(model, c.dtype("dtype")),
        centered_(is_layernorm(c)),
        rows_(c["rows"]),
        cols_(c["cols"]),
        g_(norm_gains(c, inputs, precision_)),
        column_sum_(model.sum_of_products(c.dtype("out_dtype"), c.dtype("weight_dtype"), rows_)),
        lacks_statistics_(1, rows_) {}

  void expect_dx(int64_t first, int64_t end, Expectation& output) {
    const Lines lines = Lines::rows(first, end, cols_);
    const Estimates x = input("x", lines), dy = input("dy", lines);
    const Mask is_open = lacks_statistics(x.value, model_);
    lacks_statistics_.middleCols(first, end - first) = is_open.transpose();
    const Lines of_rows = Lines::rows(first, end, 1);
    const Estimates rsigma = unspecified_where(is_open, saved_rsigma(of_rows));
    const Estimates mu = centered_ ? saved_mu(of_rows) : Estimates{};

    const Estimates n = (centered_ ? x - mu : x) * rsigma;
    const Estimates t = dy * g_;
    Estimates along_n = n * averaged(dot(t, n), cols_);
    if (centered_ && model_.allows(Allowance::expanded_differences))
      along_n = either(along_n, expanded(x, mu, rsigma, t));
    // The factors rsigma and cols may go into each term.
    Estimates terms = rounded(t, 2) - rounded(along_n, 2);
    if (centered_) terms = terms - rounded(mean(t), 2);
    const Estimates dx = in_any_order(terms * rsigma, dy, t, x, rsigma);
    store(inputs_.contains("dresidual_out") ? dx + input("dresidual_out", lines) : dx, lines, output);
  }

  /// After every row's dx.
  void expect_column_sums(int64_t first, int64_t end, Expectation& dgamma, Expectation* dbeta) const {
    const Lines columns = Lines::columns(first, end, rows_, cols_);
    const Estimates x = input("x", columns), dy = input("dy", columns);
    if (centered_) store(sum(dy, column_sum_), Lines::run(first, end), *dbeta);
    const Estimates rsigma = unspecified_where(lacks_statistics_, saved_rsigma(Lines::run(0, rows_)));
    const Estimates deviation = centered_ ? x - saved_mu(Lines::run(0, rows_)) : x;
    // dy may meet either factor of n first.
    const Doubles first_product = dy.most() * deviation.most().max(rsigma.most().replicate(dy.rows(), 1));
    const Estimates n = unspecified_where(first_product > Precision(model_).largest, deviation * rsigma);
    store(dot(dy, n, column_sum_), Lines::run(first, end), dgamma);
  }

 private:
  [[nodiscard]] Estimates input(const char* name, const Lines& lines) const {
    return finite(precision_.input(inputs_, name, lines));
  }
  /// n may also be formed as x * rsigma - mu * rsigma.
  [[nodiscard]] Estimates saved_mu(const Lines& lines) const { return rounded(input("mu", lines), 2); }
  [[nodiscard]] Estimates saved_rsigma(const Lines& lines) const {
    const Estimates rsigma = input("rsigma", lines);
    return unspecified_where(rsigma.value > 0x1p63, rounded(rsigma));
  }

  /// n * mean (t * n) with x - mu multiplied out. On a row with a large offset its terms cancel.
  [[nodiscard]] static Estimates expanded(const Estimates& x, const Estimates& mu, const Estimates& rsigma,
                                          const Estimates& t) {
    const Estimates mean_tn = averaged(dot(t, x) - mu * sum(t), x.cols()) * rsigma;
    const Estimates slope = mean_tn * rsigma;
    return x * slope - mu * slope;
  }

  /// A kernel may apply gamma, rsigma and 1 / cols inside or outside the sums. That shows only at the ends of
  /// f32: a partial product may overflow, or underflow and then be magnified.
  [[nodiscard]] Estimates in_any_order(Estimates dx, const Estimates& dy, const Estimates& t,
                                       const Estimates& x, const Estimates& rsigma) const {
    const Eigen::ArrayXd growth = rsigma.most().max(1);
    const Eigen::ArrayXd reach = x.most().rowwise().maxCoeff().max(static_cast<double>(cols_));
    const Doubles largest = (dy.most() + t.most()).rowwise().sum() * reach * growth.cube();
    const Doubles n = x.most().colwise() * rsigma.most().col(0);
    const Doubles lost =
        (n + 1).colwise() * (growth * (precision_.underflow + 2 * model_.underflow() * growth));
    return unspecified_where(!(largest < Precision(model_).largest), with_drift(std::move(dx), lost));
  }

  const Tensors& inputs_;
  const Model& model_;
  const Precision precision_;
  const bool centered_;
  const int64_t rows_, cols_;
  const Estimates g_;
  const SumError column_sum_;
  Mask lacks_statistics_;  ///< one row
};

}  // namespace

void norm_bwd_reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Backward backward(c, inputs, model);
  Expectation& dx = bounded(expected, "dx");
  for_each_block(c["rows"], c["cols"],
                 [&](int64_t first, int64_t end) { backward.expect_dx(first, end, dx); });
  Expectation& dgamma = bounded_sum(expected, "dgamma");
  Expectation* dbeta = is_layernorm(c) ? &bounded_sum(expected, "dbeta") : nullptr;
  for_each_block(c["cols"], c["rows"],
                 [&](int64_t first, int64_t end) { backward.expect_column_sums(first, end, dgamma, dbeta); });
}

}  // namespace karat
