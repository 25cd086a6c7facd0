// The matrices in a case's tensors, as real or complex f64 matrices of Eigen.
#pragma once

#include <Eigen/Core>
#include <complex>

#include "reference/core/op.h"

namespace karat::linalg {

using Complex = std::complex<double>;
template <class T>
using Matrix = Eigen::MatrixX<T>;
template <class T>
using Vector = Eigen::VectorX<T>;
template <class T>
inline constexpr bool kIsComplex = std::is_same_v<T, Complex>;

/// Element i of a real or complex tensor.
template <class T>
T element(const Tensor& tensor, int64_t i) {
  if constexpr (kIsComplex<T>) {
    if (is_complex(tensor.dtype())) return {tensor[2 * i], tensor[2 * i + 1]};
  }
  return tensor[i];
}

struct Batch {
  int64_t count, m, n;
  int64_t steps;  ///< the length of the diagonal
  bool is_column_major;

  explicit Batch(const Case& c)
      : count(c["batch"]),
        m(c["m"]),
        n(c["n"]),
        steps(std::min(m, n)),
        is_column_major(c.is("layout", "col")) {}

  /// Calls `body(i, j, at)` for each element of matrix b, which is element `at` of its tensor.
  template <class Body>
  void for_each_element(int64_t b, const Body& body) const {
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = 0; i < m; ++i) body(i, j, b * m * n + (is_column_major ? j * m + i : i * n + j));
    }
  }

  template <class T>
  [[nodiscard]] Matrix<T> matrix(const Tensor& tensor, int64_t b) const {
    Matrix<T> a(m, n);
    for_each_element(b, [&](int64_t i, int64_t j, int64_t at) { a(i, j) = element<T>(tensor, at); });
    return a;
  }

  /// Calls `body(b, A)` in parallel, with a Matrix<double> or a Matrix<Complex>.
  template <class Body>
  void for_each_matrix(const Tensor& tensor, const Body& body) const {
    parallel_for(count, m * n * steps, [&](int64_t b) {
      if (is_complex(tensor.dtype()))
        body(b, matrix<Complex>(tensor, b));
      else
        body(b, matrix<double>(tensor, b));
    });
  }
};

}  // namespace karat::linalg
