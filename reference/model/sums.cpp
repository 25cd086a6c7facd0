#include "reference/model/sums.h"

#include <numeric>

namespace karat {
namespace {

/// Up to so many terms the worst case is as good as statistics, and costs less.
constexpr int64_t kFewTerms = 16;

/// What an error may be in every term at once: the drift, and a rounding that happens to be alike in all.
Doubles alike_error(const Estimates& x) { return x.limit(2); }

/// A term's drift differs from its neighbours', and so is noise too.
Doubles term_variance(const Estimates& x) { return x.variance + 0.25 * x.drift.square(); }

Doubles signs(const Doubles& x) { return (x < 0).select(Doubles::Constant(x.rows(), x.cols(), -1), 1); }

/// `alike()` gives a further way in which the errors of each row may add up.
Estimates add_up(const Estimates& terms, const std::optional<SumError>& given_error,
                 const std::function<Eigen::ArrayXd()>& alike) {
  const Model& model = terms.precision->model;
  const int64_t count = terms.cols();
  const SumError error = given_error.value_or(model.plain_sum(DType::f32, count));
  Doubles sizes = terms.most();
  for (int64_t i = terms.is_ordinary() ? sizes.size() : 0; i < sizes.size(); ++i) {
    if (!std::isfinite(terms.value(i))) sizes(i) = terms.bound(i);
    if (terms.may_have_overflowed(i)) sizes(i) = kInfinity;
  }
  Estimates total = terms.precision->exact(Doubles::Zero(terms.rows(), 1));
  std::vector<int64_t> cancelling;
  for (int64_t i = 0; i < terms.rows(); ++i) {
    const double* row = terms.value.data() + i * count;
    // In order, so that the bits do not depend on the CPU's vectors: some inputs are made from sums.
    const double value = total.value(i) = std::accumulate(row, row + count, 0.0);
    const double size = sizes.row(i).sum();
    const double carried = terms.bound.row(i).sum();
    const auto is_whole = [](double x) { return x == std::trunc(x); };
    if (model.may_overflow(size)) {
      total.leave_unspecified(i);
    } else if (std::isfinite(value) && size > 0 &&
               !(carried == 0 && size <= error.exact_limit && std::all_of(row, row + count, is_whole))) {
      total.drift(i) = total.bound(i) = carried + error.bound * size + error.underflow;
      if (count > kFewTerms && std::abs(value) < size / 2) cancelling.push_back(i);
    }
  }
  if (cancelling.empty()) return total;

  const auto regularity_at = [&](double unit) {
    RegularityMeter meter(terms.rows(), unit);
    meter.add(terms.value, sizes);
    return meter.result();
  };
  const std::vector<Regularity> regularity = regularity_at(terms.precision->unit);
  // Narrow roundings outweigh the additions', so even the repeats among many values count.
  const std::vector<Regularity> finely =
      terms.precision->dtype != DType::f32 ? regularity_at(0) : std::vector<Regularity>(terms.rows());
  const Doubles variances = term_variance(terms);
  Eigen::ArrayXd coherent = (signs(terms.value) * alike_error(terms)).rowwise().sum().abs();
  if (alike) coherent = coherent.max(alike());
  for (const int64_t i : cancelling) {
    const Regularity& row = regularity[i];
    const double repeats = row.has_few_values ? row.repeats : std::max(finely[i].repeats / 2, 1.0);
    const SumNoise noise(error, total.value(i), sizes.row(i).square().sum(),
                         std::max(repeats, static_cast<double>(count) * row.coherence / 2));
    total.variance(i) = noise.variance + repeats * variances.row(i).sum();
    total.drift(i) = noise.drift + std::max(coherent(i) - std::sqrt(total.variance(i)), 0.0);
  }
  total.bound = total.limit();
  return total;
}

/// Terms that err together, as when they recur with a period or share an operand, move a row's sums in
/// proportion to the size of those sums. That exceeds the terms' own noise as far as the terms fail to
/// cancel.
double repeats_in_results(const Doubles& sums, const Doubles& squares) {
  const Doubles ratios = sums.abs() / squares.sqrt();
  const double mean =
      std::isfinite(ratios.sum()) ? ratios.mean() : ratios.isFinite().select(ratios, 0).mean();
  return 0.8 * mean * mean;  // 0.5 for terms that are independent
}

}  // namespace

Estimates sum(const Estimates& terms, const std::optional<SumError>& error) {
  return add_up(terms, error, {});
}

Estimates dot(const Estimates& a, const Estimates& b, const std::optional<SumError>& error) {
  return add_up(a * b, error, [&]() -> Eigen::ArrayXd {
    return (a.value * alike_error(b))
        .rowwise()
        .sum()
        .abs()
        .max((b.value * alike_error(a)).rowwise().sum().abs());
  });
}

Estimates averaged(const Estimates& total, int64_t count) {
  // The sum may be multiplied by an approximate reciprocal.
  const double reciprocal = 1 / static_cast<double>(count);
  const Doubles value = total.value / static_cast<double>(count);
  const Estimates quotient = {total.precision, value, total.bound * reciprocal, total.drift * reciprocal,
                              total.variance * reciprocal * reciprocal};
  const Model& model = total.precision->model;
  return rounded(rounded_in_f32(quotient, model.function() / model.unit()));
}

Estimates mean(const Estimates& terms) {
  SumError error = terms.precision->model.plain_sum(DType::f32, terms.cols());
  error.exact_limit = 0;
  return averaged(sum(terms, error), terms.cols());
}

Panel::Panel(DType of, Doubles stored, const Doubles& scales)
    : dtype(of), codes(std::move(stored)), values(codes) {
  const double floor = is_integer(dtype) ? 0 : format_of(dtype).smallest_normal();
  // The product is the floor or more for any code but 0, and a select would not be vectorised.
  sizes = codes.abs().max((codes.abs() * 0x1p60).min(floor));
  if (scales.cols() == 1) {
    values.colwise() *= scales.col(0);
    sizes.colwise() *= scales.col(0).abs();
  } else if (scales.size() > 0) {
    values *= scales;
    sizes *= scales.abs();
  }
  if (!std::isfinite(values.sum())) sizes = values.isFinite().select(sizes, 0);
}

Panel Panel::transposed() const {
  Panel panel;
  panel.dtype = dtype;
  panel.codes = codes.transpose();
  panel.values = values.transpose();
  panel.sizes = sizes.transpose();
  return panel;
}

ProductRules ProductRules::of(const Model& model, DType a, DType b, DType result, const Indices& terms) {
  // Only two narrow operands meet in the narrow accumulator.
  const auto is_narrow = [](DType dtype) { return format_of(dtype).bits <= 8 && !is_integer(dtype); };
  const bool has_f32 = a == DType::f32 || b == DType::f32;
  const DType operands = a == b || (is_narrow(a) && is_narrow(b)) ? a : has_f32 ? DType::f32 : DType::bf16;
  ProductRules rules = {.rounds_operands = has_f32 && model.allows(Allowance::tf32)};
  for (const int64_t count : terms) rules.errors.push_back(model.sum_of_products(operands, result, count));
  // Below f32's normal range an operand loses all its bits on flushing hardware, and 13 on the way to tf32.
  if (rules.rounds_operands) rules.operand_underflow = 2 * model.tolerances[DType::tf32].underflow;
  if (model.flushes()) rules.operand_underflow = model.underflow();
  return rules;
}

ProductSum::ProductSum(const Precision& precision, ProductRules rules, int64_t rows, int64_t cols)
    : precision_(precision),
      rules_(std::move(rules)),
      left_(rules_.wants_noise_model ? rows : 0, rules_.coarsest_unit),
      right_(rules_.wants_noise_model ? cols : 0, 0),
      left_totals_(Eigen::ArrayXd::Zero(rows)),
      right_totals_(Eigen::ArrayXd::Zero(cols)),
      values_(Doubles::Zero(rows, cols)),
      drift_totals_(left_totals_),
      square_totals_(left_totals_),
      largest_squares_(left_totals_) {
  if (rules_.wants_noise_model) squares_ = values_;
  if (rules_.weight_unit == 0) {
    sizes_ = values_;
  } else {
    bounds_ = drifts_ = variances_ = values_;
  }
}

void ProductSum::add(const Panel& a, const Panel& b) {
  terms_ += a.values.cols();
  add_product(values_, a.values, b.values);
  add_product(sizes_, a.sizes, b.sizes);
  left_totals_ += a.sizes.rowwise().sum();
  right_totals_ += b.sizes.rowwise().sum();
  if (!rules_.wants_noise_model) return;
  add_product(squares_, a.sizes.square(), b.sizes.square());
  left_.add(a.codes, a.sizes);
  right_.add(b.codes, b.sizes);
}

void ProductSum::add(const Estimates& weights, const Panel& b) {
  terms_ += weights.cols();
  const Doubles sizes = weights.most();
  if (std::isfinite(b.values.sum())) {
    add_product(values_, weights.value, b.values);
    add_product(drifts_, weights.drift, b.values);
  } else {
    const Doubles finite_values = b.values.isFinite().select(b.values, 0);
    add_product(values_, weights.value, finite_values);
    add_product(drifts_, weights.drift, finite_values);
    const Doubles meetings = multiply((sizes != 0).cast<double>(), (!b.values.isFinite()).cast<double>());
    bounds_ = (meetings > 0).select(kInfinity, bounds_);
  }
  Doubles bounds = weights.bound;
  for (int64_t i = 0; i < bounds.rows(); ++i) bounds.row(i) += rules_.error(i).bound * sizes.row(i);
  const Doubles b_squares = b.sizes.square();
  add_product(bounds_, bounds, b.sizes);
  const Doubles squares = weights.value.square();
  add_product(squares_, squares, b_squares);
  square_totals_ += squares.rowwise().sum();
  largest_squares_ = largest_squares_.max(squares.rowwise().maxCoeff());
  add_product(variances_, term_variance(weights), b_squares);
  left_totals_ += weights.value.abs().rowwise().sum();
  right_totals_ += b.sizes.rowwise().sum();
  drift_totals_ += weights.drift.rowwise().sum();
  left_.add(weights.value, weights.value.abs());
  right_.add(b.codes, b.sizes);
}

void ProductSum::add(const Doubles& addends) {
  const Doubles sizes = addends.isFinite().select(addends.abs(), 0);
  values_ += addends;
  sizes_ += sizes;
  if (rules_.wants_noise_model) squares_ += sizes.square();
}

Estimates ProductSum::result() const {
  const bool is_weighted = rules_.weight_unit > 0;
  const int64_t cols = values_.cols();
  Estimates total = precision_.exact(Doubles::Zero(values_.rows(), cols));
  total.value = values_;
  const std::vector<Regularity> left = left_.result(), right = right_.result();
  const auto terms = static_cast<double>(terms_);
  for (int64_t i = 0; i < total.rows(); ++i) {
    SumError error = rules_.error(i);
    const double underflow = error.underflow + rules_.operand_underflow * left_totals_(i);
    const double row_repeats =
        rules_.wants_noise_model ? repeats_in_results(values_.row(i), squares_.row(i)) : 1;
    const double drift_share = is_weighted && left_totals_(i) > 0 ? drift_totals_(i) / left_totals_(i) : 0;
    // Before it is normalised, the largest weight of every row is the same number, and so rounded alike.
    const double alike =
        square_totals_(i) > 0 ? rules_.weight_unit * largest_squares_(i) / square_totals_(i) : 0;
    for (int64_t j = 0, at = i * cols; j < cols; ++j, ++at) {
      const double value = values_(at);
      const double bound = is_weighted ? bounds_(at) : error.bound * sizes_(at);
      if (precision_.model.may_overflow(is_weighted ? bound + std::abs(value) : sizes_(at))) {
        total.leave_unspecified(at);
        continue;
      }
      if (bound == 0 || !std::isfinite(value)) continue;
      error.underflow = underflow + rules_.operand_underflow * right_totals_(j);
      total.drift(at) = total.bound(at) = bound + error.underflow;
      if (!rules_.wants_noise_model) continue;
      const SumNoise noise(error, value, squares_(at),
                           product_repeats(left[i], right[j], terms, rules_.rounds_operands), row_repeats);
      total.drift(at) = noise.drift;
      total.variance(at) = noise.variance;
      if (!is_weighted) continue;
      total.variance(at) += variances_(at) * std::max(left[i].rounding_repeats(right[j]), row_repeats);
      const double coherent = std::max(std::abs(drifts_(at)), drift_share * std::abs(value));
      total.drift(at) += std::max(coherent - std::sqrt(total.variance(at)), alike * std::abs(value));
    }
  }
  if (rules_.wants_noise_model) total.bound = total.limit();
  return total;
}

}  // namespace karat
