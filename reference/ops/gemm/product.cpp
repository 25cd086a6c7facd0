#include "reference/ops/gemm/product.h"

#include <numeric>

#include "reference/ops/gemm/product_rows.h"

namespace karat {
namespace {

bool is_cut_to_tf32(DType dtype, const Model& model) {
  return dtype == DType::f32 && model.allows(Allowance::tf32);
}

/// The chosen rows of an operand as a dense fp64 matrix, in three forms one after the other.
class Factor {
 public:
  Factor(const Product& product, const Operand& operand, const Indices& rows)
      : product_(product),
        operand_(operand),
        rows_(rows),
        terms_(product.all_terms()),
        values_(rows.size() * terms_),
        ranges_(rows.size()) {
    walk(product_, operand_, rows_, [&](int64_t r, int64_t p, double code, double scale) {
      values_[r * terms_ + p] = code * scale;
      ranges_[r].add(code, scale);
    });
  }

  /// Replaces each value by the size that it counts as in a bound. Tensor cores align a sum by its operands'
  /// exponent fields, where a subnormal looks as large as the smallest normal number. A non-finite value
  /// makes its results non-finite, so it needs no bound. One that may round up to infinity in tf32 has none.
  void to_magnitudes(const Model& model) {
    const DType dtype = operand_.codes.tensor->dtype();
    const double floor = format_of(dtype).smallest_normal();
    const double ceiling = is_cut_to_tf32(dtype, model) ? format_of(DType::tf32).largest : kInfinity;
    const auto magnitude = [&](double code, double scale) {
      if (code == 0 || !std::isfinite(code * scale)) return 0.0;
      return std::abs(code) > ceiling ? kInfinity : std::max(std::abs(code), floor) * std::abs(scale);
    };
    if (operand_.scales.tensor == nullptr)
      return parallel_for(std::ssize(values_), [&](int64_t i) { values_[i] = magnitude(values_[i], 1); });
    walk(product_, operand_, rows_, [&](int64_t r, int64_t p, double code, double scale) {
      values_[r * terms_ + p] = magnitude(code, scale);
    });
  }

  void square() {
    parallel_for(std::ssize(values_), [&](int64_t i) { values_[i] *= values_[i]; });
  }

  [[nodiscard]] const double* values() const { return values_.data(); }
  [[nodiscard]] const RowRange& range(int64_t r) const { return ranges_[r]; }

 private:
  const Product& product_;
  const Operand& operand_;
  const Indices& rows_;
  int64_t terms_;
  Array<double> values_;
  std::vector<RowRange> ranges_;
};

/// What an operand below f32's normal range may lose: all its bits on flushing hardware, the low 13 on the
/// way to tf32.
double operand_underflow(DType dtype, const Model& model) {
  if (model.flushes() && format_of(dtype).min_exponent <= -126) return model.underflow();
  return is_cut_to_tf32(dtype, model) ? 2 * model.tolerances[DType::tf32].underflow : 0;
}

/// Turns the sums of one product's elements into their expectations.
class ErrorModel {
 public:
  ErrorModel(const Products& products, const Product& product, const Model& model, DType result)
      : model_(model),
        result_(result),
        operands_(product.a.codes.tensor->dtype()),
        terms_(product.all_terms()),
        is_scaled_(product.a.scales.tensor != nullptr),
        error_(model.sum_of_products(operands_, result, terms_)),
        total_exact_limit_(model.sum_of_products(DType::f32, result, terms_).exact_limit),
        operand_step_(operand_underflow(operands_, model)),
        // Unfused code rounds the product to the output dtype before it adds the addend.
        narrow_(products.addend != nullptr ? model.narrow_unit(result) : 0),
        narrow_underflow_(products.addend != nullptr ? model.narrow_underflow(result) : 0) {}

