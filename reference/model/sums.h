// Sums and matrix products in the error arithmetic. A kernel may add the terms in any order.
//
// The worst case grows with the sum of the terms' sizes, and a sum of terms that cancel only with its root.
// So here the drift and the variance set the limit, as far as the terms' regularity lets them.
#pragma once

#include "reference/model/estimates.h"
#include "reference/model/regularity.h"

namespace karat {

/// The sum of each row, in f32 unless `error` says how else.
Estimates sum(const Estimates& terms, const std::optional<SumError>& error = {});
/// The sum of each row of a * b. It knows that an error which all of one factor shares meets the signs of the
/// other.
Estimates dot(const Estimates& a, const Estimates& b, const std::optional<SumError>& error = {});
/// A sum over its number of terms.
Estimates averaged(const Estimates& total, int64_t count);
/// It may be a running mean, and so is not exact for integers as a sum is.
Estimates mean(const Estimates& terms);

/// Stored numbers as one side of a product. The summed index runs along the rows.
struct Panel {
  Panel() = default;
  /// Each value is a code times its scale. `scales` is empty, one column, or shaped like the codes.
  Panel(DType of, Doubles stored, const Doubles& scales = {});

  [[nodiscard]] Panel transposed() const;

  DType dtype = DType::f32;
  Doubles codes, values;
  /// What each value counts as in an error. Tensor cores align a sum by its operands' exponent fields, where
  /// a subnormal looks as large as the smallest normal number. A NaN or an infinity counts as 0.
  Doubles sizes;
};

/// The error of the additions of one sum, with all its terms exact.
struct SumNoise {
  double drift, variance;

  /// `squares` is the sum of the terms' squares, and `repeats` what their regularity multiplies it by. The
  /// variance alone is multiplied by at least `least_repeats`.
  SumNoise(const SumError& error, double sum, double squares, double repeats, double least_repeats = 1) {
    // What a partial sum has beyond chance comes from terms of one sign, whose errors add up.
    const double partial_squared = std::max(sum * sum, squares * repeats);
    const double beyond_chance =
        partial_squared > 9 * squares ? std::sqrt(partial_squared) - 3 * std::sqrt(squares) : 0;
    drift = error.drift * std::abs(sum) + error.bound / 2 * beyond_chance + error.underflow;
    variance =
        error.sigma * error.sigma * std::max(squares * std::max(repeats, least_repeats), sum * sum / 4);
  }
};

/// How a kernel multiplies two matrices.
struct ProductRules {
  std::vector<SumError> errors;  ///< one for each row of the result, or one for all
  bool rounds_operands = false;  ///< `errors` include a rounding of the stored operands
  double operand_underflow = 0;  ///< what an operand near zero may lose
  /// The left operand is computed, and last rounded with this unit. 0 for a stored one.
  double weight_unit = 0;
  double coarsest_unit = 0;  ///< weights that agree to this are rounded alike, in that step or an earlier one
  bool wants_noise_model = true;  ///< without it the worst case is the limit, at two thirds of the cost

  /// For operands of these dtypes and a result of that one.
  static ProductRules of(const Model& model, DType a, DType b, DType result, const Indices& terms);
  [[nodiscard]] const SumError& error(int64_t row) const { return errors[errors.size() == 1 ? 0 : row]; }
};

/// a * b^T, whose terms may come in parts. It is unspecified where a sum of them may overflow.
class ProductSum {
 public:
  ProductSum(const Precision& precision, ProductRules rules, int64_t rows, int64_t cols);

  void add(const Panel& a, const Panel& b);
  /// For computed weights. One that is exactly 0 takes no part; any other leaves a sum unspecified if it
  /// meets a NaN or an infinity.
  void add(const Estimates& weights, const Panel& b);
  /// One more term of each sum of stored operands.
  void add(const Doubles& addends);

  [[nodiscard]] Estimates result() const;
  [[nodiscard]] const Doubles& values() const { return values_; }
  /// Of stored operands: the sum of the terms' sizes.
  [[nodiscard]] const Doubles& sizes() const { return sizes_; }
  [[nodiscard]] std::vector<Regularity> left_regularity() const { return left_.result(); }

 private:
  const Precision& precision_;
  ProductRules rules_;
  int64_t terms_ = 0;
  RegularityMeter left_, right_;
  Eigen::ArrayXd left_totals_, right_totals_;  ///< of each line's sizes
  Doubles values_, sizes_, squares_;
  /// Of computed weights: the sums' bounds, and the weights' drifts and variances carried into them.
  Doubles bounds_, drifts_, variances_;
  Eigen::ArrayXd drift_totals_, square_totals_, largest_squares_;  ///< of each row's weights
};

}  // namespace karat
