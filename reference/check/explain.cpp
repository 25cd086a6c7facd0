// What explains an output's errors. Some guesses rearrange the expected result; the others run the op's own
// reference on a changed case.
#include <set>

#include "reference/check/compare.h"
#include "reference/check/diagnose.h"
#include "reference/check/judge.h"
#include "reference/core/inputs.h"

namespace karat {
namespace {

using Guess = std::optional<std::string>;

template <class Predicate>
bool all_of(const std::vector<int64_t>& entries, const Predicate& holds) {
  return std::all_of(entries.begin(), entries.end(), holds);
}

/// Whether there are enough errors, of enough different values, that a guess cannot fit by chance.
bool has_ample_evidence(const Errors& errors) {
  std::set<double> values;
  for (const int64_t entry : errors.wrong) {
    if (std::isfinite(errors.wanted(entry))) values.insert(errors.wanted(entry));
    if (values.size() >= 3) return errors.wrong.size() >= 8;
  }
  return false;
}

/// "d", or "where it is wrong, d" if a guess is tested on less than half of the output.
std::string subject(const Errors& errors) {
  return (2 * std::ssize(errors.region) > errors.compared ? "" : "where it is wrong, ") + errors.name;
}

double bound_at(const Errors& errors, int64_t entry) {
  if (errors.tolerance().is_plain()) return errors.tolerance().plain_bound(errors.wanted(entry));
  return errors.expected.kind == Expectation::Kind::bounded ? errors.expected.bound[entry] : 0;
}

Guess guess_one_value(const Errors& errors) {
  if (errors.wrong.size() < 2) return std::nullopt;
  const auto every = [&](const auto& is) {
    return all_of(errors.wrong, [&](int64_t entry) { return is(errors.got(entry)); });
  };
  const char* value = every([](double x) { return x == 0; })          ? "zero"
                      : every([](double x) { return std::isnan(x); }) ? "NaN"
                      : every([](double x) { return std::isinf(x); }) ? "infinite"
                                                                      : nullptr;
  return value != nullptr ? Guess(fmt::format("every wrong element of {} is {}", errors.name, value))
                          : std::nullopt;
}

Guess guess_truncation(const Errors& errors) {
  const Format& format = format_of(scalar_dtype(errors.expected.dtype));
  if (is_integer(format.dtype)) return std::nullopt;
  // Where only the rounded result is known, it may lie a whole step above the truncated one.
  const bool is_rounded = errors.expected.kind != Expectation::Kind::bounded;
  const bool fits = all_of(errors.region, [&](int64_t entry) {
    const double wanted = errors.wanted(entry);
    const double got = errors.got(entry);
    if (!(std::abs(wanted) <= format.largest)) return true;
    const double bound = bound_at(errors, entry);
    const double lost = std::signbit(wanted) ? got - wanted : wanted - got;
    return lost >= -bound && (is_rounded ? lost <= ulp(format, got) : lost < ulp(format, got) + bound);
  });
  const auto is_in_range = [&](int64_t entry) { return std::abs(errors.wanted(entry)) <= format.largest; };
  if (!fits || !all_of(errors.wrong, is_in_range) || 8 * errors.wrong.size() < errors.region.size())
    return std::nullopt;
  return fmt::format("{} matches the result truncated toward zero, not rounded to nearest", subject(errors));
}

/// " (1 / scale)", if a real attribute or a one-element input accounts for a factor in [low, high].
std::string name_factor(const Errors& errors, double low, double high) {
  std::map<std::string, double> numbers = {{"ln 2", std::log(2.0)}};
  for (const auto& [key, value] : errors.c.params) {
    if (const auto* real = std::get_if<double>(&value)) numbers[key] = *real;
  }
  for (const auto& [key, tensor] : errors.inputs) {
    if (tensor.size() == 1 && !is_integer(tensor.dtype())) numbers[key] = tensor[0];
  }
  for (const auto& [key, number] : numbers) {
    if (number >= low && number <= high) return fmt::format(" ({})", key);
    if (1 / number >= low && 1 / number <= high) return fmt::format(" (1 / {})", key);
  }
  return "";
}

/// Each element admits an interval of factors, and they must all share a narrow one.
Guess guess_factor(const Errors& errors) {
  const Format& format = format_of(scalar_dtype(errors.expected.dtype));
  const bool is_rounded = errors.expected.kind != Expectation::Kind::bounded;
  const auto half_step = [&](double x) { return is_integer(format.dtype) ? 0.5 : ulp(format, x) / 2; };
  double low = -kInfinity;
  double high = kInfinity;
  size_t witnesses = 0;
  for (const int64_t entry : errors.region) {
    const double wanted = errors.wanted(entry);
    const double got = errors.got(entry);
    if (!std::isfinite(wanted) || std::abs(got) >= format.largest) continue;
    if (std::isnan(got) || (wanted == 0 && got != 0 && bound_at(errors, entry) == 0)) return std::nullopt;
    const double doubt = bound_at(errors, entry) + (is_rounded ? half_step(wanted) : 0);
    if (std::abs(wanted) <= doubt) continue;
    const auto [least, most] =
        std::minmax({(got - half_step(got)) / (wanted - doubt), (got - half_step(got)) / (wanted + doubt),
                     (got + half_step(got)) / (wanted - doubt), (got + half_step(got)) / (wanted + doubt)});
    low = std::max(low, least);
    high = std::min(high, most);
    witnesses += std::binary_search(errors.wrong.begin(), errors.wrong.end(), entry) ? 1 : 0;
  }
  const double middle = (low + high) / 2;
  if (2 * witnesses < errors.wrong.size() || low > high ||
      !(high - low < std::min(std::abs(middle - 1), std::abs(middle)) / 2))
    return std::nullopt;
  std::string shortest;
  for (int digits = 17; digits > 0; --digits) {
    const std::string text = fmt::format("{:.{}g}", middle, digits);
    const double value = parse_real(text).value_or(kNaN);
    if (shortest.empty() || (value >= low && value <= high)) shortest = fmt::format("{}", value);
  }
  return fmt::format("{} is {}{} times the expected result", subject(errors), shortest,
                     name_factor(errors, low, high));
}

/// Whether each element is right for the entry `source(entry)`, which is -1 if there is none.
template <class Source>
bool is_rearranged(const Errors& errors, const Source& source) {
  size_t tested = 0;
  const auto fits = [&](int64_t entry) {
    const int64_t from = source(entry);
    if (from < 0 || errors.expected.state_at(from) != State::checked) return true;
    ++tested;
    return admits(errors.expected, from, errors.actual, entry, errors.tolerance());
  };
  return !errors.expected.is_sampled() && all_of(errors.wrong, fits) && tested >= 8 &&
         2 * tested >= errors.wrong.size() && all_of(errors.region, fits);
}

Guess guess_transposition(const Errors& errors) {
  for (size_t a = 0; a < errors.axes.size(); ++a) {
    for (size_t b = a + 1; b < errors.axes.size(); ++b) {
      const auto source = [&](int64_t entry) {
        const int64_t parts = errors.axes.back().stride;
        int64_t from = entry % parts;
        entry /= parts;
        for (size_t place = errors.axes.size(); place-- > 0;) {
          const Errors::Axis& axis = errors.axes[place == a ? b : place == b ? a : place];
          from += entry % axis.extent * axis.stride;
          entry /= axis.extent;
        }
        return from;
      };
      if (is_rearranged(errors, source)) {
        return fmt::format("{} matches the result transposed, with {} and {} swapped", subject(errors),
                           errors.axes[a].name, errors.axes[b].name);
      }
    }
  }
  return std::nullopt;
}

Guess guess_shift(const Errors& errors) {
  for (const int64_t distance : {1, 2, 3, 4, 8, 16, 32, 64, 128, 256}) {
    for (const Errors::Axis& axis : errors.axes) {
      for (const int64_t shift : {distance, -distance}) {
        const auto source = [&](int64_t entry) {
          const int64_t index = axis.index(entry) + shift;
          return index >= 0 && index < axis.extent ? entry + shift * axis.stride : -1;
        };
        if (distance < axis.extent && is_rearranged(errors, source)) {
          return fmt::format("{} matches the result shifted along {}: index i holds what belongs at i {} {}",
                             subject(errors), axis.name, shift > 0 ? '+' : '-', distance);
        }
      }
    }
  }
  return std::nullopt;
}

Tensor leading_corner(const Tensor& whole, const Shape& shape) {
  if (whole.shape() == shape) return whole;
  Tensor corner(whole.dtype(), shape);
  const Shape strides = dense_strides(whole.shape());
  const int64_t bytes = element_bytes(whole.dtype());
  for (int64_t i = 0; i < count_elements(shape); ++i) {
    int64_t from = 0;
    int64_t rest = i;
    for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis])
      from += rest % shape[axis] * strides[axis];
    std::memcpy(corner.data() + i * bytes, whole.data() + from * bytes, bytes);
  }
  return corner;
}

