// geqrf: A = Q R by Householder reflections, by LAPACK's conventions. Step j takes alpha = A[j,j], and
//
//   beta = -sign(re(alpha)) |A[j:,j]|     tau = (beta - alpha) / beta     v = (1, A[j+1:,j] / (alpha - beta))
//   R[j,j] = beta                         A[j:,j+1:] -= conj(tau) v (v^H A[j:,j+1:])
#include "reference/ops/linalg/factorization.h"

namespace karat::linalg {
namespace {

using Eigen::numext::conj;

/// The v that is packed in column j.
template <class T>
Vector<T> reflector(const Matrix<T>& qr, int64_t j) {
  Vector<T> v = qr.col(j).tail(qr.rows() - j);
  v[0] = 1;
  return v;
}

/// Multiplies the last rows of the columns from `first` on by (I - tau v v^H)^H.
template <class T>
void reflect(Matrix<T>& a, int64_t first, const Vector<T>& v, T tau) {
  for (int64_t j = first; j < a.cols(); ++j) {
    auto x = a.col(j).tail(v.size());
    x -= (conj(tau) * v.dot(x)) * v;
  }
}

/// How far a correct kernel's results may be from the reference's, while it has to pick the same signs and
/// skip the same steps.
struct ForwardError {
  Precision precision;
  double largest_norm = 0;  ///< of A's columns
  bool is_certain = true;
  double r = 0;          ///< also of the 2-norm of every column that is still being updated
  double reflector = 0;  ///< of v and tau