  /// Entry i of `d` holds the sums of the terms, their magnitudes and their squares.
  void finish(Expectation& d, int64_t i, double addend, const RowRange& a, const RowRange& b) const {
    const double sum = d.value[i];
    const double magnitude = d.bound[i] + (std::isfinite(addend) ? std::abs(addend) : 0);
    const bool is_exact = a.is_integer && b.is_integer && addend == std::trunc(addend) &&
                          magnitude <= exact_limit(a, b) && std::abs(sum) * narrow_ <= 1;
    d.value[i] = sum + addend;
    const bool has_no_error = is_exact || magnitude == 0 || !std::isfinite(d.value[i]);
    const double absolute = underflow(a, b);
    const double bound = error_.bound * magnitude + absolute;
    d.bound[i] = has_no_error ? 0 : bound + narrow_ * (std::abs(sum) + bound) + narrow_underflow_;
    d.state[i] = is_unspecified(sum, magnitude, a, b) ? State::unspecified : State::checked;
    if (d.sigma.empty()) return;
    const double drift =
        error_.drift * std::abs(d.value[i]) + narrow_ * std::abs(sum) + narrow_underflow_ + absolute;
    d.drift[i] = has_no_error ? 0 : drift;
    d.sigma[i] = has_no_error ? 0 : error_.sigma * std::sqrt(d.sigma[i] + addend * addend);
  }

 private:
  /// Only a run of unscaled terms has to fit the FP8 accumulator, unless the whole sum stays there.
  [[nodiscard]] double exact_limit(const RowRange& a, const RowRange& b) const {
    constexpr double kRun = 128;
    const bool runs_are_exact = is_scaled_ && !model_.allows(Allowance::fp8_fast_accum) &&
                                kRun * a.largest_code * b.largest_code <= error_.exact_limit;
    return runs_are_exact ? total_exact_limit_ : error_.exact_limit;
  }

  /// What an operand or a step on the way to its scaled product loses is multiplied by the remaining factors.
  [[nodiscard]] double underflow(const RowRange& a, const RowRange& b) const {
    if (!is_scaled_)
      return error_.underflow +
             operand_step_ * static_cast<double>(terms_) * (a.largest_code + b.largest_code);
    const double others = std::max(a.largest_code, 1.0) * std::max(b.largest_code, 1.0) *
                          std::max({a.largest_scale, b.largest_scale, 1.0});
    return error_.underflow + 2 * model_.underflow() * static_cast<double>(terms_) * others;
  }

  [[nodiscard]] bool is_unspecified(double sum, double magnitude, const RowRange& a,
                                    const RowRange& b) const {
    // An infinity that meets a factor which became zero gives NaN. No FP8 code is below 2^-16.
    const bool factor_may_vanish = operand_step_ > 0 || a.smallest_scale * b.smallest_scale < 0x1p-110;
    const bool sums_in_output_dtype = narrow_ > 0 || model_.allows(Allowance::narrow_partial_sums);
    return model_.may_overflow(magnitude) || (factor_may_vanish && std::isinf(sum)) ||
           (is_scaled_ && model_.may_overflow(scaled_intermediate(a, b, terms_))) ||
           (sums_in_output_dtype && magnitude > model_.tolerances[result_].largest);
  }

  const Model& model_;
  DType result_;
  DType operands_;
  int64_t terms_;
  bool is_scaled_;
  SumError error_;
  double total_exact_limit_;
  double operand_step_;
  double narrow_;
  double narrow_underflow_;
};

/// The rows of an operand whose results the expectation describes, and where each lies in its arrays.
struct Lines {
  Indices of_operand;
  Indices of_entries;

