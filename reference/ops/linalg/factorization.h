// What getrf and geqrf share.
//
// Correct kernels can return quite different factors of one matrix, so every matrix is judged by the residual
// of the kernel's own factors. Besides, each reference carries a bound on a correct kernel's error from step
// to step. While that is too small to change a pivot or a sign, the factors are also compared by value.
#pragma once

#include "reference/ops/common.h"
#include "reference/ops/linalg/matrix.h"

namespace karat {

/// What is wrong, if anything.
using Finding = std::optional<std::string>;

/// The error bounds are of first order, so they hold only up to this share of a pivot or a column's norm.
inline constexpr double kFirstOrderLimit = 0x1p-10;

/// The arithmetic of a kernel, which computes in the case's dtype.
struct Arithmetic {
  double unit;
  double underflow;
  double largest;

  Arithmetic(const Case& c, const Model& model);

  /// The rounding of a few real operations, or of one complex one, on numbers up to `size`.
  [[nodiscard]] double rounding(double size) const { return 8 * (unit * size + underflow); }

  /// False for a matrix with NaN or infinity, or so large that a step could overflow.
  template <class T>
  [[nodiscard]] bool can_factor(const Matrix<T>& a) const {
    return a.largest_part() < largest / 16 / static_cast<double>(a.rows() + a.cols());
  }

  /// Judges the 1-norm `residual` against `dim` roundings of `norm`, as LAPACK's tests do.
  [[nodiscard]] Finding judge_ratio(std::string_view name, double residual, int64_t dim, double norm,
                                    int64_t rows) const;
};

/// An op with the params, value classes and cases that the two have in common. `factor_flops` scales LU's
/// count.
Op declare_factorization(std::string name, std::string summary, const std::string& factors,
                         double factor_flops);

/// The input `a` and the output of its shape.
TensorSpecs matrix_tensors(const Case& c, const std::string& factors);
/// [batch, min(m, n)].
inline Shape step_shape(const Case& c) { return {c["batch"], std::min(c["m"], c["n"])}; }

/// Fills in element i of a bounded output that has states.
void expect_element(Expectation& expected, int64_t i, Complex value, double bound, State state);

/// Calls `body(b, A)` in parallel for each matrix of `a`, as a Matrix<double> or a Matrix<Complex>.
template <class Body>
void for_each_matrix(const Case& c, const Tensor& a, const Body& body) {
  const MatrixIndex index(c);
  parallel_for(c["batch"], index.m * index.n * std::min(index.m, index.n), [&](int64_t b) {
    if (is_complex(a.dtype()))
      body(b, Matrix<Complex>(a, index, b));
    else
      body(b, Matrix<double>(a, index, b));
  });
}

/// How many matrices have a finding, and the first of them.
Finding summarize(const std::vector<Finding>& findings);

}  // namespace karat