  /// Before the step on a column of `length` elements: `alpha`, and others of the norm `below`.
  template <class T>
  void add_step(int64_t length, T alpha, double below) {
    const bool always_skips =
        below == 0 && std::imag(alpha) == 0 && (r == 0 || (length == 1 && !kIsComplex<T>));
    if (!is_certain || always_skips) return;
    const double beta = std::hypot(std::abs(alpha), below);
    const double error = r + static_cast<double>(length) * precision.rounding(beta);
    is_certain = error < kFirstOrderLimit * beta && std::abs(std::real(alpha)) > 2 * error &&
                 std::max(below, std::abs(std::imag(alpha))) > 2 * error;
    // A relative change in the column moves tau, v and the whole reflector by at most about six times as
    // much.
    const double turn = 6 * error / beta;
    reflector = std::max(reflector, turn);
    r += turn * largest_norm + static_cast<double>(length) * precision.rounding(largest_norm);
  }
};

/// Leaves R and the reflectors in `a`, and returns tau.
template <class T>
Vector<T> factor(Matrix<T>& a, ForwardError& error) {
  Vector<T> tau = Vector<T>::Zero(std::min(a.rows(), a.cols()));
  for (int64_t j = 0; j < tau.size(); ++j) {
    auto x = a.col(j).tail(a.rows() - j);
    const double below = norm(x.tail(x.size() - 1));
    error.add_step(x.size(), x[0], below);
    if (below == 0 && std::imag(x[0]) == 0) continue;

    // A subnormal beta would have too few digits to make the reflector unitary.
    const double scale = std::max(below, std::abs(x[0])) < 0x1p-900 ? 0x1p200 : 1;
    x *= scale;
    const T alpha = x[0];
    const double beta = -std::copysign(norm(x), std::real(alpha));
    tau[j] = (beta - alpha) / beta;
    for (T& each : x) each /= alpha - beta;  // Eigen's own complex division can overflow
    x[0] = beta / scale;
    reflect(a, j + 1, reflector(a, j), tau[j]);
  }
  return tau;
}

/// How many roundings a sum over the elements of x comes to. Terms that are within one ulp of the total of
/// each other are rounded alike, and such groups add up at random. So this is the root of the length if all
/// elements differ in size, and the length if none do.
template <class Values>
double net_roundings(const Values& x, const Precision& precision) {
  const double whole = norm(x);
  if (!std::isfinite(whole)) return 0;
  std::vector<double> ulps;
  for (const Complex value : x) {
    for (const double part : {value.real(), value.imag()}) {
      if (part != 0) ulps.push_back(std::floor((part / whole) * (part / whole) / (2 * precision.unit)));
    }
  }
  std::sort(ulps.begin(), ulps.end());
  double squares = 0;
  for (auto group = ulps.begin(); group != ulps.end();) {
    const auto end = std::upper_bound(group, ulps.end(), *group);
    squares += static_cast<double>((end - group) * (end - group));
    group = end;
  }
  return std::sqrt(squares);
}

/// The relative error that `steps` reflections leave in a column of m elements. Each has two sums, which may
/// be serial, and rounds every element.
template <class T>
double reflection_error(int64_t steps, int64_t m, double roundings, const Precision& precision) {
  const double at_random = 3 * std::sqrt(static_cast<double>(m)) + 4 * std::sqrt(static_cast<double>(steps));
  return precision.unit * (2 * roundings + (kIsComplex<T> ? 1.5 : 1) * (24 + at_random));
}

Finding check_tau(Complex tau, int64_t j, const Precision& precision) {
  const double slack = 16 * precision.unit;
  if (tau == 0.0 || (tau.real() >= 1 - slack && std::abs(tau - 1.0) <= 1 + slack)) return std::nullopt;
  return fmt::format("tau[{}] = {:.9g}{:+.9g}i, expected 0, or re(tau) >= 1 and |tau - 1| <= 1", j,
                     tau.real(), tau.imag());
}

/// Q is unitary if each H = I - tau v v^H is, and H^H H - I = (|tau|^2 |v|^2 - 2 re(tau)) v v^H.
template <class T>
Finding check_unitary(const Vector<T>& v, T tau, int64_t j, double limit) {
  const double squares = norm(v) * norm(v);
  const double loss = std::abs(std::norm(tau) * squares - 2 * std::real(tau)) * squares;
  if (loss <= limit) return std::nullopt;
  return fmt::format("reflector {} is not unitary: |I - H^H H| is {:.3g}, expected at most {:.3g}", j, loss,
                     limit);
}

/// For a kernel that gave no tau: the one that takes row j of `a` closest to that of R, in units of `limits`.
template <class T>
T fit_tau(const Matrix<T>& a, const Matrix<T>& qr, int64_t j, const Vector<T>& v, const Specified& specified,
          const std::vector<double>& limits) {
  T along = 0;
  double squares = 0;
  for (int64_t k = j; k < a.cols(); ++k) {
    if (!specified.has_column(k)) continue;
    const T slope = v.dot(a.col(k).tail(v.size())) / limits[k];
    along += slope * conj((a(j, k) - qr(j, k)) / limits[k]);
    squares += std::norm(slope);
  }
  return squares == 0 ? 0 : along / squares;
}

/// Applies the kernel's own reflectors to A, which has to leave its R.
template <class T>
Finding check_matrix(Matrix<T> a, int64_t b, const Batch& batch, const Tensors& outputs,
                     const Precision& precision) {
  const Specified specified(a, precision);
  const int64_t steps = specified.steps();
  std::vector<T> tau;
  for (int64_t j = 0; j < steps && outputs.contains("tau"); ++j) {
    tau.push_back(element<T>(outputs.at("tau"), b * batch.steps + j));
    if (Finding wrong = check_tau(tau[j], j, precision)) return wrong;
  }
  if (!outputs.contains("qr") || steps == 0) return std::nullopt;

  const Matrix<T> qr = batch.matrix<T>(outputs.at("qr"), b);
  specified.zero_open_columns(a);
  std::vector<double> limits(batch.n);
  double roundings = 0;  // the most in any reflector so far
  for (int64_t j = 0; j < batch.n; ++j) {
    if (j < steps) {
      if (std::imag(qr(j, j)) != 0)
        return fmt::format("R({0},{0}) has the imaginary part {1:.9g}, expected 0", j, std::imag(qr(j, j)));
      const Vector<T> v = reflector(qr, j);
      const double in_v = net_roundings(v, precision);
      roundings = std::max(roundings, in_v);
      const double limit = 2 * reflection_error<T>(1, v.size(), in_v, precision);
      if (Finding wrong = tau.empty() ? std::nullopt : check_unitary(v, tau[j], j, limit)) return wrong;
    }
    const int64_t reflections = std::min(j + 1, steps);
    const double most = std::max(roundings, net_roundings(a.col(j), precision));
    limits[j] = reflection_error<T>(reflections, batch.m, most, precision) * norm(a.col(j)) +
                static_cast<double>(16 * reflections * batch.m) * precision.underflow;
  }

  for (int64_t j = 0; j < steps; ++j) {
    const Vector<T> v = reflector(qr, j);
    reflect(a, 0, v, tau.empty() ? fit_tau(a, qr, j, v, specified, limits) : tau[j]);
  }
  for (int64_t j = 0; j < batch.n; ++j) {
    if (!specified.has_column(j)) continue;
    const int64_t in_r = std::min(j + 1, steps);
    a.col(j).head(in_r) -= qr.col(j).head(in_r);
    const double residual = norm(a.col(j));
    if (residual <= limits[j]) continue;
    return fmt::format("|R - Q^H A| is {:.3g} in column {}{}, expected at most {:.3g}", residual, j,
                       tau.empty() ? " with the tau that fits best" : "", limits[j]);
  }
  return std::nullopt;
}

}  // namespace

void geqrf(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Expectation& qr = expected.at("qr");
  Expectation& tau = expected.at("tau");
  for (Expectation* each : {&qr, &tau}) {
    each->make_bounded();
    each->add_states();
  }
  const Precision precision(c, model);
  const Batch batch(c);
  batch.for_each_matrix(inputs.at("a"), [&](int64_t b, auto a) {
    const Specified specified(a, precision);
    specified.zero_open_columns(a);
    ForwardError error = {.precision = precision};
    for (int64_t j = 0; j < batch.n; ++j) error.largest_norm = std::max(error.largest_norm, norm(a.col(j)));
    const auto taus = factor(a, error);

    const State state = error.is_certain ? State::checked : State::written;
    batch.for_each_element(b, [&](int64_t i, int64_t j, int64_t at) {
      const double bound = i > j ? error.reflector : error.r + precision.underflow;
      expect_element(qr, at, a(i, j), bound, specified.has_column(j) ? state : State::unspecified);
    });
    for (int64_t j = 0; j < batch.steps; ++j) {
      const State tau_state = j < specified.steps() ? state : State::unspecified;
      expect_element(tau, b * batch.steps + j, taus[j], error.reflector, tau_state);
    }
  });
}

Finding check_geqrf(const Case& c, const Tensors& inputs, const Tensors& outputs, const Model& model) {
  const Precision precision(c, model);
  const Batch batch(c);
  return check_each_matrix(batch, inputs.at("a"), [&](int64_t b, auto a) {
    return check_matrix(std::move(a), b, batch, outputs, precision);
  });
}

}  // namespace karat::linalg