  void add(int64_t operand_row, int64_t output_line, const Indices& sample) {
    const auto found = std::lower_bound(sample.begin(), sample.end(), output_line);
    if (!sample.empty() && (found == sample.end() || *found != output_line)) return;
    of_operand.push_back(operand_row);
    of_entries.push_back(sample.empty() ? output_line : found - sample.begin());
  }
  [[nodiscard]] int64_t size() const { return std::ssize(of_operand); }
};

int64_t entries_per_row(const Expectation& d) {
  return d.is_sampled() ? std::ssize(d.sampled_cols) : d.cols();
}

void expect_part(const Products& products, const Product& part, const Lines& cols, const Model& model,
                 Expectation& d) {
  Lines rows;
  for (const int64_t i : part.rows) rows.add(i, part.d_row(i), d.sampled_rows);
  const int64_t width = entries_per_row(d);
  const auto for_each_entry = [&](const auto& body) {
    parallel_for(rows.size(), cols.size(), [&](int64_t r) {
      for (int64_t j = 0; j < cols.size(); ++j) body(r, j, rows.of_entries[r] * width + cols.of_entries[j]);
    });
  };
  Factor a(part, part.a, rows.of_operand);
  Factor b(part, part.b, cols.of_operand);
  const bool is_whole = rows.size() * cols.size() == d.size();
  Array<double> sums(is_whole ? 0 : rows.size() * cols.size());
  const auto multiply_into = [&](Array<double>& out) {
    multiply_nt(a.values(), b.values(), (is_whole ? out : sums).data(), rows.size(), cols.size(),
                part.all_terms());
    if (!is_whole)
      for_each_entry([&](int64_t r, int64_t j, int64_t i) { out[i] = sums[r * cols.size() + j]; });
  };
  multiply_into(d.value);
  a.to_magnitudes(model);
  b.to_magnitudes(model);
  multiply_into(d.bound);
  if (products.wants_noise_model) {
    a.square();
    b.square();
    multiply_into(d.sigma);
  }
  const ErrorModel errors(products, part, model, d.dtype);
  for_each_entry([&](int64_t r, int64_t j, int64_t i) {
    errors.finish(d, i, products.addend != nullptr ? (*products.addend)[d.position(i)] : 0, a.range(r),
                  b.range(j));
  });
}

/// Gives their state to the entries that no product fills.
void fill_remainder(const Lines& cols, Expectation& d) {
  const int64_t width = entries_per_row(d);
  std::vector<State> by_column(width, State::untouched);
  for (const int64_t j : cols.of_entries) by_column[j] = State::unspecified;
  parallel_for(d.size() / width, width, [&](int64_t row) {
    for (int64_t j = 0, i = row * width; j < width; ++j, ++i) {
      if (d.state[i] != State::written) continue;
      d.state[i] = by_column[j];
      d.value[i] = d.bound[i] = 0;
      if (!d.sigma.empty()) d.drift[i] = d.sigma[i] = 0;
    }
  });
}

}  // namespace

Indices index_range(int64_t first, int64_t end) {
  Indices indices(end - first);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

void expect_products(Products products, const Model& model, Expectation& d) {
  std::erase_if(products.parts, [](const Product& part) { return part.rows.empty(); });
  choose_sample(products, model, d);
  d.make_bounded();
  if (d.size() == 0) return;
  d.add_states(State::written);  // stands for "not filled yet"
  if (products.wants_noise_model) d.add_noise_model();
  Lines cols;
  for (int64_t j = 0; j < std::ssize(products.columns); ++j) cols.add(j, products.columns[j], d.sampled_cols);
  if (!products.parts.empty())
    for_each_part(products,
                  [&](int64_t index) { expect_part(products, products.parts[index], cols, model, d); });
  fill_remainder(cols, d);
}

Magnitudes product_magnitudes(DType result, int64_t terms) {
  const Format& format = format_of(result);
  const int terms_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(terms)));
  // sum |terms| has to stay inside f32, while a narrower result may overflow now and then.
  const int top = std::min(122 - terms_bits, exponent_of(format.largest) - terms_bits / 2);
  return {.tiny_exponent = (format.min_exponent - terms_bits / 2) / 2, .huge_exponent = top / 2};
}

}  // namespace karat
