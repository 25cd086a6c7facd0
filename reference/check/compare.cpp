#include "reference/check/compare.h"

#include <fmt/format.h>

#include <mutex>
#include <utility>

#include "reference/check/state_map.h"
#include "reference/core/random.h"

namespace karat {
namespace {

struct Outcome {
  bool passes;
  double use;
};

constexpr Outcome kRight = {.passes = true, .use = 0};
constexpr Outcome kWrong = {.passes = false, .use = kInfinity};

bool same_value(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

/// Judges single elements of one output.
class Rule {
 public:
  Rule(const Expectation& expected, const Tolerance& tolerance)
      : expected_(expected), tolerance_(tolerance), format_(format_of(scalar_dtype(expected.dtype))) {}

  [[nodiscard]] Outcome judge(int64_t i, const Tensor& actual, int64_t position) const {
    const bool has_bits = expected_.kind != Expectation::Kind::bounded;
    if (has_bits && expected_.bits.code(i) == actual.code(position)) return kRight;
    const double got = actual[position];
    const double value = has_bits ? expected_.bits[i] : expected_.value[i];
    if (expected_.kind == Expectation::Kind::exact && std::isnan(value) && std::isnan(got)) return kRight;
    if (tolerance_.is_plain()) return plain(value, got);
    if (!has_bits) return bounded(value, expected_.bound[i], got);
    return tolerance_.extra_ulps > 0 ? bounded(value, 0, got) : kWrong;
  }

  /// The first entry from i on that is not simply checked and correctly rounded, as nearly all are.
  [[nodiscard]] int64_t skip_rounded(int64_t i, int64_t end, const Tensor& actual) const {
    if (expected_.kind != Expectation::Kind::bounded || expected_.is_sampled() || is_integer(format_.dtype))
      return i;
    const Format format = format_;
    for (; i < end && expected_.state_at(i) == State::checked; ++i) {
      const double value = expected_.value[i];
      if (!(std::abs(value) <= format.largest && round_precision(format, value) == actual[i])) break;
    }
    return i;
  }

  [[nodiscard]] bool rejects_zero(int64_t i) const {
    if (expected_.kind != Expectation::Kind::bounded) return expected_.bits[i] != 0;
    return !(tolerance_.is_plain() ? plain(expected_.value[i], 0)
                                   : bounded(expected_.value[i], expected_.bound[i], 0))
                .passes;
  }

  [[nodiscard]] bool is_nonzero(int64_t i) const {
    return expected_.kind == Expectation::Kind::bounded && stored(expected_.value[i]) != 0;
  }

 private:
  [[nodiscard]] double stored(double value) const {
    return round_to(format_.dtype, value, expected_.overflow);
  }

  [[nodiscard]] Outcome plain(double value, double got) const {
    if (same_value(stored(value), got)) return kRight;
    if (!std::isfinite(value) || !std::isfinite(got)) return kWrong;
    const double use = std::abs(got - value) / tolerance_.plain_bound(value);
    return {.passes = use <= 1, .use = use};
  }

  [[nodiscard]] Outcome bounded(double value, double bound, double got) const {
    if (std::abs(value) <= format_.largest && round_precision(format_, value) == got &&
        !is_integer(format_.dtype))
      return kRight;
    if (same_value(stored(value), got)) return kRight;
    if (!std::isfinite(value)) return kWrong;
    bound += tolerance_.extra_ulps * ulp(format_, value);
    const double low = stored(value - bound);
    const double high = stored(value + bound);
    // In e4m3 an end that overflows is NaN; it then admits NaN and limits nothing.
    if (std::isnan(got))
      return std::isnan(low) || std::isnan(high) ? Outcome{.passes = true, .use = 1} : kWrong;
    const bool passes = (std::isnan(low) ? value - bound < 0 : got >= low) &&
                        (std::isnan(high) ? value + bound > 0 : got <= high);
    if (std::isinf(got)) return passes ? Outcome{.passes = true, .use = 1} : kWrong;
    if (bound == 0) return kWrong;
    const double use = rounding_gap(format_, value, got) / bound;
    return {.passes = passes, .use = passes ? std::min(use, 1.0) : std::fmax(use, 1.0 + 0x1p-40)};
  }

  const Expectation& expected_;
  const Tolerance& tolerance_;
  const Format& format_;
};

void merge(Comparison& total, const Comparison& part) {
  total.compared += part.compared;
  total.wrong += part.wrong;
  total.has_nonzero = total.has_nonzero || part.has_nonzero;
  total.is_sampled = total.is_sampled || part.is_sampled;
  total.rejects_zeros = total.rejects_zeros || part.rejects_zeros;
  if (part.worst >= 0 &&
      (part.worst_use > total.worst_use || (part.worst_use == total.worst_use && part.worst < total.worst))) {
    total.worst = part.worst;
    total.worst_use = part.worst_use;
  }
}

void scan_for_impossible(Comparison& total, const Expectation& expected, const Tensor& actual,
                         const Tolerance& tolerance) {
  if (!(expected.magnitude_limit < format_of(DType::f32).largest)) return;
  const Format& format = format_of(expected.dtype);
  const double limit = expected.magnitude_limit + tolerance.plain_bound(expected.magnitude_limit) +
                       (1 + tolerance.extra_ulps) * ulp(format, expected.magnitude_limit);
  const double largest = limit < format.largest ? limit : kInfinity;
  const StateMap states(expected);
  std::mutex mutex;
  parallel_ranges(actual.size(), 1, [&](int64_t begin, int64_t end) {
    int64_t count = 0;
    int64_t first = -1;
    for (int64_t i = begin; i < end; ++i) {
      if (!(std::abs(actual[i]) <= largest) && states[i] == State::checked && count++ == 0) first = i;
    }
    const std::scoped_lock lock(mutex);
    if (count > 0 && (total.impossible == 0 || first < total.first_impossible))
      total.first_impossible = first;
    total.impossible += count;
  });
}

std::string format_value(DType dtype, double value) {
  return format_of(scalar_dtype(dtype)).mantissa_bits > 23 || is_integer(dtype)
             ? fmt::format("{}", value)
             : fmt::format("{}", static_cast<float>(value));
}

std::string format_element(const Tensor& tensor, int64_t i) {
  return tensor.dtype() == DType::i64 ? std::to_string(static_cast<int64_t>(tensor.code(i)))
                                      : format_value(tensor.dtype(), tensor[i]);
}

}  // namespace

double rounding_gap(const Format& format, double value, double rounded) {
  double half_step = is_integer(format.dtype) ? 0.5 : ulp(format, rounded) / 2;
  // Below a power of two the values lie twice as close.
  const bool starts_binade =
      std::abs(rounded) == power_of_two(exponent_of(rounded)) && exponent_of(rounded) > format.min_exponent;
  if (starts_binade && !is_integer(format.dtype) && (value < rounded) == (rounded > 0)) half_step /= 2;
  return std::max(std::abs(value - rounded) - half_step, 0.0);
}

Comparison compare(const Expectation& expected, const Tensor& actual, const Tolerance& tolerance) {
  const Rule rule(expected, tolerance);
  Comparison total;
  std::mutex mutex;
  parallel_ranges(expected.size(), 1, [&](int64_t begin, int64_t end) {
    Comparison part;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t next = part.rejects_zeros ? rule.skip_rounded(i, end, actual) : i;
      part.compared += next - std::exchange(i, next);
      if (i == end) break;
      const State state = expected.state_at(i);
      const bool is_bracketed = state == State::bracketed;
      if (state != State::checked && !is_bracketed &&
          !(state == State::checked_if_finite && std::isfinite(actual[expected.position(i)])))
        continue;
      const Outcome outcome = rule.judge(i, actual, expected.position(i));
      if (is_bracketed) part.is_sampled = true;
      if (is_bracketed && outcome.passes) continue;
      ++part.compared;
      if (!outcome.passes) ++part.wrong;
      if (outcome.use > part.worst_use) {
        part.worst = i;
        part.worst_use = outcome.use;
      }
      if (part.rejects_zeros) continue;
      part.rejects_zeros = rule.rejects_zero(i);
      part.has_nonzero = part.has_nonzero || part.rejects_zeros || rule.is_nonzero(i);
    }
    const std::scoped_lock lock(mutex);
    merge(total, part);
  });
  if (expected.is_sampled()) scan_for_impossible(total, expected, actual, tolerance);
  total.is_sampled = total.is_sampled || expected.is_sampled();
  return total;
}

double relative_limit(const Expectation& expected, const Tolerance& tolerance) {
  constexpr int64_t kProbes = 256;
  if (expected.kind != Expectation::Kind::bounded) return 0;
  const Random random(0);
  const int64_t run = ceil_div(expected.size(), kProbes);
  std::vector<double> limits;
  double squares = 0;
  for (int64_t first = 0; first < expected.size(); first += run) {
    const int64_t i = first + random.below(first, std::min(run, expected.size() - first));
    const double value = expected.value[i];
    if (expected.state_at(i) != State::checked || !std::isfinite(value)) continue;
    limits.push_back(tolerance.is_plain() ? tolerance.plain_bound(value) : expected.bound[i]);
    squares += value * value;
  }
  if (squares == 0) return 0;
  const auto median = limits.begin() + std::ssize(limits) / 2;
  std::nth_element(limits.begin(), median, limits.end());
  return *median / std::sqrt(squares / static_cast<double>(limits.size()));
}

bool admits(const Expectation& expected, int64_t entry, const Tensor& actual, int64_t position,
            const Tolerance& tolerance) {
  return Rule(expected, tolerance).judge(entry, actual, position).passes;
}

std::string element_name(std::string_view name, const Tensor& tensor, int64_t scalar) {
  if (!is_complex(tensor.dtype()))
    return fmt::format("{}{}", name, format_shape(unravel(scalar, tensor.shape())));
  return fmt::format("{}{}.{}", name, format_shape(unravel(scalar / 2, tensor.shape())),
                     scalar % 2 == 0 ? "real" : "imag");
}

std::string describe(const Comparison& comparison, std::string_view name, const Expectation& expected,
                     const Tensor& actual, const Tolerance& tolerance) {
  if (comparison.wrong == 0) {
    return fmt::format(
        "{} of {} elements are not finite, or larger than the {:.3g} that no result exceeds; {} = {}",
        comparison.impossible, actual.size(), expected.magnitude_limit,
        element_name(name, actual, comparison.first_impossible), actual[comparison.first_impossible]);
  }
  const int64_t i = comparison.worst;
  const int64_t position = expected.position(i);
  const std::string start =
      fmt::format("{} of {} {}elements wrong; {} = {}", comparison.wrong, comparison.compared,
                  expected.is_sampled() ? "sampled " : "", element_name(name, actual, position),
                  format_element(actual, position));
  if (tolerance.is_plain()) {
    const double value = expected.kind == Expectation::Kind::bounded ? expected.value[i] : expected.bits[i];
    return fmt::format("{}, expected {:.9g} +- {:.3g} by atol and rtol", start, value,
                       tolerance.plain_bound(value));
  }
  if (expected.kind != Expectation::Kind::bounded) {
    return fmt::format("{} ({:#x}), expected exactly {} ({:#x})", start, actual.code(position),
                       format_element(expected.bits, i), expected.bits.code(i));
  }
  if (expected.bound[i] == 0 || !std::isfinite(expected.value[i])) {
    return fmt::format(
        "{}, expected exactly {}", start,
        format_value(expected.dtype, round_to(expected.dtype, expected.value[i], expected.overflow)));
  }
  const std::string excess = std::isfinite(comparison.worst_use)
                                 ? fmt::format(" ({:.3g} times the allowed error)", comparison.worst_use)
                                 : "";
  return fmt::format("{}, expected {:.9g} +- {:.3g} before rounding{}", start, expected.value[i],
                     expected.bound[i], excess);
}

}  // namespace karat
