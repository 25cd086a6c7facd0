#include "reference/model/product_projection.h"

#include <mutex>

namespace karat {

Projections::Projections(const Products& products, const Model& model, DType result, int64_t width)
    : model_(model),
      result_(result),
      columns_(products.columns),
      width_(width),
      signs_(std::ssize(columns_)),
      alpha_(products.alpha),
      narrow_(products.addend != nullptr || products.bias != nullptr || alpha_ != 1
                  ? model.narrow_unit(result)
                  : 0),
      parts_(products.parts.size()) {
  const Random random = products.sampling.fork("signs");
  for (int64_t j = 0; j < signs_.size(); ++j) signs_(j) = random.below(j, 2) == 0 ? 1 : -1;
  // Products run side by side where there are enough for every thread; otherwise each uses all threads.
  constexpr int64_t kMany = 32;
  const int64_t count = std::ssize(parts_);
  parallel_for(count, count >= kMany ? INT32_MAX : 1,
               [&](int64_t i) { parts_[i] = project(products.parts[i], products); });
  for (const Part& part : parts_) magnitude_limit_ = std::max(magnitude_limit_, largest_result(part));
}

void Projections::survey(const Product& product, const Operand& operand, std::span<const int64_t> rows,
                         Survey* surveys, const std::function<void(const Panel&, int64_t)>& visit) const {
  OperandReader reader(product, operand, rows, model_);
  RegularityMeter meter(std::ssize(rows), 0);
  Eigen::ArrayXd totals = Eigen::ArrayXd::Zero(std::ssize(rows)), values = totals, squares = totals,
                 fourth_powers = totals;
  for (int64_t first = 0; first < product.all_terms(); first += OperandReader::kTerms) {
    const Panel panel = reader.read(first);
    meter.add(panel.codes, panel.sizes);
    values += panel.values.rowwise().sum();
    totals += panel.sizes.rowwise().sum();
    squares += panel.sizes.square().rowwise().sum();
    fourth_powers += panel.sizes.square().square().rowwise().sum();
    visit(panel, first);
  }
  const std::vector<Regularity> regularity = meter.result();
  for (int64_t i = 0; i < totals.size(); ++i) {
    surveys[i] = {std::isfinite(values(i)) ? std::sqrt(squares(i)) : kInfinity, totals(i),
                  std::sqrt(fourth_powers(i)), regularity[i], reader.ranges()[i]};
  }
}

Projections::Part Projections::project(const Product& product, const Products& products) const {
  constexpr int64_t kRows = 64;
  const int64_t m = std::ssize(product.rows), n = signs_.size(), k = product.all_terms();
  const int64_t groups = ceil_div(n, width_);
  Part part = {.terms = k,
               .is_scaled = product.b.scales.tensor != nullptr,
               .rules = rules_of(product, model_, result_),
               .a = std::vector<Survey>(m),
               .b = std::vector<Survey>(n),
               .projected = Doubles::Zero(m, groups),
               .addend_norms = Doubles::Zero(m, groups)};
  for (const int64_t i : product.rows) part.d_rows.push_back(product.d_row(i));

  Doubles bx = Doubles::Zero(groups, k);
  parallel_for(groups, width_ * k, [&](int64_t group) {
    const Indices rows = index_range(group * width_, std::min(n, (group + 1) * width_));
    survey(product, product.b, rows, &part.b[rows.front()], [&](const Panel& b, int64_t first) {
      for (int64_t j = 0; j < b.values.rows(); ++j)
        bx.row(group).segment(first, b.values.cols()) += signs_(rows[j]) * b.values.row(j);
    });
  });
  parallel_for(ceil_div(m, kRows), kRows * (k + n), [&](int64_t block) {
    const int64_t top = block * kRows, height = std::min(kRows, m - top);
    survey(product, product.a, std::span(product.rows).subspan(top, height), &part.a[top],
           [&](const Panel& a, int64_t first) {
             part.projected.middleRows(top, height) +=
                 alpha_ * multiply(a.values, bx.middleCols(first, a.values.cols()));
           });
    const Tensor *addend = products.addend, *bias = products.bias;
    for (int64_t i = top; i < top + height && (addend != nullptr || bias != nullptr); ++i) {
      for (int64_t j = 0; j < n; ++j) {
        const double c =
            addend != nullptr
                ? products.beta * (*addend)[part.d_rows[i] * addend->shape().back() + columns_[j]]
                : 0;
        const double shift = bias != nullptr ? (*bias)[product.first_group * n + j] : 0;
        const double size = std::abs(c) + std::abs(shift);
        part.projected(i, j / width_) += signs_(j) * (c + shift);
        part.addend_norms(i, j / width_) += size * size;
      }
    }
  });
  part.addend_norms = part.addend_norms.sqrt();
  return part;
}

double Projections::largest_result(const Part& part) const {
  const auto widest = [](const std::vector<Survey>& rows) {
    Survey all;
    for (const Survey& row : rows) {
      all.norm = std::max(all.norm, row.norm);
      all.total = std::max(all.total, row.total);
      all.range.largest_code = std::max(all.range.largest_code, row.range.largest_code);
      all.range.largest_scale = std::max(all.range.largest_scale, row.range.largest_scale);
    }
    return all;
  };
  const Survey a = widest(part.a), b = widest(part.b);
  const double size = std::abs(alpha_) * a.norm * b.norm + part.addend_norms.maxCoeff();
  if (std::isnan(size + part.addend_norms.sum()) || model_.may_overflow(a.norm * b.norm) ||
      (part.is_scaled && model_.may_overflow(scaled_intermediate(a.range, b.range, part.terms))))
    return kInfinity;
  return 1.01 * (1 + part.rules.error(0).bound) * size + kDeviations * typical_error(part, a, b, 0);
}

double Projections::typical_error(const Part& part, const Survey& a, const Survey& b, double got) const {
  const double repeats = product_repeats(a.regularity, b.regularity, static_cast<double>(part.terms),
                                         part.rules.rounds_operands);
  const SumNoise noise(part.rules.error(0), got,
                       alpha_ * alpha_ * a.root_of_fourth_powers * b.root_of_fourth_powers, repeats);
  const double underflow = part.rules.operand_underflow * (a.total + b.total) +
                           (part.is_scaled ? scaled_underflow(a.range, b.range, part.terms, model_) : 0);
  const double stored = ulp(format_of(result_), got) * (0.5 + model_.tolerances[result_].extra_ulps);
  return noise.drift + std::sqrt(noise.variance) + std::abs(alpha_) * underflow + stored +
         narrow_ * std::abs(got);
}

std::optional<std::string> Projections::check(const Tensor& d) const {
  std::mutex mutex;
  std::map<int64_t, std::string>
      wrong;  // by position, so that the first is reported on any number of threads
  const int64_t n = signs_.size();
  for (const Part& part : parts_) {
    const SumError& error = part.rules.error(0);
    parallel_for(part.projected.rows(), n, [&](int64_t i) {
      const int64_t start = part.d_rows[i] * d.shape().back();
      for (int64_t first = 0; first < n; first += width_) {
        const int64_t end = std::min(n, first + width_);
        double sum = 0, squares = 0;
        for (int64_t j = first; j < end; ++j) {
          const double got = d[start + columns_[j]];
          const double typical = typical_error(part, part.a[i], part.b[j], got);
          sum += signs_(j) * got;
          squares += typical * typical;
        }
        const double off = std::abs(sum - part.projected(i, first / width_));
        const double limit =
            kDeviations * (std::sqrt(squares) + (std::max(error.sigma, model_.unit()) + narrow_) *
                                                    part.addend_norms(i, first / width_));
        if (!std::isfinite(sum) || off <= limit) continue;
        const std::scoped_lock lock(mutex);
        wrong[start + columns_[first]] = fmt::format(
            "the {} elements from {} on are wrong, sampled or not: their sum under random signs is off by "
            "{:.3g}, where {:.3g} is allowed",
            end - first, format_shape(unravel(start + columns_[first], d.shape())), off, limit);
        return;
      }
    });
  }
  return wrong.empty() ? std::nullopt : std::optional(wrong.begin()->second);
}

}  // namespace karat
