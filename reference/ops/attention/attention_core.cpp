#include "reference/ops/attention/attention_core.h"

#include <numbers>

namespace karat {
namespace {

/// The products with scale, two FP8 factors and log2(e), which is rounded itself, may come in any order.
constexpr double kFoldedConstants = 7;

/// The codes, and one factor for each vector.
std::pair<Doubles, Doubles> read(const Vectors& vectors, const Indices& wanted) {
  Doubles codes(std::ssize(wanted), vectors.width), factors(std::ssize(wanted), 1);
  for (int64_t i = 0; i < codes.rows(); ++i)
    factors(i) = vectors.read(wanted[i], codes.data() + i * codes.cols());
  return {std::move(codes), std::move(factors)};
}

Estimates capped(const Estimates& z, double cap) {
  // tanh has a slope of at most 1. Written with an exponential, its error is absolute. That of the
  // instruction behind fast math is relative, and is no rounding.
  const Precision& precision = *z.precision;
  const Doubles ones = Doubles::Ones(z.rows(), z.cols());
  Estimates result = function_of(z, cap * (z.value / cap).tanh(), ones,
                                 ones * (2 * cap * (precision.function + precision.unit)));
  if (!precision.model.allows(Allowance::fast_math)) return result;
  const Doubles approximation = 0x1.1p-11 * result.most().min(cap);
  return with_drift(std::move(result), approximation);
}

/// 1 - tanh^2, from the capped scores.
Estimates slopes_of_cap(const Estimates& scores, double cap) {
  // Near saturation a kernel's tanh is the same for many scores, so its error does not average out.
  const Doubles saturation = Doubles::Constant(scores.rows(), scores.cols(), 4 * scores.precision->function);
  return with_drift(rounded(square(scores * (1 / cap))) * -1 + 1, saturation);
}

/// An online softmax multiplies its sums by an exponential whenever a tile raises the maximum.
double rescaling_error(const Model& model, int64_t terms) {
  return static_cast<double>(terms) / 8 * (model.function() + model.unit());
}

ProductRules weighted_rules(const Precision& precision, const Indices& terms, DType x,
                            const Narrowing& narrowing, DType result) {
  const Model& model = precision.model;
  ProductRules rules = ProductRules::of(model, narrowing.dtype, x, step_dtype(result), terms);
  rules.weight_unit = model.tolerances[narrowing.dtype].unit;
  // The exponent of a weight is about this large, and its rounding becomes a relative error.
  constexpr double kTypicalExponent = 8;
  rules.coarsest_unit = std::max(rules.weight_unit, kTypicalExponent * precision.unit);
  for (size_t i = 0; i < terms.size(); ++i) {
    SumError& error = rules.errors[i];
    error.bound += rescaling_error(model, terms[i]);
    error.sigma += rescaling_error(model, terms[i]) / kDeviations;
    error.underflow /= std::clamp(narrowing.least_scale, 0x1p-126, 1.0);
  }
  return rules;
}

/// How far the sum of a row's P may be from 1, which moves lse and, alike, all of the row's o.
class Denominators {
 public:
  explicit Denominators(int64_t rows)
      : bound_(Eigen::ArrayXd::Zero(rows)),
        drift_(bound_),
        variance_(bound_),
        shared_sigma_(bound_),
        highest_(bound_) {}

  void add(const Estimates& p, const Panel& k) {
    bound_ += p.bound.rowwise().sum();
    drift_ += p.drift.rowwise().sum();
    variance_ += p.variance.rowwise().sum();
    highest_ = highest_.max(p.most().rowwise().maxCoeff());
    // As far as keys are alike, beyond chance, so are the errors of their scores.
    const auto count = static_cast<double>(k.values.rows());
    const double likeness = (k.values.colwise().sum().square().sum() / k.values.square().sum() - 1) / count;
    shared_sigma_ +=
        p.variance.sqrt().rowwise().sum() * (likeness < 1 ? std::sqrt(std::max(likeness, 0.0)) : 1);
  }

