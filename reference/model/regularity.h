// Whether the roundings along a line of numbers average out. They do not where the numbers repeat or keep one
// sign, and that is read from the numbers themselves, so that a user's tensors get the rule that generated
// ones do.
#pragma once

#include "reference/model/arrays.h"

namespace karat {

struct Regularity {
  /// How often a value occurs, as a mean weighted by size. Equal values are rounded alike.
  double repeats = 1;
  /// Two values drawn by size are equal one time in five or more.
  bool has_few_values = false;
  /// From 0 to 1: how far the line keeps one sign, overall or in runs.
  double coherence = 0;

  /// What multiplies the variance of rounding each value, before it meets its partner in `other`.
  [[nodiscard]] double rounding_repeats(const Regularity& other) const {
    // A partner that is nearly constant passes on whatever bias the roundings have.
    const double shared = other.has_few_values ? std::max(repeats, other.repeats) : repeats;
    return std::max({shared * other.coherence, has_few_values ? repeats : 1, 1.0});
  }
};

/// What multiplies the variance of a sum of `terms` products of two lines.
inline double product_repeats(const Regularity& a, const Regularity& b, double terms, bool rounds_operands) {
  double repeats = std::max(terms * a.coherence * b.coherence / 2, 1.0);
  if (a.has_few_values && b.has_few_values) repeats = std::max(repeats, std::min(a.repeats, b.repeats));
  return rounds_operands ? std::max({repeats, a.rounding_repeats(b), b.rounding_repeats(a)}) : repeats;
}

/// Measures the rows of an array, whose columns may come in parts.
class RegularityMeter {
 public:
  /// Values count as equal if they agree to half of `unit`, or to 12 bits.
  RegularityMeter(int64_t rows, double unit);

  /// Each value has the weight in `sizes`, which is finite or makes the row irregular.
  void add(const Doubles& values, const Doubles& sizes);
  [[nodiscard]] std::vector<Regularity> result() const;

 private:
  static constexpr int kBucketBits = 6;
  static constexpr int kBuckets = 1 << kBucketBits;

  struct Row {
    double total = 0, signed_total = 0, squares = 0;
    int64_t nonzero = 0, signs = 0, kept_signs = 0;
    int last_sign = 0;
  };

  int dropped_bits_;
  int64_t terms_ = 0;
  std::vector<Row> rows_;
  Doubles buckets_;  ///< per row, the sizes summed by a hash of the value
};

}  // namespace karat
