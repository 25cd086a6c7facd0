// Which rows and columns of a costly product are computed.
#include <numeric>

#include "reference/ops/gemm/product_rows.h"

namespace karat {
namespace {

/// The largest Euclidean norm of a row, or infinity if an element is not finite; and the range of all rows.
std::pair<double, RowRange> survey(const Product& product, const Operand& operand, const Indices& rows) {
  std::vector<double> squares(rows.size());
  std::vector<double> scales(rows.size());
  walk(product, operand, rows, [&](int64_t r, int64_t /*p*/, double code, double scale) {
    squares[r] += code * scale * code * scale;
    scales[r] = std::max(scales[r], std::abs(scale));
  });
  const auto larger = [](double a, double b) { return std::isnan(b) ? kInfinity : std::max(a, b); };
  return {std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0, larger)),
          {.largest_code = format_of(operand.codes.tensor->dtype()).largest,
           .largest_scale = std::accumulate(scales.begin(), scales.end(), 0.0, larger)}};
}

/// No result is larger than this. Infinity if one may be non-finite or unspecified.
double magnitude_limit(const Products& products, const Model& model) {
  const Indices b_rows = index_range(0, std::ssize(products.columns));
  std::vector<double> limits(products.parts.size());
  for_each_part(products, [&](int64_t index) {
    const Product& part = products.parts[index];
    const auto [a_norm, a_range] = survey(part, part.a, part.rows);
    const auto [b_norm, b_range] = survey(part, part.b, b_rows);
    const bool scales_may_overflow =
        part.a.scales.tensor != nullptr &&
        model.may_overflow(scaled_intermediate(a_range, b_range, part.all_terms()));
    limits[index] = scales_may_overflow || std::isnan(a_norm * b_norm) ? kInfinity : 1.01 * a_norm * b_norm;
  });
  const double limit = *std::max_element(limits.begin(), limits.end());
  if (products.addend == nullptr) return limit;
  const int64_t cols = products.addend->shape().back();
  const Operand addend = {.codes = {.tensor = products.addend, .row_step = cols, .term_step = 1}};
  return limit + survey({.terms = cols}, addend, index_range(0, products.addend->size() / cols)).first;
}

/// The rows, or the columns, of the output that a sample keeps.
class Sample {
 public:
  explicit Sample(int64_t extent) : is_computed_(extent), is_kept_(extent) {}

  /// Keeps about `share` of `count` lines that are computed together: both ends whole, and one line from
  /// every run in between.
  void add(int64_t count, double share, const std::function<int64_t(int64_t)>& line) {
    constexpr int64_t kEdge = 8;
    const auto run = static_cast<int64_t>(std::ceil(1 / std::clamp(share, 0x1p-40, 1.0)));
    const Random random(count);
    for (int64_t i = 0; i < count; ++i) {
      is_computed_[line(i)] = true;
      is_kept_[line(i)] = i < kEdge || i >= count - kEdge || i % run == random.below(i / run, run);
    }
  }

  /// Those, and both sides of every border with lines that are not computed, as StateMap needs.
  [[nodiscard]] Indices lines() const {
    Indices kept;
    for (size_t i = 0; i < is_kept_.size(); ++i) {
      if (is_kept_[i] || i == 0 || i + 1 == is_kept_.size() || is_computed_[i - 1] != is_computed_[i] ||
          is_computed_[i + 1] != is_computed_[i])
        kept.push_back(static_cast<int64_t>(i));
    }
    return kept;
  }

 private:
  std::vector<bool> is_computed_;
  std::vector<bool> is_kept_;
};

}  // namespace

void choose_sample(const Products& products, const Model& model, Expectation& d) {
  const auto n = static_cast<double>(products.columns.size());
  double m = 0;
  double cost = 0;
  for (const Product& part : products.parts) {
    m += static_cast<double>(part.rows.size());
    cost += static_cast<double>(part.rows.size()) * n * std::max(static_cast<double>(part.all_terms()), 1.0);
  }
  if (cost <= model.sampling_threshold) return;
  const double limit = magnitude_limit(products, model);
  if (model.may_overflow(limit)) return;
  const double affordable = m * n * model.sampling_threshold / cost;
  const double wanted_rows = std::min(m, std::max(std::sqrt(affordable), affordable / n));
  Sample rows(d.size() / d.cols());
  for (const Product& part : products.parts)
    rows.add(std::ssize(part.rows), wanted_rows / m, [&](int64_t r) { return part.d_row(part.rows[r]); });
  Sample cols(d.cols());
  cols.add(std::ssize(products.columns), affordable / wanted_rows / n,
           [&](int64_t j) { return products.columns[j]; });
  d.sampled_rows = rows.lines();
  d.sampled_cols = cols.lines();
  d.magnitude_limit = limit;
}

}  // namespace karat