  /// The sink's share of each row, as one column.
  void add_sinks(const Estimates& p) {
    bound_ += p.bound.col(0);
    drift_ += p.bound.col(0);
  }

  [[nodiscard]] bool is_known(int64_t row) const { return bound_(row) < std::numbers::e - 1; }
  [[nodiscard]] double limit(int64_t row, const Regularity& weights) const {
    const double variance = variance_(row) * (weights.has_few_values ? weights.repeats : 1);
    return std::min(bound_(row),
                    drift_(row) + kDeviations * std::hypot(std::sqrt(variance), shared_sigma_(row)));
  }
  [[nodiscard]] double highest(int64_t row) const { return highest_(row); }

 private:
  Eigen::ArrayXd bound_, drift_, variance_, shared_sigma_, highest_;
};

}  // namespace

Panel load_panel(const Vectors& vectors, const Indices& wanted) {
  auto [codes, factors] = read(vectors, wanted);
  return {vectors.dtype, std::move(codes), factors};
}

Doubles load_values(const Vectors& vectors, const Indices& wanted) {
  const auto [codes, factors] = read(vectors, wanted);
  return codes.colwise() * factors.col(0);
}

Pairs::Pairs(const Attention& attention, const Indices& queries, const Indices& keys)
    : hidden(std::ssize(queries), std::ssize(keys)) {
  if (attention.bias) bias.resize(hidden.rows(), hidden.cols());
  for (int64_t i = 0; i < hidden.rows(); ++i) {
    const Span visible = attention.keys_of(queries[i]);
    for (int64_t j = 0; j < hidden.cols(); ++j) hidden(i, j) = !visible.contains(keys[j]);
    if (attention.bias) attention.bias(queries[i], keys, bias.data() + i * bias.cols());
  }
  if (attention.bias) {
    hidden = hidden || bias == -kInfinity;
    bias = hidden.select(0, bias);
  }
  if (!attention.alibi) return;
  alibi = alibi_sizes = Doubles::Zero(hidden.rows(), hidden.cols());
  for (int64_t i = 0; i < hidden.rows(); ++i) {
    const auto [slope, position, freedom] = attention.alibi(queries[i]);
    for (int64_t j = 0; j < hidden.cols(); ++j) {
      if (hidden(i, j)) continue;
      const int64_t distance = std::abs(position - keys[j]);
      alibi(i, j) = -slope * static_cast<double>(distance);
      alibi_sizes(i, j) = std::abs(slope) * static_cast<double>(std::max(distance, freedom));
    }
  }
}

Doubles dropout_factors(const Attention& attention, const Indices& queries, const Indices& keys) {
  Doubles factors(std::ssize(queries), std::ssize(keys));
  for (int64_t i = 0; i < factors.rows(); ++i)
    attention.dropout(queries[i], keys, factors.data() + i * factors.cols());
  return factors;
}

ProductRules dot_rules(const Model& model, const Panel& a, const Panel& b) {
  ProductRules rules = ProductRules::of(model, a.dtype, b.dtype, DType::f32, {a.values.cols()});
  SumError& error = rules.errors.front();
  // Unfused code rounds its scaled operands, or each product.
  const double narrow = model.narrow_unit(step_dtype(b.dtype));
  error.bound += narrow;
  error.sigma = std::hypot(error.sigma, narrow / std::numbers::sqrt2);
  rules.rounds_operands = rules.rounds_operands || narrow > 0;
  rules.operand_underflow += model.narrow_underflow(step_dtype(b.dtype));
  // A short sum in f32 errs so little that its worst case will do.
  rules.wants_noise_model = error.bound > 0x1p-15;
  return rules;
}

Estimates dots(const Precision& precision, const Panel& a, const Panel& b) {
  ProductSum sums(precision, dot_rules(precision.model, a, b), a.values.rows(), b.values.rows());
  sums.add(a, b);
  if (precision.dtype == DType::f32) return finite(sums.result());
  return unspecified_where(sums.sizes() > precision.largest, rounded(finite(sums.result())));
}

Estimates probabilities(const Attention& attention, const Pairs& pairs, const Panel& q, const Panel& k,
                        const Estimates& lse, Estimates* cap_slopes) {
  const Precision& precision = *lse.precision;
  Estimates scores =
      rounded_in_f32(zero_where(pairs.hidden, dots(precision, q, k)) * attention.scale, kFoldedConstants);
  if (attention.soft_cap > 0) {
    scores = capped(scores, attention.soft_cap);
    if (cap_slopes != nullptr) *cap_slopes = slopes_of_cap(scores, attention.soft_cap);
  }
  const double unit = precision.unit + (kFoldedConstants - 1) * precision.model.unit();
  if (attention.alibi)
    scores = with_drift(scores + finite(precision.exact(pairs.alibi)), pairs.alibi_sizes * unit);
  if (attention.bias)
    scores = with_drift(scores + finite(precision.exact(pairs.bias)), pairs.bias.abs() * unit);
  Estimates p = exp_minus(scores, lse);
  // Attention kernels use the exponential that flushes its subnormal results.
  const Doubles flushed = p.most().min(0x1p-126);
  return zero_where(pairs.hidden, with_drift(std::move(p), flushed));
}

Estimates with_rounded_lse(Estimates x, const Estimates& lse) {
  if (x.precision->dtype == DType::f32) return x;
  const Doubles error = x.most().colwise() * (x.precision->unit * lse.value.col(0).abs()).expm1();
  return with_noise(std::move(x), error);
}

WeightedSums::WeightedSums(const Precision& precision, const Indices& terms, const Vectors& x,
                           const Narrowing& narrowing, DType result)
    : model_(precision.model),
      narrowing_(narrowing),
      rules_(weighted_rules(precision, terms, x.dtype, narrowing, result)),
      sums_(precision, rules_, std::ssize(terms), x.width),
      totals_(Eigen::ArrayXd::Zero(std::ssize(terms))),
      largest_x_(Doubles::Zero(1, x.width)) {}

Estimates WeightedSums::narrowed(Estimates weights) const {
  const Tolerance& format = model_.tolerances[narrowing_.dtype];
  const double underflow = std::max(format.underflow, rules_.operand_underflow) / narrowing_.least_scale;
  const double smallest_normal = underflow / format.unit;
  const Doubles most = weights.most();
  for (int64_t i = 0; i < most.rows(); ++i) {
    // On tensor cores a subnormal weight also counts as the smallest normal one.
    const double step = underflow + rules_.error(i).bound * smallest_normal;
    weights.bound.row(i) += format.unit * most.row(i) + (2 * most.row(i)).min(step);
  }
  weights.variance += (format.unit / 2 * most).max(most.min(0.7 * underflow)).square();
  weights.drift += (most < underflow).select(most, 0);  // all that round to 0 err the same way
  const double largest = format.largest / narrowing_.most_scale;
  if (most.sum() < largest) return weights;
  const Mask overflows = (is_fp8(narrowing_.dtype) ? Doubles(weights.value.abs()) : most) > largest;
  return unspecified_where(overflows, std::move(weights));
}

void WeightedSums::add(const Estimates& weights, const Panel& x) {
  totals_ += weights.most().rowwise().sum();
  largest_x_ = largest_x_.max(x.sizes.colwise().maxCoeff());
  sums_.add(narrowed(weights), x.transposed());
}

Estimates WeightedSums::result(const Eigen::ArrayXd& headroom) const {
  const Doubles reach = multiply(totals_ * headroom, largest_x_.transpose());
  return unspecified_where(reach > Precision(model_).largest, sums_.result());
}

Attended attend(const Precision& precision, const Attention& attention, const Indices& queries,
                const Narrowing& narrowing, DType result) {
  const Model& model = precision.model;
  const int64_t rows = std::ssize(queries);
  RunningSoftmax softmax(rows, 0);
  softmax.add(attention, queries);
  Indices terms(rows);
  Doubles max_of_keys(rows, 1), sinks(rows, 1), lse(rows, 1);
  for (int64_t i = 0; i < rows; ++i) {
    terms[i] = attention.keys_of(queries[i]).size();
    max_of_keys(i) = softmax.max(i);
    sinks(i) = softmax.sink(i);
    lse(i) = softmax.lse(i);
  }
  const Mask is_empty = lse == -kInfinity;
  const Doubles max = is_empty.select(0, max_of_keys.max(sinks));
  const Doubles known_lse = is_empty.select(0, lse);
  // A kernel subtracts a running maximum, or lse.
  const Estimates offset = finite(with_drift(
      precision.exact(known_lse), known_lse.abs().max(max.abs()) * (kFoldedConstants * model.unit())));

  WeightedSums sums(precision, terms, attention.v, narrowing, result);
  Denominators denominators(rows);
  const Panel q = load_panel(attention.q, queries);
  for_each_tile(cover(queries, attention.keys_of), [&](const Indices& keys) {
    const Panel k = load_panel(attention.k, keys);
    Estimates p = probabilities(attention, Pairs(attention, queries, keys), q, k, offset);
    denominators.add(p, k);
    if (attention.dropout) p = p * precision.exact(dropout_factors(attention, queries, keys));
    sums.add(p, load_panel(attention.v, keys));
  });

  if (attention.sink) {
    const Mask is_off = sinks == -kInfinity;
    const Estimates logits = rounded(rounded_in_f32(precision.exact(is_off.select(0, sinks)), 2));
    denominators.add_sinks(zero_where(is_off, exp_minus(logits, offset)));
  }

  // The relative error of the denominator: its terms, its additions and its rescales.
  const double narrow = precision.unit - model.unit();
  const std::vector<Regularity> regularity = sums.regularity();
  Eigen::ArrayXd counts(rows), relative(rows), highest(rows);
  Mask is_open(rows, 1);
  for (int64_t i = 0; i < rows; ++i) {
    const double summing = attention.sink ? model.sum(terms[i] + 1) + rescaling_error(model, terms[i] + 24)
                                          : model.sum(terms[i]) + rescaling_error(model, terms[i] + 16);
    relative(i) = (1 + denominators.limit(i, regularity[i])) * (1 + summing) - 1;
    counts(i) = static_cast<double>(terms[i]);
    highest(i) = denominators.highest(i);
    is_open(i) = !denominators.is_known(i);
  }
  const auto finish = [&](const Estimates& x, const Doubles& error) {
    return unspecified_where(is_open, with_drift(x, error));
  };
  // Unfused code rounds the denominator and the quotient, or lse.
  const auto normalised = [&](Estimates x) {
    return narrow > 0 ? with_rounded_lse(rounded(std::move(x), 2), offset) : x;
  };
  // A kernel may leave the sink to the end, and until then weigh its keys against the largest of them.
  if (attention.sink) counts = counts.max((known_lse - max_of_keys).col(0).min(690).exp());
  const Estimates o = sums.result(counts);
  const Doubles last_steps =
      (model.function() + 4 * model.unit() + 2 * narrow) * (1 + max.abs() + known_lse - max);
  const Doubles peak = is_empty.select(0, (max_of_keys - known_lse).exp());
  return {.o = normalised(finish(o, o.most().colwise() * relative)),
          .lse = finish(precision.exact(lse), last_steps.colwise() + relative.log1p() + 2 * narrow),
          .peak = normalised(finish(precision.exact(peak), (-peak).colwise() + highest * (1 + relative))),
          .sees_no_key = max_of_keys == -kInfinity && !lse.isNaN()};
}

}  // namespace karat
