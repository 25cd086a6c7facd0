// Which rows and columns of a costly product are computed.
#include <set>

#include "reference/model/product_projection.h"
#include "reference/model/sampling.h"

namespace karat {
namespace {

/// The rows, or the columns, of the output that a sample keeps.
class Sample {
 public:
  explicit Sample(int64_t extent) : is_computed_(extent), is_kept_(extent) {}

  /// Keeps about `share` of `count` lines that are computed together.
  void add(int64_t count, double share, const Random& random, const std::function<int64_t(int64_t)>& line) {
    constexpr int64_t kEdge = 8;
    for (int64_t i = 0; i < count; ++i) is_computed_[line(i)] = true;
    for (const int64_t i : sample_lines(count, sampling_run(1, share), kEdge, random))
      is_kept_[line(i)] = true;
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
  constexpr int64_t kNarrowest = 64;
  const auto projections = std::make_shared<const Projections>(
      products, model, d.dtype,
      std::max(kNarrowest, std::min(sampling_run(cost, 4 * model.sampling_threshold), 8 * kNarrowest)));
  if (model.may_overflow(projections->magnitude_limit())) return;
  const double affordable = m * n * model.sampling_threshold / cost;
  const double wanted_rows = std::min(m, std::max(std::sqrt(affordable), affordable / n));
  Sample rows(d.size() / d.cols());
  for (const Product& part : products.parts)
    rows.add(std::ssize(part.rows), wanted_rows / m, products.sampling.fork(part.d_first_row),
             [&](int64_t r) { return part.d_row(part.rows[r]); });
  Sample cols(d.cols());
  cols.add(std::ssize(products.columns), affordable / wanted_rows / n, products.sampling.fork("columns"),
           [&](int64_t j) { return products.columns[j]; });
  d.sampled_rows = rows.lines();
  d.sampled_cols = cols.lines();
  if (products.partner) {
    std::set<int64_t> pairs;
    for (const int64_t j : d.sampled_cols) pairs.insert({j, products.partner(j)});
    d.sampled_cols.assign(pairs.begin(), pairs.end());
  }
  d.magnitude_limit = projections->magnitude_limit();
  d.check_whole = [projections](const Tensor& actual) { return projections->check(actual); };
}

}  // namespace karat
