// getrf: P A = L U with row pivoting, by LAPACK's conventions. Step j swaps the largest element of A[j:,j]
// into row j, and then
//
//   L[j+1:,j] = A[j+1:,j] / A[j,j]        A[j+1:,j+1:] -= L[j+1:,j] A[j,j+1:]
#include <span>

#include "reference/ops/linalg/factorization.h"

namespace karat::linalg {
namespace {

/// What pivots are ranked by.
double magnitude(Complex x) { return std::abs(x.real()) + std::abs(x.imag()); }

/// How far a correct kernel's factors may be from the reference's, while it has to pick the same pivots.
struct ForwardError {
  Precision precision;
  bool may_rank_by_modulus;
  double partial_sums;  ///< bounds an element's updates, summed in any order
  int64_t certain_steps = 0;
  double upper = 0;  ///< also of every element that is still being updated
  double lower = 0;

  /// Before step j, with its pivot in place.
  template <class T>
  void add_step(const Matrix<T>& a, int64_t j) {
    if (certain_steps != j) return;
    double runner_up = 0;
    double largest_modulus = 0;
    for (const T x : a.col(j).tail(a.rows() - j - 1)) {
      runner_up = std::max(runner_up, magnitude(x));
      if (may_rank_by_modulus) largest_modulus = std::max(largest_modulus, std::abs(x));
    }
    const double pivot = std::abs(a(j, j));
    const double pivot_error = upper + precision.rounding(pivot);
    const double lead = std::min(magnitude(a(j, j)) - runner_up, pivot - largest_modulus);
    // Real inputs are ranked exactly, so even a tie in the first column has one right answer.
    const bool is_exact = j == 0 && !kIsComplex<T>;
    if (pivot_error > kFirstOrderLimit * pivot || (!is_exact && lead < 4 * pivot_error)) return;

    ++certain_steps;
    const double l = runner_up / pivot;
    double u = 0;
    for (const T x : a.row(j).tail(a.cols() - j - 1)) u = std::max(u, std::abs(x));
    const double l_error = (pivot_error / pivot) * (1 + l);
    lower = std::max(lower, l_error);
    partial_sums += l * u;
    upper += l * upper + l_error * u + precision.rounding(partial_sums);
  }
};

/// Leaves L and U in `a`, and returns the pivots, counted from 0.
template <class T>
std::vector<int64_t> factor(Matrix<T>& a, ForwardError& error) {
  std::vector<int64_t> pivots(std::min(a.rows(), a.cols()));
  for (int64_t j = 0; j < std::ssize(pivots); ++j) {
    const auto column = a.col(j);
    const auto is_smaller = [](T x, T y) { return magnitude(x) < magnitude(y); };
    pivots[j] = std::max_element(column.begin() + j, column.end(), is_smaller) - column.begin();
    a.row(j).swap(a.row(pivots[j]));
    if (a(j, j) == T{}) continue;
    error.add_step(a, j);

    auto l = a.col(j).tail(a.rows() - j - 1);
    const auto u = a.row(j).tail(a.cols() - j - 1);
    for (T& x : l) x /= a(j, j);  // Eigen's own complex division can overflow
    a.bottomRightCorner(l.size(), u.size()).noalias() -= l * u;
  }
  return pivots;
}

/// The first step whose pivot was zero, counted from 1, or 0.
template <class T>
int64_t info_of(const Matrix<T>& lu) {
  for (int64_t j = 0; j < lu.diagonal().size(); ++j) {
    if (lu(j, j) == T{}) return j + 1;
  }
  return 0;
}

void expect_integer(Expectation& expected, int64_t i, int64_t value, State state) {
  expected.bits.set_code(i, value);
  expected.state[i] = state;
}

template <class T>
Finding check_conventions(const Matrix<T>& a, const Matrix<T>& lu, int64_t steps,
                          const Precision& precision) {
  const double limit = (kIsComplex<T> ? std::sqrt(2.0) : 1) * (1 + 16 * precision.unit);
  for (int64_t j = 0; j < steps; ++j) {
    for (int64_t i = j + 1; i < a.rows(); ++i) {
      if (std::norm(lu(i, j)) <= limit * limit) continue;
      return fmt::format("|L({},{})| = {:.9g}, but pivoting keeps it at most {:.4g}", i, j,
                         std::abs(lu(i, j)), limit);
    }
    if (largest_part(a.col(j)) == 0 && lu(j, j) != T{})
      return fmt::format("column {0} of A is zero, but U({0},{0}) is not", j);
  }
  return std::nullopt;
}

/// Of an element of P A - L U in the column where A has `a` and U has `u`. The element is a sum of u.size()
/// terms, whose partial sums are within the norm of `u`, as |L| <= 1; their roundings add up at random. Where
/// the terms are alike the roundings agree, but the partial sums then run straight from A's element to U's.
template <class Column, class Head>
double residual_limit(const Column& a, const Head& u, const Precision& precision) {
  const auto terms = static_cast<double>(u.size());
  const double at_random = (16 + 4 * std::sqrt(terms)) * norm(u);
  const double in_agreement = terms / 2 * (largest_part(a) + largest_part(u));
  return (kIsComplex<typename Column::Scalar> ? 2 : 1) *
         (precision.unit * (at_random + in_agreement) + 16 * terms * precision.underflow);
}

/// Sorts the real parts and the imaginary parts, each by themselves. A NaN counts as infinity.
template <class T>
void sort_parts(Vector<T>& x) {
  std::array<std::vector<double>, 2> parts;
  for (const Complex value : x) {
    parts[0].push_back(std::fmin(value.real(), kInfinity));
    parts[1].push_back(std::fmin(value.imag(), kInfinity));
  }
  for (std::vector<double>& each : parts) std::sort(each.begin(), each.end());
  for (int64_t i = 0; i < x.size(); ++i) {
    x[i] = parts[0][i];
    if constexpr (kIsComplex<T>) x[i].imag(parts[1][i]);
  }
}

/// Unless `a` has been permuted by the kernel's pivots, a column of L U may hold A's elements in any order.
template <class T>
Finding check_residual(const Matrix<T>& a, bool is_permuted, const Matrix<T>& lu, const Specified& specified,
                       const Precision& precision) {
  const int64_t m = a.rows();
  Vector<T> wanted;
  Vector<T> product;
  for (int64_t j = 0; j < a.cols(); ++j) {
    if (!specified.has_column(j)) continue;
    const auto u = lu.col(j).head(std::min(j + 1, specified.steps()));
    product.setZero(m);
    for (int64_t k = 0; k < u.size(); ++k) {
      product[k] += u[k];
      product.tail(m - k - 1) += lu.col(k).tail(m - k - 1) * u[k];
    }
    wanted = a.col(j);
    if (!is_permuted) {
      sort_parts(wanted);
      sort_parts(product);
    }
    wanted -= product;
    const double residual = largest_part(wanted);
    const double limit = residual_limit(a.col(j), u, precision);
    if (residual <= limit && std::isfinite(limit)) continue;
    return fmt::format("|PA - LU| reaches {:.3g} in column {}{}, expected at most {:.3g}", residual, j,
                       is_permuted ? "" : " for any pivots", limit);
  }
  return std::nullopt;
}

template <class T>
Finding check_matrix(Matrix<T> a, int64_t b, const Batch& batch, const Tensors& outputs,
                     const Precision& precision) {
  const bool has_pivots = outputs.contains("pivots");
  for (int64_t j = 0; has_pivots && j < batch.steps; ++j) {
    const auto pivot = static_cast<int64_t>(outputs.at("pivots")[b * batch.steps + j]);
    if (pivot <= j || pivot > batch.m)
      return fmt::format("pivots[{}] = {}, expected from {} to {}", j, pivot, j + 1, batch.m);
    a.row(j).swap(a.row(pivot - 1));
  }
  const Specified specified(a, precision);
  const bool has_info = outputs.contains("info") && specified.steps() == batch.steps;
  const auto info = has_info ? static_cast<int64_t>(outputs.at("info")[b]) : 0;
  if (info < 0 || info > batch.steps)
    return fmt::format("info = {}, expected from 0 to {}", info, batch.steps);
  if (!outputs.contains("lu")) return std::nullopt;

  const Matrix<T> lu = batch.matrix<T>(outputs.at("lu"), b);
  if (Finding wrong = check_conventions(a, lu, specified.steps(), precision)) return wrong;
  if (has_info && info != info_of(lu))
    return fmt::format("info = {}, expected {} from the zeros on the diagonal of U", info, info_of(lu));
  return check_residual(a, has_pivots, lu, specified, precision);
}

}  // namespace

void getrf(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Expectation& lu = expected.at("lu");
  Expectation& pivots = expected.at("pivots");
  Expectation& info = expected.at("info");
  lu.make_bounded();
  pivots.make_exact();
  info.make_exact();
  for (Expectation* each : {&lu, &pivots, &info}) each->add_states();
  const Precision precision(c, model);
  const Batch batch(c);
  batch.for_each_matrix(inputs.at("a"), [&](int64_t b, auto a) {
    const Specified specified(a, precision);
    specified.zero_open_columns(a);
    ForwardError error = {.precision = precision,
                          .may_rank_by_modulus = model.allows(Allowance::modulus_pivots),
                          .partial_sums = 2 * largest_part(std::span(a.data(), a.size()))};
    const std::vector<int64_t> rows = factor(a, error);

    const State state = error.certain_steps == batch.steps ? State::checked : State::written;
    batch.for_each_element(b, [&](int64_t i, int64_t j, int64_t at) {
      const double bound = 2 * (i > j ? error.lower : error.upper);
      expect_element(lu, at, a(i, j), bound, specified.has_column(j) ? state : State::unspecified);
    });
    for (int64_t j = 0; j < batch.steps; ++j) {
      const State pivot_state = j < error.certain_steps ? State::checked : State::written;
      expect_integer(pivots, b * batch.steps + j, rows[j] + 1, pivot_state);
    }
    expect_integer(info, b, info_of(a), specified.steps() == batch.steps ? state : State::unspecified);
  });
}

Finding check_getrf(const Case& c, const Tensors& inputs, const Tensors& outputs, const Model& model) {
  const Precision precision(c, model);
  const Batch batch(c);
  return check_each_matrix(batch, inputs.at("a"), [&](int64_t b, auto a) {
    return check_matrix(std::move(a), b, batch, outputs, precision);
  });
}

}  // namespace karat::linalg
