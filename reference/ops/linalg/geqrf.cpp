// geqrf: A = Q * R by Householder reflections, by LAPACK's conventions.
#include "reference/ops/linalg/factorization.h"

namespace karat {
namespace {

/// The 2-norm of column j from row `first` down. The squares of any f64 fit in a long double.
template <class T>
double column_norm(const Matrix<T>& a, int64_t first, int64_t j) {
  long double sum = 0;
  for (int64_t i = first; i < a.rows(); ++i) {
    const long double re = std::real(a(i, j));
    const long double im = std::imag(a(i, j));
    sum += re * re + im * im;
  }
  return static_cast<double>(std::sqrt(sum));
}

/// Multiplies the columns of `x` from `first` on by I - tau * v * v^H, where v is packed in column j of `qr`.
template <class T>
void reflect(Matrix<T>& x, int64_t first, const Matrix<T>& qr, int64_t j, T tau) {
  // A serial sum down a tall matrix would add more error than an f64 kernel is allowed.
  constexpr int64_t kRun = 256;
  const int64_t count = x.cols() - first;
  std::vector<T> sums(x.row(j) + first, x.row(j) + x.cols());
  std::vector<T> run(count);
  for (int64_t start = j + 1; start < x.rows(); start += kRun) {
    std::fill(run.begin(), run.end(), T{});
    for (int64_t i = start; i < std::min(start + kRun, x.rows()); ++i)
      add_multiple(run.data(), conjugate(qr(i, j)), x.row(i) + first, count);
    add_multiple(sums.data(), T{1}, run.data(), count);
  }
  for (int64_t i = j; i < x.rows(); ++i)
    add_multiple(x.row(i) + first, i == j ? -tau : -tau * qr(i, j), sums.data(), count);
}

template <class T>
class Householder {
 public:
  Householder(Matrix<T> a, const Arithmetic& arithmetic)
      : qr(std::move(a)), taus(qr.steps()), arithmetic_(arithmetic) {
    for (int64_t j = 0; j < qr.cols(); ++j) largest_norm_ = std::max(largest_norm_, column_norm(qr, 0, j));
    for (int64_t j = 0; j < qr.steps(); ++j) clear_column(j);
  }

  Matrix<T> qr;
  std::vector<T> taus;
  /// Whether every correct kernel picks the same signs and skips the same steps.
  bool is_certain = true;
  /// If so: how far its R may be off, and its vectors and taus.
  double r_error = 0;
  double reflector_error = 0;

 private:
  void clear_column(int64_t j) {
    const T alpha = qr(j, j);
    const double below = column_norm(qr, j + 1, j);
    const double norm = column_norm(qr, j, j);
    if (is_certain) bound_step(j, below, norm);
    if (below == 0 && std::imag(alpha) == 0) return;
    // A subnormal beta would have too few digits to make the reflector unitary.
    const double scale = norm < 0x1p-900 ? 0x1p200 : 1;
    for (int64_t i = j; i < qr.rows(); ++i) qr(i, j) *= scale;
    const double beta = -std::copysign(column_norm(qr, j, j), std::real(alpha));
    const T difference = qr(j, j) - beta;
    taus[j] = -difference / beta;
    for (int64_t i = j + 1; i < qr.rows(); ++i) qr(i, j) /= difference;
    qr(j, j) = beta / scale;
    reflect(qr, j + 1, qr, j, conjugate(taus[j]));
  }

  /// `r_error` bounds the 2-norm of the error in every column that is still being updated.
  void bound_step(int64_t j, double below, double norm) {
    const Complex alpha = qr(j, j);
    const auto length = static_cast<double>(qr.rows() - j);
    const double doubt = r_error + length * arithmetic_.rounding(norm);
    const bool always_skips =
        below == 0 && alpha.imag() == 0 && (r_error == 0 || (length == 1 && std::is_same_v<T, double>));
    if (always_skips) return;
    is_certain = doubt < kFirstOrderLimit * norm && std::abs(alpha.real()) > 2 * doubt &&
                 std::max(below, std::abs(alpha.imag())) > 2 * doubt;
    // A relative change in the column moves tau, v and the whole reflector by at most about six times as
    // much.
    const double turn = 6 * doubt / norm;
    reflector_error = std::max(reflector_error, turn);
    r_error += turn * largest_norm_ + length * arithmetic_.rounding(largest_norm_);
  }

