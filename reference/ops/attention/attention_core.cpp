#include "reference/ops/attention/attention_core.h"

#include <numbers>
#include <numeric>

#include "reference/ops/gemm/product.h"

namespace karat {
namespace {

/// Not a power of two, which would put a transposed tile's rows in the same cache sets.
constexpr int64_t kTileKeys = 120;

/// What the second pass over the keys learns about one query.
struct RowErrors {
  double denominator = 0;  ///< relative: the sum of the errors of P
  double highest = 0;      ///< that any P may be
  Spread spread;
};

}  // namespace

Span cover(const Indices& indices, const std::function<Span(int64_t)>& span_of) {
  Span all;
  for (const int64_t index : indices) {
    const Span one = span_of(index);
    if (one.size() == 0) continue;
    all = all.size() == 0 ? one : Span{std::min(all.begin, one.begin), std::max(all.end, one.end)};
  }
  return all;
}

void for_each_tile(Span span, const std::function<void(const Indices&)>& body) {
  Indices tile;
  for (int64_t first = span.begin; first < span.end; first += kTileKeys) {
    tile.resize(std::min(kTileKeys, span.end - first));
    std::iota(tile.begin(), tile.end(), first);
    body(tile);
  }
}

Scores::Scores(const Attention& attention, const Model* model) : attention_(attention), model_(model) {
  if (model == nullptr) return;
  const DType step = step_dtype(attention.q.dtype);
  // Products with scale, two FP8 factors and log2(e), which is rounded itself; the bias; the subtraction.
  score_unit_ = 8 * model->unit() + 2 * model->narrow_unit(step);
  exp_error_ = model->function() + 2 * model->narrow_unit(step);
  // Attention kernels use the exponential that flushes its subnormal results.
  exp_underflow_ = 0x1p-126 + model->narrow_underflow(step);
}

void Scores::compute(const Panel& q, const Panel& k) {
  dots_.compute(q, k, model_);
  bias_.assign(k.count(), 0);
  const double cap = attention_.soft_cap;
  for (int64_t row = 0; row < q.count(); ++row) {
    const Span keys = attention_.keys_of(q.indices[row]);
    if (attention_.bias) attention_.bias(q.indices[row], k.indices, bias_.data());
    for (int64_t col = 0, pair = row * k.count(); col < k.count(); ++col, ++pair) {
      double& score = dots_.value[pair];
      if (!keys.contains(k.indices[col]) || bias_[col] == -kInfinity) {
        score = -kInfinity;
        continue;
      }
      const double scaled = std::isfinite(score) ? attention_.scale * score : kNaN;
      const double capped = cap > 0 ? cap * std::tanh(scaled / cap) : scaled;
      score = capped + bias_[col];
      if (model_ == nullptr) continue;
      double& bound = dots_.bound[pair];
      bound = std::abs(attention_.scale) * bound + score_unit_ * (std::abs(scaled) + std::abs(bias_[col]));
      // tanh has a slope of at most 1. Written with an exponential, its error is absolute.
      if (cap > 0) bound += 2 * exp_error_ * cap;
      if (model_->may_overflow(std::numbers::log2e * std::max(std::abs(scaled), score))) bound = kInfinity;
    }
  }
}

Estimate Scores::probability(int64_t pair, double lse, double offset_size) const {
  const double exponent = dots_.value[pair] - lse;
  const double error = dots_.bound[pair] + score_unit_ * offset_size + exp_error_;
  const double p = std::exp(exponent);
  // The polynomial is at least exp(error) - 1.
  const double bound =
      error < 1 ? p * error * (1 + error * (0.5 + error / 4)) : std::exp(exponent + error) - p;
  return {p, bound + std::min(p + bound, exp_underflow_)};
}

RunningSoftmax::RunningSoftmax(int64_t rows, int64_t width)
    : width_(width), max_(rows, -kInfinity), sum_(rows), o_(rows * width) {}

void RunningSoftmax::add(const Attention& attention, const Indices& queries) {
  const Span span = cover(queries, attention.keys_of);
  if (span.size() == 0) return;
  Panel q, k, v;
  q.load_values(attention.q, queries);
  Scores scores(attention, nullptr);
  Array<double> weights, factors, transposed, product(q.count() * width_);
  for_each_tile(span, [&](const Indices& keys) {
    k.load_values(attention.k, keys);
    scores.compute(q, k);
    const int64_t cols = k.count();
    weights.resize(q.count() * cols);
    factors.assign(cols, 1);
    for (int64_t row = 0; row < q.count(); ++row) {
      double highest = max_[row];
      for (int64_t col = 0; col < cols; ++col) highest = std::max(highest, scores[row * cols + col]);
      const double rescale = highest > max_[row] ? std::exp(max_[row] - highest) : 1;
      max_[row] = highest;
      sum_[row] *= rescale;
      for (int64_t col = 0; col < width_; ++col) o_[row * width_ + col] *= rescale;
      if (attention.dropout && width_ > 0) attention.dropout(queries[row], keys, factors.data());
      for (int64_t col = 0, pair = row * cols; col < cols; ++col, ++pair) {
        const double weight = scores[pair] == -kInfinity ? 0 : std::exp(scores[pair] - highest);
        sum_[row] += weight;
        weights[pair] = weight * factors[col];
      }
    }
    if (width_ == 0) return;
    v.load_values(attention.v, keys);
    transpose(v.values, cols, width_, transposed);
    multiply_nt(weights.data(), transposed.data(), product.data(), q.count(), width_, cols);
    for (size_t i = 0; i < product.size(); ++i) o_[i] += product[i];
  });
}

namespace {

/// The second pass: sums P * M * v, given each query's maximum and lse from the first.
std::vector<RowErrors> sum_values(const Attention& attention, const Indices& queries,
                                  const RunningSoftmax& softmax, const SumRules& rules, const Model& model,
                                  WeightedSums& sums) {
  std::vector<RowErrors> errors(queries.size());
  Panel q, k, v;
  q.load(attention.q, queries);
  Scores scores(attention, &model);
  std::vector<double> factors;
  // Before normalising, every row's largest weight is 1. Times a factor, it is rounded alike in all of them.
  const bool rounds_one = attention.dropout || is_fp8(rules.weights.dtype);
  for_each_tile(cover(queries, attention.keys_of), [&](const Indices& keys) {
    k.load(attention.k, keys);
    scores.compute(q, k);
    sums.start(k.count());
    factors.assign(keys.size(), 1);
    for (int64_t row = 0; row < q.count(); ++row) {
      const double lse = softmax.lse(row);
      const double offset_size = std::max(std::abs(lse), std::abs(softmax.max(row)));
      if (attention.dropout) attention.dropout(queries[row], keys, factors.data());
      for (int64_t col = 0, pair = row * k.count(); col < k.count(); ++col, ++pair) {
        if (scores[pair] == -kInfinity) continue;
        const Estimate p = scores.probability(pair, lse, offset_size);
        const double below_max = softmax.max(row) - scores[pair];
        errors[row].denominator += p.bound;
        errors[row].highest = std::max(errors[row].highest, p.value + p.bound);
        // Keys that a large bias has switched off say nothing about the others.
        if (below_max < 16) errors[row].spread.add(below_max);
        if (factors[col] == 0) continue;
        sums.set(row, col, {p.value * factors[col], p.bound * factors[col]}, rounds_one && below_max < 0.1);
      }
    }
    v.load(attention.v, keys);
    sums.add(v);
  });
  return errors;
}

}  // namespace

Attended attend(const Attention& attention, const Indices& queries, const SumRules& rules,
                const Model& model) {
  const int64_t rows = std::ssize(queries);
  const int64_t width = attention.v.width;
  RunningSoftmax softmax(rows, 0);
  softmax.add(attention, queries);
  Indices terms;
  for (const int64_t query : queries) terms.push_back(attention.keys_of(query).size());
  WeightedSums sums(terms, attention.v, rules, model);
  const std::vector<RowErrors> errors = sum_values(attention, queries, softmax, rules, model, sums);

  Attended attended = {.o = std::vector<Noisy>(rows * width, {Estimate::unspecified()}),
                       .lse = std::vector(rows, Estimate::unspecified()),
                       .peak = std::vector(rows, Estimate::unspecified())};
  const double narrow = model.narrow_unit(step_dtype(attention.q.dtype));
  for (int64_t row = 0; row < rows; ++row) {
    if (!(errors[row].denominator < std::numbers::e - 1)) continue;
    const auto count = static_cast<double>(terms[row]);
    // The denominator's terms, its additions and rescales, and the division by it.
    const double summing = model.sum(terms[row]) + (count / 8 + 2) * (model.function() + model.unit());
    const double shared = (1 + errors[row].denominator) * (1 + summing + 2 * narrow) - 1;
    for (int64_t col = 0; col < width; ++col) {
      Noisy& o = attended.o[row * width + col] = sums.result(row, col, count);
      if (o.is_unspecified()) continue;
      o.bound += shared * (std::abs(o.value) + o.bound);
      o.drift += 2 * narrow * std::abs(o.value);
      if (!errors[row].spread.is_wide()) o.sigma = 0;
    }
    const double lse = softmax.lse(row);
    if (lse == -kInfinity) {
      attended.lse[row] = {lse, 0};
      attended.peak[row] = {};
      continue;
    }
    const double max = softmax.max(row);
    const double last_steps =
        (model.function() + 4 * model.unit() + 2 * narrow) * (1 + std::abs(max) + lse - max);
    attended.lse[row] = {lse, std::log1p(shared) + last_steps};
    const double peak = std::exp(max - lse);
    attended.peak[row] = {peak, errors[row].highest * (1 + shared) - peak};
  }
  return attended;
}

}  // namespace karat
