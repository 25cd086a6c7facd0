// One real or complex f64 matrix, and the row operations that the factorizations are made of.
#pragma once

#include <complex>
#include <vector>

#include "reference/core/op.h"

namespace karat {

using Complex = std::complex<double>;

inline double conjugate(double x) { return x; }
inline Complex conjugate(Complex x) { return std::conj(x); }

/// Element i of a real or complex tensor.
template <class T>
T element(const Tensor& tensor, int64_t i) {
  if constexpr (std::is_same_v<T, Complex>)
    return {tensor[2 * i], tensor[2 * i + 1]};
  else
    return tensor[i];
}

/// y += factor * x.
inline void add_multiple(double* y, double factor, const double* x, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] += factor * x[i];
}

inline void add_multiple(Complex* y, Complex factor, const Complex* x, int64_t count) {
  // As parts, because std::complex's product checks for NaN and so does not vectorise.
  auto* to = reinterpret_cast<double*>(y);
  const auto* from = reinterpret_cast<const double*>(x);
  const double re = factor.real();
  const double im = factor.imag();
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    to[2 * i] += re * from[2 * i] - im * from[2 * i + 1];
    to[2 * i + 1] += re * from[2 * i + 1] + im * from[2 * i];
  }
}

/// Where the elements of a case's matrices lie in its tensors.
struct MatrixIndex {
  int64_t m, n;
  bool column_major;

  explicit MatrixIndex(const Case& c) : m(c["m"]), n(c["n"]), column_major(c.is("layout", "col")) {}
  int64_t operator()(int64_t b, int64_t i, int64_t j) const {
    return b * m * n + (column_major ? j * m + i : i * n + j);
  }
};

/// Row-major.
template <class T>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t cols) : rows_(rows), cols_(cols), elements_(rows * cols) {}
  /// Matrix b of a tensor.
  Matrix(const Tensor& tensor, const MatrixIndex& index, int64_t b) : Matrix(index.m, index.n) {
    for_each([&](int64_t i, int64_t j) { (*this)(i, j) = element<T>(tensor, index(b, i, j)); });
  }

  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t cols() const { return cols_; }
  /// The length of the diagonal.
  [[nodiscard]] int64_t steps() const { return std::min(rows_, cols_); }
  T* row(int64_t i) { return elements_.data() + i * cols_; }
  [[nodiscard]] const T* row(int64_t i) const { return elements_.data() + i * cols_; }
  T& operator()(int64_t i, int64_t j) { return row(i)[j]; }
  const T& operator()(int64_t i, int64_t j) const { return row(i)[j]; }

  template <class Body>
  void for_each(const Body& body) const {
    for (int64_t i = 0; i < rows_; ++i) {
      for (int64_t j = 0; j < cols_; ++j) body(i, j);
    }
  }

  void swap_rows(int64_t i, int64_t other) {
    if (i != other) std::swap_ranges(row(i), row(i) + cols_, row(other));
  }

  /// The largest column sum of moduli, or NaN if there is one.
  [[nodiscard]] double norm1() const {
    std::vector<double> sums(cols_);
    for_each([&](int64_t i, int64_t j) { sums[j] += std::abs((*this)(i, j)); });
    double largest = 0;
    for (const double sum : sums) largest = sum > largest || std::isnan(sum) ? sum : largest;
    return largest;
  }

  /// The largest real or imaginary part in size; infinity if there is a NaN.
  [[nodiscard]] double largest_part() const {
    double largest = 0;
    for (const T& x : elements_) {
      if (std::isnan(std::real(x)) || std::isnan(std::imag(x))) return kInfinity;
      largest = std::max({largest, std::abs(std::real(x)), std::abs(std::imag(x))});
    }
    return largest;
  }

 private:
  int64_t rows_, cols_;
  std::vector<T> elements_;
};

}  // namespace karat
