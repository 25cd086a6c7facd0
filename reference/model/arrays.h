// Tensors as Eigen arrays of fp64 values, a block at a time.
#pragma once

#include <Eigen/Core>
#include <vector>

#include "reference/core/tensor.h"

namespace karat {

using Doubles = Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Mask = Eigen::Array<bool, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// Where an array lies in a tensor: element (i, j) is scalar starts[i] + j * step.
struct Lines {
  Indices starts;
  int64_t length = 0;
  int64_t step = 1;

  /// Lines `first` to `end` of those that start `pitch` apart.
  static Lines range(int64_t first, int64_t end, int64_t pitch, int64_t length, int64_t step = 1);
  static Lines rows(int64_t first, int64_t end, int64_t cols) { return range(first, end, cols, cols); }
  /// Columns of a [rows, cols] tensor, each as a row of the array.
  static Lines columns(int64_t first, int64_t end, int64_t rows, int64_t cols) {
    return range(first, end, 1, rows, cols);
  }
  /// Elements `first` to `end` as one row.
  static Lines run(int64_t first, int64_t end) { return {{first}, end - first}; }

  [[nodiscard]] int64_t count() const { return std::ssize(starts); }
  [[nodiscard]] Lines shifted(int64_t by) const;

  /// Calls `visit(index in the array, index in the tensor)`.
  template <class Visit>
  void for_each(const Visit& visit) const {
    int64_t entry = 0;
    for (const int64_t start : starts) {
      for (int64_t j = 0; j < length; ++j) visit(entry++, start + j * step);
    }
  }
};

Doubles load(const Tensor& tensor, const Lines& lines);
/// Rounds each value once to the tensor's dtype.
void store(const Doubles& values, const Lines& lines, Tensor& tensor, Overflow overflow = Overflow::standard);

/// Calls `body(first, end)` in parallel on blocks of `count` lines of `length` elements. A block fits the
/// cache, unless one line is longer than that.
void for_each_block(int64_t count, int64_t length, const std::function<void(int64_t, int64_t)>& body);
/// The same for elementwise work on a [rows, cols] tensor, whose long rows are cut up.
void for_each_patch(int64_t rows, int64_t cols, const std::function<void(const Lines&)>& body);

/// a * b^T.
Doubles multiply(const Doubles& a, const Doubles& b);
void add_product(Doubles& sum, const Doubles& a, const Doubles& b);

}  // namespace karat