/// Runs the reference on changed cases, within a budget of about a second.
class Variants {
 public:
  Variants(const Errors& errors, bool is_ample) : errors_(errors), is_ample_(is_ample) {}

  /// Only a dim that the output lacks can be cut, which makes it one that is summed over.
  Guess guess_dropped_terms() {
    for (const Param& dim : errors_.c.op->params) {
      if (dim.kind != Param::Kind::dim) continue;
      const int64_t size = errors_.c[dim.name];
      std::set<int64_t> counts = {1};
      for (int64_t tile = 2; is_ample_ && tile <= 256; tile *= 2) counts.insert((size - 1) % tile + 1);
      for (const int64_t count : counts) {
        if (count < size && fits_with(dim, size - count))
          return matches(fmt::format("the last {} of {} left out", count, dim.name));
      }
    }
    return std::nullopt;
  }

  Guess guess_attribute() {
    for (const Param& param : errors_.c.op->params) {
      if (param.kind == Param::Kind::dim || param.kind == Param::Kind::dtype || param.is_hint()) continue;
      const bool is_listed = param.kind == Param::Kind::choice || param.kind == Param::Kind::flag;
      const ValueList values = is_listed ? param.candidates(errors_.c) : ValueList{param.fallback(errors_.c)};
      for (const Value& value : std::set(values.begin(), values.end())) {
        if (value != errors_.c.value(param.name) && fits_with(param, value))
          return matches(fmt::format("{}={}", param.name, param.format(value)));
      }
    }
    return std::nullopt;
  }