  Arithmetic arithmetic_;
  double largest_norm_ = 0;
};

void reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Expectation& qr = expected.at("qr");
  Expectation& tau = expected.at("tau");
  for (Expectation* each : {&qr, &tau}) {
    each->make_bounded();
    each->add_states();
  }
  const Arithmetic arithmetic(c, model);
  const MatrixIndex index(c);
  for_each_matrix(c, inputs.at("a"), [&](int64_t b, auto a) {
    const bool is_specified = arithmetic.can_factor(a);
    const int64_t steps = a.steps();
    const Householder result(std::move(a), arithmetic);
    const State state = !is_specified       ? State::unspecified
                        : result.is_certain ? State::checked
                                            : State::written;
    result.qr.for_each([&](int64_t i, int64_t j) {
      const double bound = i > j ? result.reflector_error : result.r_error + arithmetic.underflow;
      expect_element(qr, index(b, i, j), result.qr(i, j), bound, state);
    });
    for (int64_t j = 0; j < steps; ++j)
      expect_element(tau, b * steps + j, result.taus[j], result.reflector_error, state);
  });
}

template <class T>
Finding check_conventions(const Matrix<T>& qr, const std::vector<T>& taus, const Arithmetic& arithmetic) {
  const double slack = 16 * arithmetic.unit;
  for (int64_t j = 0; j < qr.steps(); ++j) {
    if (std::imag(qr(j, j)) != 0)
      return fmt::format("R({0},{0}) has the imaginary part {1:.9g}, expected 0", j, std::imag(qr(j, j)));
    const Complex tau = taus[j];
    if (tau != 0.0 && !(tau.real() >= 1 - slack && std::abs(tau - 1.0) <= 1 + slack)) {
      return fmt::format("tau[{}] = {:.9g}{:+.9g}i, expected 0, or re(tau) >= 1 and |tau - 1| <= 1", j,
                         tau.real(), tau.imag());
    }
  }
  return std::nullopt;
}

/// The 1-norm of R - Q^H * A.
template <class T>
double residual(Matrix<T> a, const Matrix<T>& qr, const std::vector<T>& taus) {
  for (int64_t j = 0; j < qr.steps(); ++j) reflect(a, 0, qr, j, conjugate(taus[j]));
  for (int64_t i = 0; i < qr.steps(); ++i) add_multiple(a.row(i) + i, T{-1}, qr.row(i) + i, qr.cols() - i);
  return a.norm1();
}

/// The 1-norm of I - Q^H * Q. Q is m by m however narrow A is, so past the first min(m, n) columns, in which
/// the reflectors have their largest elements, at most 64 more are computed, evenly spread.
template <class T>
double loss_of_orthogonality(const Matrix<T>& qr, const std::vector<T>& taus) {
  const int64_t steps = qr.steps();
  const int64_t spare = qr.rows() - steps;
  const int64_t more = std::min<int64_t>(spare, 64);
  const auto unit_row = [&](int64_t k) { return k < steps ? k : steps + (k - steps + 1) * spare / more - 1; };
  Matrix<T> x(qr.rows(), steps + more);
  for (int64_t k = 0; k < x.cols(); ++k) x(unit_row(k), k) = 1;
  for (int64_t j = steps; j-- > 0;) reflect(x, j, qr, j, taus[j]);
  for (int64_t j = 0; j < steps; ++j) reflect(x, 0, qr, j, conjugate(taus[j]));
  for (int64_t k = 0; k < x.cols(); ++k) x(unit_row(k), k) -= 1;
  return x.norm1();
}

template <class T>
Finding check_matrix(const Matrix<T>& a, int64_t b, const MatrixIndex& index, const Tensors& outputs,
                     const Arithmetic& arithmetic) {
  if (a.steps() == 0 || !arithmetic.can_factor(a)) return std::nullopt;
  const Matrix<T> qr(outputs.at("qr"), index, b);
  std::vector<T> taus(a.steps());
  for (int64_t j = 0; j < a.steps(); ++j) taus[j] = element<T>(outputs.at("tau"), b * a.steps() + j);
  const int64_t m = a.rows();
  if (Finding wrong = check_conventions(qr, taus, arithmetic)) return wrong;
  if (Finding wrong =
          arithmetic.judge_ratio("|R - Q^H A| / (m |A| u)", residual(a, qr, taus), m, a.norm1(), m))
    return wrong;
  return arithmetic.judge_ratio("|I - Q^H Q| / (m u)", loss_of_orthogonality(qr, taus), m, 1, m);
}

Finding check_outputs(const Case& c, const Tensors& inputs, const Tensors& outputs, const Model& model) {
  const Arithmetic arithmetic(c, model);
  const MatrixIndex index(c);
  std::vector<Finding> findings(c["batch"]);
  for_each_matrix(c, inputs.at("a"), [&](int64_t b, const auto& a) {
    findings[b] = check_matrix(a, b, index, outputs, arithmetic);
  });
  return summarize(findings);
}

TensorSpecs tensors(const Case& c) {
  TensorSpecs specs = matrix_tensors(c, "qr");
  specs.push_back(output("tau", c.dtype("dtype"), step_shape(c)));
  return specs;
}

}  // namespace

Op declare_geqrf() {
  Op op = declare_factorization("geqrf", "Batched Householder QR factorization in packed form", "qr", 2);
  op.tensors = tensors;
  op.reference = reference;
  op.check_outputs = check_outputs;
  // More matrices than a grid's y or z can count.
  op.verify_cases.emplace_back("batch=65537 m=1 n=1 dtype=c64 values=integers:5");
  return op;
}

}  // namespace karat
