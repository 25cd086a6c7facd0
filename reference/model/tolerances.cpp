#include "reference/model/tolerances.h"

#include <map>

#include "reference/core/array.h"
#include "reference/core/error.h"

namespace karat {
namespace {

Tolerance default_row(const Format& format) {
  Tolerance row{.largest = format.largest};
  if (is_integer(format.dtype)) {
    row.reason = "integers are exact";
    return row;
  }
  row.unit = power_of_two(-format.mantissa_bits - 1);
  row.underflow = std::max(format.smallest_subnormal() / 2, std::numeric_limits<double>::denorm_min());
  switch (scalar_dtype(format.dtype)) {
    case DType::f64:
      row.sum_base = 32 * row.unit;
      row.sum_per_term = row.unit;
      row.exact_bits = 53;
      row.reason = "one rounding per term, and 32 more for partial sums and the epilogue";
      break;
    case DType::e4m3:
    case DType::e5m2:
    case DType::e2m1:
      row.sum_base = 4 * 34 * 0x1p-13;
      row.sum_per_term = 0x1p-24;
      row.drift_base = 0x1p-10;
      row.exact_bits = 13;
      row.reason =
          "Hopper keeps 13 fraction bits over 4 steps of 32 products, then adds that run to an f32 total";
      break;
    case DType::e8m0:
      row.reason = "a power of two: scaling by it is exact";
      break;
    default:
      // Tensor cores lose at most 21 * 2^-25 per 16 terms (13 * 2^-25 per 8 in tf32), less than an f32 loop
      // can. They truncate, so their error on same-sign data grows with k itself, not with its square root.
      row.sum_base = 32 * 0x1p-24;
      row.sum_per_term = 0x1p-24;
      row.drift_base = 8 * 0x1p-22;
      row.drift_per_term = 0x1p-22 / 16;
      row.exact_bits = 24;
      row.reason = "summed in f32, one rounding per term; tensor cores truncate once per 16 terms";
  }
  return row;
}

void set_field(Tolerance& row, const std::string& field, double value) {
  static const std::map<std::string, double Tolerance::*> kFields = {
      {"unit", &Tolerance::unit},
      {"underflow", &Tolerance::underflow},
      {"largest", &Tolerance::largest},
      {"extra_ulps", &Tolerance::extra_ulps},
      {"sum_base", &Tolerance::sum_base},
      {"sum_per_term", &Tolerance::sum_per_term},
      {"drift_base", &Tolerance::drift_base},
      {"drift_per_term", &Tolerance::drift_per_term},
      {"exact_bits", &Tolerance::exact_bits},
  };
  if (field == "atol" || field == "rtol") {
    (field == "atol" ? row.atol : row.rtol) = value;
  } else if (const auto found = kFields.find(field); found != kFields.end()) {
    row.*found->second = value;
  } else {
    Names names = {"atol", "rtol"};
    for (const auto& [name, member] : kFields) names.push_back(name);
    fail("tolerance: unknown field '{}'; {}", field, suggest(field, names));
  }
}

}  // namespace

Tolerances::Tolerances() { std::transform(kFormats.begin(), kFormats.end(), rows_.begin(), default_row); }

void Tolerances::override_row(std::string_view text) {
  const size_t colon = text.find(':');
  const auto dtype = parse_dtype(text.substr(0, colon));
  const Names settings = colon == std::string_view::npos ? Names{} : split(text.substr(colon + 1), ", ");
  if (!dtype || settings.empty())
    fail("tolerance: expected DTYPE:FIELD=NUMBER such as bf16:atol=1e-2,rtol=1e-2, got '{}'", text);
  for (const std::string& setting : settings) {
    const Names sides = split(setting, "=");
    const double value = sides.size() == 2 ? parse_real(sides[1]).value_or(kNaN) : kNaN;
    if (!std::isfinite(value) || value < 0)
      fail("tolerance: expected FIELD=NUMBER, finite and at least 0, got '{}'", setting);
    set_field(rows_[static_cast<size_t>(scalar_dtype(*dtype))], sides[0], value);
  }
  overrides_.emplace_back(text);
}

Allowances Allowances::parse(std::string_view names) {
  Names known;
  for (const AllowanceInfo& info : kAllowances) known.emplace_back(info.name);
  Allowances parsed;
  for (const std::string& name : split(names, ", ")) {
    const auto found = std::find(known.begin(), known.end(), lowercase(name));
    if (found == known.end()) fail("unknown allowance '{}'; {}", name, suggest(name, known));
    parsed = parsed.with(kAllowances[found - known.begin()].allowance);
  }
  return parsed;
}

Allowances Allowances::with(Allowance allowance) const {
  Allowances wider = *this;
  wider.bits_.set(static_cast<size_t>(allowance));
  return wider;
}

Allowances Allowances::operator|(const Allowances& other) const {
  Allowances both = *this;
  both.bits_ |= other.bits_;
  return both;
}

Names Allowances::names() const {
  Names names;
  for (const AllowanceInfo& info : kAllowances) {
    if (has(info.allowance)) names.emplace_back(info.name);
  }
  return names;
}

double Model::sum(int64_t terms) const {
  const Tolerance& row = tolerances[DType::f32];
  return row.sum_base + static_cast<double>(terms) * row.sum_per_term;
}

double Model::function() const {
  // CUDA's expf, tanhf and rsqrtf are within 2 ulps, which is 4 units. The approximate instructions behind
  // fast math are within 2^-21, apart from the rounding of their argument.
  return (allows(Allowance::fast_math) ? 16 : 4) * unit();
}

double Model::narrow_unit(DType dtype) const {
  return allows(Allowance::narrow_intermediates) ? tolerances[dtype].unit : 0;
}

double Model::narrow_underflow(DType dtype) const {
  return allows(Allowance::narrow_intermediates) ? tolerances[dtype].underflow : 0;
}

SumError Model::plain_sum(DType operands, int64_t terms) const {
  const Tolerance& row = tolerances[operands];
  const auto k = static_cast<double>(terms);
  const double drift = row.drift_base + k * row.drift_per_term;
  // What an override adds to the bound is granted whole: 8 sigmas reach it for any terms.
  static const Tolerances kDefaults;
  const double bound = row.sum_base + k * row.sum_per_term;
  const double added =
      std::max(bound - kDefaults[operands].sum_base - k * kDefaults[operands].sum_per_term, 0.0);
  // The table's drift is that of terms with one sign. FP8 products are truncated one by one, so where signs
  // differ most of it is noise.
  return {.bound = bound,
          .drift = format_of(operands).bits <= 8 ? drift / 4 : drift,
          .sigma = drift / 2 + added * std::sqrt(k) / 8,
          .underflow = (k + 32) * 2 * underflow(),  // a truncation loses a whole step
          .exact_limit = std::exp2(row.exact_bits)};
}

SumError Model::sum_of_products(DType operands, DType result, int64_t terms) const {
  SumError error = plain_sum(operands, terms);
  const auto k = static_cast<double>(terms);
  if (operands == DType::f32 && allows(Allowance::tf32)) {
    // Both operands may be truncated, by up to two units each and by 0.7 of a unit on average.
    const double tf32 = tolerances[DType::tf32].unit;
    error.bound += 4 * tf32;
    error.drift += 2 * tf32;
    error.sigma += tf32;
  }
  if (format_of(operands).bits <= 8 && allows(Allowance::fp8_fast_accum)) {
    // Every product is truncated to the accumulator's last bit, and after each 32 so is the accumulator.
    constexpr double kLastBit = 0x1p-13;
    error.bound += k / 32 * 34 * kLastBit;
    error.drift += (std::sqrt(k) + k / 32) * kLastBit / 4;
    error.sigma += std::hypot(0.6 * std::sqrt(k), k / 256) * kLastBit;
  }
  if (allows(Allowance::narrow_partial_sums)) {
    // Each slice is rounded, and so is the running total that it joins. Slices have at least 16 terms.
    const auto slices = static_cast<double>(std::clamp<int64_t>(ceil_div(terms, 16), 1, 64));
    error.bound += (slices + 1) * tolerances[result].unit;
    error.sigma = std::hypot(error.sigma, std::sqrt(0.6 * slices + 1.4) * tolerances[result].unit / 2);
    error.underflow += 2 * slices * tolerances[result].underflow;
    error.exact_limit = std::min(error.exact_limit, 1 / tolerances[result].unit);
  }
  return error;
}

}  // namespace karat