  Guess guess_ignored_input() {
    for (const auto& [name, tensor] : errors_.inputs) {
      if (is_integer(tensor.dtype())) continue;
      Tensors inputs = errors_.inputs;
      inputs[name] = Tensor(tensor.dtype(), tensor.shape());
      if (fits(errors_.c, inputs)) return matches(name + " taken as zero");
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] std::string matches(const std::string& change) const {
    return fmt::format("{} matches the result with {}", subject(errors_), change);
  }

  bool fits_with(const Param& param, const Value& value) {
    Case c = errors_.c;
    c.params[param.name] = value;
    for (const Param& other : c.op->params) {
      const bool has_lapsed = &other != &param && other.applies(errors_.c) && !other.applies(c);
      if (has_lapsed) c.params[other.name] = other.fallback(c);
    }
    for (auto& entry : c.options) entry.second = {.present = entry.second.present};
    std::erase_if(c.options, [](const auto& entry) { return !entry.second.present; });
    try {
      validate(c);
    } catch (const Error&) {
      return false;  // the change breaks one of the op's rules
    }
    Tensors inputs;
    for (const TensorSpec& spec : c.tensors()) {
      if (spec.name == errors_.name && spec.shape != errors_.expected.shape) return false;
      if (spec.is_output()) continue;
      const auto given = errors_.inputs.find(spec.name);
      if (given == errors_.inputs.end()) return false;
      const Shape& shape = given->second.shape();
      const bool may_cut =
          param.kind == Param::Kind::dim &&
          std::equal(spec.shape.begin(), spec.shape.end(), shape.begin(), shape.end(), std::less_equal<>());
      if (spec.shape != shape && !may_cut) return false;
      inputs[spec.name] = leading_corner(given->second, spec.shape);
    }
    return fits(c, inputs);
  }

  bool fits(const Case& c, const Tensors& inputs) {
    budget_ -= c.flops() + 50 * c.bytes();
    if (budget_ < 0) return false;
    try {
      validate_inputs(c, inputs);
      const Expected all = compute_expected(c, inputs, errors_.model);
      const auto found = all.find(errors_.name);
      return found != all.end() && fits(found->second);
    } catch (const Error&) {
      return false;  // the op refuses these inputs
    }
  }

  [[nodiscard]] bool fits(const Expectation& variant) const {
    const Expectation& original = errors_.expected;
    if (variant.dtype != original.dtype || variant.sampled_rows != original.sampled_rows ||
        variant.sampled_cols != original.sampled_cols)
      return false;
    const auto is_right = [&](int64_t entry) {
      return variant.state_at(entry) == State::checked &&
             admits(variant, entry, errors_.actual, variant.position(entry), errors_.tolerance());
    };
    return all_of(errors_.region, is_right) &&
           (is_ample_ || compare(variant, errors_.actual, errors_.tolerance()).wrong == 0);
  }

  const Errors& errors_;
  bool is_ample_;
  double budget_ = 4e9;
};

}  // namespace

std::optional<std::string> explain(const Errors& errors) {
  if (auto guess = guess_one_value(errors)) return guess;
  const bool is_ample = has_ample_evidence(errors);
  Variants variants(errors, is_ample);
  if (!is_ample) return variants.guess_dropped_terms();
  for (const auto rearrangement : {guess_truncation, guess_factor, guess_transposition, guess_shift}) {
    if (auto guess = rearrangement(errors)) return guess;
  }
  if (auto guess = variants.guess_dropped_terms()) return guess;
  if (auto guess = variants.guess_attribute()) return guess;
  return variants.guess_ignored_input();
}

}  // namespace karat
