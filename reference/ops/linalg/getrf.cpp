// getrf: P * A = L * U with row pivoting, by LAPACK's conventions.
#include "reference/ops/linalg/factorization.h"

namespace karat {
namespace {

/// What pivots are ranked by.
double magnitude(Complex x) { return std::abs(x.real()) + std::abs(x.imag()); }

template <class T>
class Elimination {
 public:
  Elimination(Matrix<T> a, const Arithmetic& arithmetic, bool may_rank_by_modulus)
      : lu(std::move(a)),
        arithmetic_(arithmetic),
        may_rank_by_modulus_(may_rank_by_modulus),
        partial_sums_(2 * lu.largest_part()) {
    for (int64_t j = 0; j < lu.steps(); ++j) eliminate(j);
  }

  Matrix<T> lu;
  std::vector<int64_t> pivots;  ///< counted from 0
  int64_t info = 0;
  /// Every correct kernel picks this many of the first pivots alike.
  int64_t certain_steps = 0;
  /// If that is all of them: how far its U and its L may be off.
  double upper_error = 0;
  double lower_error = 0;

 private:
  void eliminate(int64_t j) {
    int64_t best = j;
    double runner_up = 0;
    for (int64_t i = j + 1; i < lu.rows(); ++i) {
      runner_up = std::max(runner_up, std::min(magnitude(lu(i, j)), magnitude(lu(best, j))));
      if (magnitude(lu(i, j)) > magnitude(lu(best, j))) best = i;
    }
    pivots.push_back(best);
    lu.swap_rows(j, best);
    if (lu(j, j) == T{}) {
      if (info == 0) info = j + 1;
      return;
    }
    if (certain_steps == j) bound_step(j, runner_up);
    for (int64_t i = j + 1; i < lu.rows(); ++i) {
      lu(i, j) /= lu(j, j);
      add_multiple(lu.row(i) + j + 1, -lu(i, j), lu.row(j) + j + 1, lu.cols() - j - 1);
    }
  }

  /// `upper_error` bounds the error of every element that is still being updated.
  void bound_step(int64_t j, double runner_up) {
    const double pivot = std::abs(lu(j, j));
    const double doubt = upper_error + arithmetic_.rounding(pivot);
    // Real inputs are ranked exactly, so even a tie in the first column has one right answer.
    const bool is_exact = j == 0 && std::is_same_v<T, double>;
    if (doubt > kFirstOrderLimit * pivot || (!is_exact && magnitude(lu(j, j)) - runner_up < 4 * doubt))
      return;
    for (int64_t i = j + 1; may_rank_by_modulus_ && !is_exact && i < lu.rows(); ++i) {
      if (pivot - std::abs(lu(i, j)) < 4 * doubt) return;
    }
    ++certain_steps;
    const double l = runner_up / pivot;
    double u = 0;
    for (int64_t c = j + 1; c < lu.cols(); ++c) u = std::max(u, std::abs(lu(j, c)));
    const double l_error = (doubt / pivot) * (1 + l);
    lower_error = std::max(lower_error, l_error);
    partial_sums_ += l * u;
    upper_error += l * upper_error + l_error * u + arithmetic_.rounding(partial_sums_);
  }

