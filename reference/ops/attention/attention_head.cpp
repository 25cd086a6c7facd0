#include "reference/ops/attention/attention_core.h"

namespace karat {
namespace {

/// Not a power of two, which would put a transposed tile's rows in the same cache sets.
constexpr int64_t kTileKeys = 120;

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
  for (int64_t first = span.begin; first < span.end; first += kTileKeys)
    body(index_range(first, std::min(first + kTileKeys, span.end)));
}

Vectors Vectors::in(const Tensor& tensor, int64_t start, int64_t step, int64_t width, double factor) {
  return {.dtype = tensor.dtype(), .width = width, .read = [=, &tensor](int64_t index, double* values) {
            for (int64_t p = 0; p < width; ++p) values[p] = tensor[start + index * step + p];
            return factor;
          }};
}

RunningSoftmax::RunningSoftmax(int64_t rows, int64_t width)
    : width_(width), max_(rows, -kInfinity), sum_(rows), sink_(max_), o_(rows * width) {}

double RunningSoftmax::lse(int64_t row) const {
  const double of_keys = max_[row] + std::log(sum_[row]);
  if (sink_[row] == -kInfinity) return of_keys;
  return std::max(of_keys, sink_[row]) + std::log1p(std::exp(-std::abs(of_keys - sink_[row])));
}

// The backward's inputs are made from these sums, so the order of their operations is part of a case line.
void RunningSoftmax::add(const Attention& attention, const Indices& queries) {
  if (attention.sink) std::ranges::transform(queries, sink_.begin(), attention.sink);
  const Span span = cover(queries, attention.keys_of);
  if (span.size() == 0) return;
  const Doubles q = load_values(attention.q, queries);
  Eigen::Map<Doubles> o(o_.data(), q.rows(), width_);
  for_each_tile(span, [&](const Indices& keys) {
    const Pairs pairs(attention, queries, keys);
    Doubles scores = multiply(q, load_values(attention.k, keys));
    scores = scores.isFinite().select(attention.scale * scores, kNaN);
    if (const double cap = attention.soft_cap; cap > 0) scores = cap * (scores / cap).tanh();
    if (attention.alibi) scores += pairs.alibi;
    if (attention.bias) scores += pairs.bias;
    Doubles weights(scores.rows(), scores.cols());
    for (int64_t i = 0; i < q.rows(); ++i) {
      double highest = max_[i];
      for (int64_t j = 0; j < scores.cols(); ++j)
        highest = pairs.hidden(i, j) ? highest : std::max(highest, scores(i, j));
      const double rescale = highest > max_[i] ? std::exp(max_[i] - highest) : 1;
      max_[i] = highest;
      sum_[i] *= rescale;
      o.row(i) *= rescale;
      for (int64_t j = 0; j < scores.cols(); ++j)
        sum_[i] += weights(i, j) = pairs.hidden(i, j) ? 0 : std::exp(scores(i, j) - highest);
    }
    if (width_ == 0) return;
    if (attention.dropout) weights *= dropout_factors(attention, queries, keys);
    o += multiply(weights, load_values(attention.v, keys).transpose());
  });
}

}  // namespace karat
