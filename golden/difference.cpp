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

void compare_expectations(Names& lines, const std::string& name, const Expectation& a, const Expectation& b) {
  if (a.kind != b.kind || a.overflow != b.overflow || a.sigma.size() != b.sigma.size() ||
      a.sampled_rows != b.sampled_rows || a.sampled_cols != b.sampled_cols ||
      !is_near(a.magnitude_limit, b.magnitude_limit, kNegligible * a.magnitude_limit)) {
    lines.push_back(fmt::format("{} differs in its kind, overflow rule, noise model or sample", name));
    return;
  }
  compare_entries(lines, "the state of " + name, a.shape, states_of(a), states_of(b),
                  [&](int64_t i) { return a.state_at(i) == b.state_at(i); });
  const auto is_unchecked = [&](int64_t i) {
    return a.state_at(i) != State::checked || b.state_at(i) != State::checked;
  };
  if (a.kind != Expectation::Kind::bounded) {
    return compare_entries(lines, name, a.shape, a.bits, b.bits,
                           [&](int64_t i) { return is_unchecked(i) || a.bits.code(i) == b.bits.code(i); });
  }
  const auto compare_array = [&](const std::string& what, const Array<double>& before,
                                 const Array<double>& after, double share) {
    compare_entries(lines, what, a.shape, before, after, [&](int64_t i) {
      return is_unchecked(i) || is_near(before[i], after[i], share * a.bound[i]);
    });
  };
  // For an f64 output the reference errs as much as a kernel does.
  compare_array(name, a.value, b.value, scalar_dtype(a.dtype) == DType::f64 ? 1 : kNegligible);
  compare_array("the bound of " + name, a.bound, b.bound, kNegligible);
  compare_array("the drift of " + name, a.drift, b.drift, kNegligible);
  compare_array("the sigma of " + name, a.sigma, b.sigma, kNegligible);
}

}  // namespace

Names differences(const Golden& before, const Golden& after) {
  Names lines;
  for (const auto& entry : before.inputs) {
    const Tensor& a = entry.second;
    const Tensor& b = after.inputs.at(entry.first);
    compare_entries(lines, "the input " + entry.first, a.shape(), a, b,
                    [&](int64_t i) { return a.code(i) == b.code(i); });
  }
  for (const auto& [name, expected] : before.expected)
    compare_expectations(lines, name, expected, after.expected.at(name));
  return lines;
}

Names differences(const std::vector<Golden>& before, const std::vector<Golden>& after) {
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
    for (const std::string& change : differences(**partner, golden))
      lines.push_back(fmt::format("~ {}: {}", line, change));
    unpaired.erase(partner);
  }
  for (const Golden* old : unpaired) lines.push_back(fmt::format("- {}", old->c.line()));
  return lines;
}

}  // namespace karat
