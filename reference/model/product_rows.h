// Reading the operands of products, for their sums and for choosing a sample of them.
#pragma once

#include <span>

#include "reference/model/product.h"
#include "reference/model/sums.h"

namespace karat {

/// What the error model has to know about one row of an operand.
struct RowRange {
  double largest_code = 0;    ///< finite
  double largest_scale = 0;   ///< infinity included
  double smallest_scale = 1;  ///< zero aside, and at most 1
  bool is_integer = true;     ///< codes that fit tf32, times whole powers of two

  void add(double code, double scale) {
    const double size = std::abs(code);
    const double factor = std::abs(scale);
    if (size > largest_code && size < kInfinity) largest_code = size;
    if (factor > largest_scale) largest_scale = factor;
    if (factor < smallest_scale && factor > 0) smallest_scale = factor;
    is_integer = is_integer && size <= 2048 && size == static_cast<int>(size) && factor >= 1 &&
                 factor == power_of_two(exponent_of(factor));
  }
};

/// Reads some rows of an operand a few hundred terms at a time, and learns their ranges on the way.
class OperandReader {
 public:
  static constexpr int64_t kTerms = 256;

  OperandReader(const Product& product, const Operand& operand, std::span<const int64_t> rows,
                const Model& model)
      : product_(product), operand_(operand), rows_(rows), model_(model), ranges_(rows.size()) {}

  /// The terms from `first` on.
  Panel read(int64_t first);
  [[nodiscard]] const std::vector<RowRange>& ranges() const { return ranges_; }

 private:
  const Product& product_;
  const Operand& operand_;
  std::span<const int64_t> rows_;
  const Model& model_;
  std::vector<RowRange> ranges_;
};

/// With an A of dtype `a`, whose codes need not be there.
ProductRules rules_of(const Product& product, DType a, const Model& model, DType result);
inline ProductRules rules_of(const Product& product, const Model& model, DType result) {
  return rules_of(product, product.a.codes.tensor->dtype(), model, result);
}

/// The sums for these rows of A and of B, which are bound for `result`, with one more term each if there are
/// `addends`. Sums of small integers are exact only if they `may_be_exact`.
Estimates estimate_sums(const Product& product, std::span<const int64_t> rows, std::span<const int64_t> cols,
                        const Precision& f32, DType result, const Doubles* addends = nullptr,
                        bool may_be_exact = true);

/// The most that an f32 intermediate may reach, in whichever order a kernel applies the scales.
inline double scaled_intermediate(const RowRange& a, const RowRange& b, int64_t terms) {
  const double codes = std::max(a.largest_code, 1.0) * std::max(b.largest_code, 1.0);
  return std::max(a.largest_scale, b.largest_scale) * codes * static_cast<double>(terms) +
         a.largest_scale * b.largest_scale;
}

/// What a step on the way to a scaled product loses to underflow is multiplied by the remaining factors.
inline double scaled_underflow(const RowRange& a, const RowRange& b, int64_t terms, const Model& model) {
  const double others = std::max(a.largest_code, 1.0) * std::max(b.largest_code, 1.0) *
                        std::max({a.largest_scale, b.largest_scale, 1.0});
  return 2 * model.underflow() * static_cast<double>(terms) * others;
}

/// Chooses a sample, and a check of the rest, unless the products are cheap or may have non-finite results.
void choose_sample(const Products& products, const Model& model, Expectation& d);

}  // namespace karat
