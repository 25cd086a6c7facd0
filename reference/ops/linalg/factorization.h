// What getrf and geqrf share.
//
// Correct kernels can return quite different factors of one matrix, so every matrix is judged by the residual
// of the kernel's own factors. Besides, each reference carries a bound on a correct kernel's error from step
// to step. While that is too small to change a pivot or a sign, the factors are also compared by value.
#pragma once

#include "reference/ops/linalg/batch.h"
#include "reference/ops/linalg/linalg.h"

namespace karat::linalg {

/// The error bounds are of first order, so they hold only up to this share of a pivot or a column's norm.
inline constexpr double kFirstOrderLimit = 0x1p-10;

/// Of a kernel, which computes in the case's dtype.
struct Precision {
  double unit;
  double underflow;
  double largest;

  Precision(const Case& c, const Model& model) {
    const DType dtype = scalar_dtype(c.dtype("dtype"));
    unit = model.tolerances[dtype].unit;
    underflow = dtype == DType::f32 ? model.underflow() : format_of(dtype).smallest_subnormal();
    largest = format_of(dtype).largest;
  }

  /// The rounding of a few real operations, or of one complex one, on numbers up to `size`.
  [[nodiscard]] double rounding(double size) const { return 8 * (unit * size + underflow); }
};

/// The largest real or imaginary part in size; NaN if there is one.
template <class Values>
double largest_part(const Values& x) {
  double largest = 0;
  for (const Complex value : x) {
    if (std::isnan(value.real()) || std::isnan(value.imag())) return kNaN;
    largest = std::max({largest, std::abs(value.real()), std::abs(value.imag())});
  }
  return largest;
}

/// The 2-norm. The squares of any f64 fit in a long double.
template <class Values>
double norm(const Values& x) {
  long double sum = 0;
  for (const std::complex<long double> value : x) sum += std::norm(value);
  return static_cast<double>(std::sqrt(sum));
}

/// The columns of the factors that the op specifies. A column is left open if A has NaN or infinity in it, or
/// if a step could overflow in it. So is every later column, unless all steps come before it: even the rows
/// that its step should not change may be updated by zero times NaN.
class Specified {
 public:
  template <class T>
  Specified(const Matrix<T>& a, const Precision& precision) : steps_(std::min(a.rows(), a.cols())) {
    const double limit = precision.largest / 16 / static_cast<double>(a.rows() + a.cols());
    columns_.resize(a.cols());
    for (int64_t j = 0; j < a.cols(); ++j) {
      columns_[j] = largest_part(a.col(j)) < limit;
      if (columns_[j] || j >= steps_) continue;
      steps_ = j;
      break;
    }
  }

  /// How many of the first steps.
  [[nodiscard]] int64_t steps() const { return steps_; }
  [[nodiscard]] bool has_column(int64_t j) const { return columns_[j]; }

  template <class T>
  void zero_open_columns(Matrix<T>& a) const {
    for (int64_t j = 0; j < a.cols(); ++j) {
      if (!columns_[j]) a.col(j).setZero();
    }
  }

 private:
  std::vector<bool> columns_;
  int64_t steps_;
};

/// Fills in element i of a bounded output that has states.
inline void expect_element(Expectation& expected, int64_t i, Complex value, double bound, State state) {
  const int64_t parts = is_complex(expected.dtype) ? 2 : 1;
  for (int64_t part = 0; part < parts; ++part) {
    expected.value[parts * i + part] = part == 0 ? value.real() : value.imag();
    expected.bound[parts * i + part] = state == State::checked ? bound : 0;
    expected.state[parts * i + part] = state;
  }
}

/// Calls `check(b, A)` for each matrix of `a`. Says how many have a finding, and the first of them.
template <class Check>
Finding check_each_matrix(const Batch& batch, const Tensor& a, const Check& check) {
  std::vector<Finding> findings(batch.count);
  batch.for_each_matrix(a, [&](int64_t b, auto matrix) { findings[b] = check(b, std::move(matrix)); });
  const auto is_wrong = [](const Finding& finding) { return finding.has_value(); };
  const auto first = std::find_if(findings.begin(), findings.end(), is_wrong);
  if (first == findings.end()) return std::nullopt;
  return fmt::format("{} of {} matrices wrong; in matrix {}, {}",
                     std::count_if(first, findings.end(), is_wrong), findings.size(),
                     first - findings.begin(), **first);
}

}  // namespace karat::linalg