  Arithmetic arithmetic_;
  bool may_rank_by_modulus_;
  double partial_sums_;  ///< bounds an element's updates, summed in any order
};

void expect_integer(Expectation& expected, int64_t i, int64_t value, State state) {
  expected.bits.set_code(i, value);
  expected.state[i] = state;
}

void reference(const Case& c, const Tensors& inputs, const Model& model, Expected& expected) {
  Expectation& lu = expected.at("lu");
  Expectation& pivots = expected.at("pivots");
  Expectation& info = expected.at("info");
  lu.make_bounded();
  pivots.make_exact();
  info.make_exact();
  for (Expectation* each : {&lu, &pivots, &info}) each->add_states();
  const Arithmetic arithmetic(c, model);
  const MatrixIndex index(c);
  for_each_matrix(c, inputs.at("a"), [&](int64_t b, auto a) {
    const bool is_specified = arithmetic.can_factor(a);
    const int64_t steps = a.steps();
    const Elimination result(std::move(a), arithmetic, model.allows(Allowance::modulus_pivots));
    const int64_t certain = is_specified ? result.certain_steps : 0;
    const State state = !is_specified      ? State::unspecified
                        : certain == steps ? State::checked
                                           : State::written;
    result.lu.for_each([&](int64_t i, int64_t j) {
      const double bound = 2 * (i > j ? result.lower_error : result.upper_error);
      expect_element(lu, index(b, i, j), result.lu(i, j), bound, state);
    });
    for (int64_t j = 0; j < steps; ++j) {
      const int64_t pivot = result.pivots[j] + 1;
      expect_integer(pivots, b * steps + j, pivot, j < certain ? State::checked : State::written);
    }
    expect_integer(info, b, result.info, state);
  });
}

template <class T>
Finding check_conventions(const Matrix<T>& a, const Matrix<T>& lu, int64_t info,
                          const Arithmetic& arithmetic) {
  const double limit = (std::is_same_v<T, Complex> ? std::sqrt(2.0) : 1) * (1 + 16 * arithmetic.unit);
  int64_t first_zero = 0;
  for (int64_t j = 0; j < a.steps(); ++j) {
    bool is_zero_column = true;
    for (int64_t i = 0; i < a.rows(); ++i) {
      is_zero_column = is_zero_column && a(i, j) == T{};
      if (i > j && !(std::norm(lu(i, j)) <= limit * limit)) {
        return fmt::format("|L({},{})| = {:.9g}, but pivoting keeps it at most {:.4g}", i, j,
                           std::abs(lu(i, j)), limit);
      }
    }
    if (is_zero_column && lu(j, j) != T{})
      return fmt::format("column {0} of A is zero, but U({0},{0}) is not", j);
    if (first_zero == 0 && lu(j, j) == T{}) first_zero = j + 1;
  }
  if (info == first_zero) return std::nullopt;
  return fmt::format("info = {}, expected {} from the zeros on the diagonal of U", info, first_zero);
}

/// The 1-norm of P * A - L * U.
template <class T>
double residual(Matrix<T> permuted, const Matrix<T>& lu) {
  std::vector<T> product(lu.cols());
  for (int64_t i = 0; i < lu.rows(); ++i) {
    std::fill(product.begin(), product.end(), T{});
    // From the last term to the first: the other order would repeat an f64 kernel's own rounding.
    for (int64_t k = std::min(i, lu.steps() - 1); k >= 0; --k)
      add_multiple(&product[k], k == i ? T{1} : lu(i, k), lu.row(k) + k, lu.cols() - k);
    add_multiple(permuted.row(i), T{-1}, product.data(), lu.cols());
  }
  return permuted.norm1();
}

template <class T>
Finding check_matrix(Matrix<T> a, int64_t b, const MatrixIndex& index, const Tensors& outputs,
                     const Arithmetic& arithmetic) {
  const Tensor& pivots = outputs.at("pivots");
  for (int64_t j = 0; j < a.steps(); ++j) {
    const auto pivot = static_cast<int64_t>(pivots[b * a.steps() + j]);
    if (pivot <= j || pivot > a.rows())
      return fmt::format("pivots[{}] = {}, expected from {} to {}", j, pivot, j + 1, a.rows());
    a.swap_rows(j, pivot - 1);
  }
  if (!arithmetic.can_factor(a)) return std::nullopt;
  const Matrix<T> lu(outputs.at("lu"), index, b);
  if (Finding wrong = check_conventions(a, lu, static_cast<int64_t>(outputs.at("info")[b]), arithmetic))
    return wrong;
  return arithmetic.judge_ratio("|PA - LU| / (n |A| u)", residual(a, lu), a.cols(), a.norm1(), a.rows());
}

Finding check_outputs(const Case& c, const Tensors& inputs, const Tensors& outputs, const Model& model) {
  const Arithmetic arithmetic(c, model);
  const MatrixIndex index(c);
  std::vector<Finding> findings(c["batch"]);
  for_each_matrix(c, inputs.at("a"), [&](int64_t b, auto a) {
    findings[b] = check_matrix(std::move(a), b, index, outputs, arithmetic);
  });
  return summarize(findings);
}

TensorSpecs tensors(const Case& c) {
  TensorSpecs specs = matrix_tensors(c, "lu");
  specs.push_back(output("pivots", DType::i32, step_shape(c)));
  specs.push_back(output("info", DType::i32, {c["batch"]}));
  return specs;
}

}  // namespace

Op declare_getrf() {
  Op op = declare_factorization("getrf", "Batched LU factorization with row pivoting", "lu", 1);
  op.check_params = [](const Case& c) {
    c.require(c["m"] <= INT32_MAX, "m must fit in the i32 pivots, got {}", c["m"]);
  };
  op.tensors = tensors;
  op.reference = reference;
  op.check_outputs = check_outputs;
  // A tie goes to the first row, and 3+3i outranks 5 though its modulus is smaller.
  op.golden_cases.emplace_back("m=3 n=2 a.data=1,-2,2,1,5,3");
  op.golden_cases.emplace_back("m=2 n=1 dtype=c64 a.data=3,3,5,0");
  // More matrices than a grid's y or z can count; `info` shows that each was reached.
  op.verify_cases.emplace_back("batch=65537 m=0 n=0");
  return op;
}

}  // namespace karat
