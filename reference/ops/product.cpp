#include "reference/ops/product.h"

#include <atomic>
#include <numeric>

namespace karat {
namespace {

using Indices = std::vector<int64_t>;

/// About `wanted` of [0, count): both ends whole, and one index from every run in between.
Indices sample_indices(int64_t count, int64_t wanted) {
  constexpr int64_t kEdge = 8;
  const int64_t run = ceil_div(count, std::max<int64_t>(wanted, 1));
  const Random random(count);
  Indices indices;
  for (int64_t i = 0; i < count; ++i) {
    if (i < kEdge || i >= count - kEdge || i % run == random.below(i / run, run)) indices.push_back(i);
  }
  return indices;
}

/// The chosen rows of an operand as a dense fp64 matrix.
struct Factor {
  Array<double> values;
  int64_t rows;
  bool is_integer = true;  ///< and small enough for tf32
};

Factor gather(const Operand& operand, const Indices& rows, int64_t terms) {
  Factor factor{.values = Array<double>(rows.size() * terms), .rows = std::ssize(rows)};
  std::atomic<bool> is_integer = true;
  parallel_for(factor.rows, terms, [&](int64_t i) {
    bool row_is_integer = true;
    for (int64_t p = 0; p < terms; ++p) {
      const double value = operand.tensor[operand.start + rows[i] * operand.row_step + p * operand.term_step];
      factor.values[i * terms + p] = value;
      row_is_integer = row_is_integer && std::abs(value) <= 2048 && value == std::trunc(value);
    }
    if (!row_is_integer) is_integer = false;
  });
  factor.is_integer = is_integer;
  return factor;
}

bool is_cut_to_tf32(DType dtype, const Model& model) {
  return dtype == DType::f32 && model.allows(Allowance::tf32);
}

/// Replaces each value by the size that it counts as in a bound. Tensor cores align a sum by its operands'
/// exponent fields, where a subnormal looks as large as the smallest normal number. A non-finite value makes
/// its results non-finite, so it needs no bound. One that may round up to infinity in tf32 has none.
void to_magnitudes(Factor& factor, DType dtype, const Model& model) {
  const double floor = format_of(dtype).smallest_normal();
  const double ceiling = is_cut_to_tf32(dtype, model) ? format_of(DType::tf32).largest : kInfinity;
  parallel_for(std::ssize(factor.values), [&](int64_t i) {
    double& value = factor.values[i];
    value = value != 0 && std::isfinite(value) ? std::max(std::abs(value), floor) : 0;
    if (value > ceiling) value = kInfinity;
  });
}

void square(Factor& factor) {
  parallel_for(std::ssize(factor.values), [&](int64_t i) { factor.values[i] *= factor.values[i]; });
}

/// The largest Euclidean norm of a row, or infinity if an element is not finite.
double largest_norm(const Operand& operand, int64_t terms) {
  std::vector<double> norms(operand.rows);
  constexpr int64_t kBand = 64;  // rows walked together, so that either storage order is read in runs
  parallel_for(ceil_div(operand.rows, kBand), kBand * terms, [&](int64_t band) {
    for (int64_t first = 0; first < terms; first += kBand) {
      for (int64_t i = band * kBand; i < std::min((band + 1) * kBand, operand.rows); ++i) {
        double squares = 0;
        for (int64_t p = first; p < std::min(first + kBand, terms); ++p) {
          const double value = operand.tensor[operand.start + i * operand.row_step + p * operand.term_step];
          squares += value * value;
        }
        norms[i] += squares;
      }
    }
  });
  const auto larger = [](double a, double b) { return std::isnan(b) ? kInfinity : std::max(a, b); };
  return std::sqrt(std::accumulate(norms.begin(), norms.end(), 0.0, larger));
}

/// Chooses a sample, unless the product is cheap or may have non-finite results, which a scan could not
/// judge.
void choose_sample(const Product& product, const Model& model, Expectation& d) {
  const auto m = static_cast<double>(product.a.rows);
  const auto n = static_cast<double>(product.b.rows);
  const double affordable =
      model.sampling_threshold / static_cast<double>(std::max<int64_t>(product.terms, 1));
  if (m * n <= affordable) return;
  double limit = 1.01 * largest_norm(product.a, product.terms) * largest_norm(product.b, product.terms);
  if (product.addend != nullptr)
    limit += largest_norm({*product.addend, product.a.rows, product.b.rows, 1}, product.b.rows);
  if (model.may_overflow(limit)) return;
  const double rows = std::min(m, std::max(std::sqrt(affordable), affordable / n));
  d.sampled_rows = sample_indices(product.a.rows, static_cast<int64_t>(rows));
  d.sampled_cols = sample_indices(product.b.rows, static_cast<int64_t>(affordable / rows));
  d.magnitude_limit = limit;
}

/// What an operand below f32's normal range may lose: all its bits on flushing hardware, the low 13 on the
/// way to tf32.
double operand_underflow(DType dtype, const Model& model) {
  if (model.flushes() && format_of(dtype).min_exponent <= -126) return model.underflow();
  return is_cut_to_tf32(dtype, model) ? 2 * model.tolerances[DType::tf32].underflow : 0;
}

/// Each such loss meets at most the other operand's largest element.
double lost_operand_error(const Product& product, double step) {
  if (step == 0) return 0;
  return step * static_cast<double>(product.terms) *
         (product.a.tensor.largest_finite() + product.b.tensor.largest_finite());
}

}  // namespace

void expect_product(const Product& product, const Model& model, Expectation& d) {
  choose_sample(product, model, d);
  d.make_bounded();
  if (d.size() == 0) return;
  d.add_states();
  const DType dtype = product.a.tensor.dtype();
  Factor a =
      gather(product.a, d.is_sampled() ? d.sampled_rows : sample_indices(product.a.rows, product.a.rows),
             product.terms);
  Factor b =
      gather(product.b, d.is_sampled() ? d.sampled_cols : sample_indices(product.b.rows, product.b.rows),
             product.terms);
  const auto multiply_into = [&](Array<double>& out) {
    multiply_nt(a.values.data(), b.values.data(), out.data(), a.rows, b.rows, product.terms);
  };
  multiply_into(d.value);
  to_magnitudes(a, dtype, model);
  to_magnitudes(b, product.b.tensor.dtype(), model);
  multiply_into(d.bound);
  if (product.wants_noise_model) {
    d.add_noise_model();
    square(a);
    square(b);
    multiply_into(d.sigma);
  }

  const SumError error = model.sum_of_products(dtype, d.dtype, product.terms);
  const double operand_step = operand_underflow(dtype, model);
  const double absolute = error.underflow + lost_operand_error(product, operand_step);
  // Unfused code rounds the product to the output dtype before it adds the addend.
  const double narrow = product.addend != nullptr ? model.narrow_unit(d.dtype) : 0;
  const double narrow_underflow = product.addend != nullptr ? model.narrow_underflow(d.dtype) : 0;
  const bool sums_in_output_dtype = narrow > 0 || model.allows(Allowance::narrow_partial_sums);
  parallel_for(d.size(), [&](int64_t i) {
    const double sum = d.value[i];
    const double addend = product.addend != nullptr ? (*product.addend)[d.position(i)] : 0;
    const double magnitude = d.bound[i] + (std::isfinite(addend) ? std::abs(addend) : 0);
    const bool is_exact = a.is_integer && b.is_integer && addend == std::trunc(addend) &&
                          magnitude <= error.exact_limit && std::abs(sum) * narrow <= 1;
    d.value[i] = sum + addend;
    const bool has_no_error = is_exact || magnitude == 0 || !std::isfinite(d.value[i]);
    const double bound = error.bound * magnitude + absolute;
    d.bound[i] = has_no_error ? 0 : bound + narrow * (std::abs(sum) + bound) + narrow_underflow;
    // An infinity that meets an operand which became zero gives NaN.
    if (model.may_overflow(magnitude) || (operand_step > 0 && std::isinf(sum)) ||
        (sums_in_output_dtype && magnitude > model.tolerances[d.dtype].largest)) {
      d.state[i] = State::unspecified;
    }
    if (product.wants_noise_model) {
      d.drift[i] = has_no_error ? 0
                                : error.drift * std::abs(d.value[i]) + narrow * std::abs(sum) +
                                      narrow_underflow + absolute;
      d.sigma[i] = has_no_error ? 0 : error.sigma * std::sqrt(d.sigma[i] + addend * addend);
    }
  });
}

Magnitudes product_magnitudes(DType result, int64_t terms) {
  const Format& format = format_of(result);
  const int terms_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(terms)));
  // sum |terms| has to stay inside f32, while a narrower result may overflow now and then.
  const int top = std::min(122 - terms_bits, exponent_of(format.largest) - terms_bits / 2);
  return {.tiny_exponent = (format.min_exponent - terms_bits / 2) / 2, .huge_exponent = top / 2};
}

}  // namespace karat
