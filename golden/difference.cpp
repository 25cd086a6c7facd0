#include "golden/difference.h"

#include <list>

namespace karat {
namespace {

/// The share of an element's bound that counts as no change. Reordering an fp64 sum moves it by about 2^-29
/// of an f32 bound.
constexpr double kNegligible = 0x1p-20;

bool is_near(double a, double b, double slack) {
  return a == b || (std::isnan(a) && std::isnan(b)) || (std::isfinite(a - b) && std::abs(a - b) <= slack);
}

/// "value differs in 3 of 64 elements; first at [0,5]: 1.5 -> 2".
template <class Same, class Entries>
void compare_entries(Names& lines, const std::string& what, const Shape& shape, const Entries& before,
                     const Entries& after, const Same& same) {
  const auto size = static_cast<int64_t>(before.size());
  int64_t count = 0;
  int64_t first = 0;
  for (int64_t i = 0; i < size; ++i) {
    if (!same(i) && count++ == 0) first = i;
  }
  if (count == 0) return;
  const Shape position = size == count_elements(shape) ? unravel(first, shape) : Shape{first};
  lines.push_back(fmt::format("{} differs in {} of {} elements; first at {}: {} -> {}", what, count, size,
                              format_shape(position), before[first], after[first]));
}

std::vector<int> states_of(const Expectation& expected) {
  std::vector<int> states(expected.size());
  for (int64_t i = 0; i < expected.size(); ++i) states[i] = static_cast<int>(expected.state_at(i));
  return states;
}

bool is_checked_in_both(const Expectation& a, const Expectation& b, int64_t i) {
  return a.state_at(i) == State::checked && b.state_at(i) == State::checked;
}

/// Whether their arrays describe the same elements in the same way.
bool are_alike(const Expectation& a, const Expectation& b) {
  return a.kind == b.kind && a.overflow == b.overflow && a.sampled_rows == b.sampled_rows &&
         a.sampled_cols == b.sampled_cols;
}

void compare_arrays(Names& lines, const std::string& what, const Expectation& a, const Expectation& b,
                    Array<double> Expectation::* array, double share_of_bound) {
  compare_entries(lines, what, a.shape, a.*array, b.*array, [&](int64_t i) {
    return !is_checked_in_both(a, b, i) ||
           is_near((a.*array)[i], (b.*array)[i], share_of_bound * std::max(a.bound[i], b.bound[i]));
  });
}

void compare_results(Names& lines, const std::string& name, const Expectation& a, const Expectation& b) {
  compare_entries(
      lines, "the untouched part of " + name, a.shape, states_of(a), states_of(b),
      [&](int64_t i) { return (a.state_at(i) == State::untouched) == (b.state_at(i) == State::untouched); });
  if (a.kind == Expectation::Kind::bounded) {
    // For an f64 output the reference errs as much as a kernel does.
    const double share = scalar_dtype(a.dtype) == DType::f64 ? 1 : kNegligible;
    return compare_arrays(lines, name, a, b, &Expectation::value, share);
  }
  compare_entries(lines, name, a.shape, a.bits, b.bits, [&](int64_t i) {
    return !is_checked_in_both(a, b, i) || a.bits.code(i) == b.bits.code(i);
  });
}

void compare_limits(Names& lines, const std::string& name, const Expectation& a, const Expectation& b) {
  compare_entries(lines, "the state of " + name, a.shape, states_of(a), states_of(b),
                  [&](int64_t i) { return a.state_at(i) == b.state_at(i); });
  if (!is_near(a.magnitude_limit, b.magnitude_limit, kNegligible * a.magnitude_limit))
    lines.push_back(
        fmt::format("the magnitude limit of {}: {} -> {}", name, a.magnitude_limit, b.magnitude_limit));
  for (const auto& [word, array] : {std::pair{"bound", &Expectation::bound},
                                    {"drift", &Expectation::drift},
                                    {"sigma", &Expectation::sigma}}) {
    const std::string what = fmt::format("the {} of {}", word, name);
    if ((a.*array).size() == (b.*array).size())
      compare_arrays(lines, what, a, b, array, kNegligible);
    else
      lines.push_back(what + ((a.*array).empty() ? " is new" : " is gone"));
  }
}

}  // namespace

Names differences(const Golden& before, const Golden& after, Compared compared) {
  Names lines;
  for (const auto& entry : before.inputs) {
    const Tensor& a = entry.second;
    const Tensor& b = after.inputs.at(entry.first);
    compare_entries(lines, "the input " + entry.first, a.shape(), a, b,
                    [&](int64_t i) { return a.code(i) == b.code(i); });
  }
  for (const auto& [name, a] : before.expected) {
    const Expectation& b = after.expected.at(name);
    if (!are_alike(a, b)) {
      lines.push_back(fmt::format("{} differs in its kind, overflow rule or sample", name));
      continue;
    }
    compare_results(lines, name, a, b);
    if (compared == Compared::results_and_limits) compare_limits(lines, name, a, b);
  }
  return lines;
}

Names differences(const std::vector<Golden>& before, const std::vector<Golden>& after, Compared compared) {
  std::list<const Golden*> unpaired;
  for (const Golden& golden : before) unpaired.push_back(&golden);
  Names lines;
  for (const Golden& golden : after) {
    const std::string line = golden.c.line();
    const auto partner = std::find_if(unpaired.begin(), unpaired.end(),
                                      [&](const Golden* old) { return old->c.line() == line; });
    if (partner == unpaired.end()) {
      lines.push_back(fmt::format("+ {}", line));
      continue;
    }
    for (const std::string& change : differences(**partner, golden, compared))
      lines.push_back(fmt::format("~ {}: {}", line, change));
    unpaired.erase(partner);
  }
  for (const Golden* old : unpaired) lines.push_back(fmt::format("- {}", old->c.line()));
  return lines;
}

Expected with_stored_results(Expected current, const Expected& stored) {
  for (auto& [name, now] : current) {
    const Expectation& then = stored.at(name);
    if (!are_alike(then, now)) continue;
    for (int64_t i = 0; i < now.size(); ++i) {
      if (!is_checked_in_both(then, now, i)) continue;
      if (now.kind == Expectation::Kind::bounded)
        now.value[i] = then.value[i];
      else
        now.bits.set_code(i, then.bits.code(i));
    }
  }
  return current;
}

}  // namespace karat
