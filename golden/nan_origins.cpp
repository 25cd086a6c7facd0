// A NaN that the reference rules out is the kernel's. Of the others, those that go away when the reference is
// rerun on finite inputs came from an input, and the rest from overflow.
#include "golden/nan_origins.h"

#include "reference/check/compare.h"
#include "reference/check/judge.h"

namespace karat {
namespace {

enum Origin : uint8_t { kInput, kOverflow, kUnspecified, kKernel };

constexpr std::array kOriginWords = {"from a NaN or infinity in an input", "from overflow",
                                     "from overflow or where the op leaves the result open",
                                     "from the kernel"};

bool admits_nan(const Expectation& expected, int64_t i) {
  if (expected.state_at(i) == State::unspecified || expected.state_at(i) == State::untouched) return true;
  if (expected.kind != Expectation::Kind::bounded) return std::isnan(expected.bits[i]);
  const double farthest = std::abs(expected.value[i]) + expected.bound[i];
  return std::isnan(round_to(scalar_dtype(expected.dtype), farthest, expected.overflow));
}

/// What the reference gives with 1 for each input element that is not finite; nothing if there is none.
std::optional<Expected> expect_on_finite_inputs(const Case& c, Tensors inputs, Model model) {
  bool changed = false;
  for (auto& [name, tensor] : inputs) {
    for (int64_t i = 0; i < tensor.size(); ++i) {
      if (std::isfinite(tensor[i])) continue;
      tensor.set(i, 1);
      changed = true;
    }
  }
  if (!changed) return std::nullopt;
  model.sampling_threshold = kInfinity;
  return compute_expected(c, inputs, model);
}

std::string explain(const std::string& name, const Tensor& actual, const Expectation& expected,
                    const Expectation* on_finite_inputs) {
  const auto origin_of = [&](int64_t i) {
    // A reference is sampled only where no result can be NaN.
    if (expected.is_sampled() || !admits_nan(expected, i)) return kKernel;
    if (on_finite_inputs != nullptr && !admits_nan(*on_finite_inputs, i)) return kInput;
    return expected.state_at(i) == State::checked ? kOverflow : kUnspecified;
  };
  std::array<int64_t, kOriginWords.size()> counts{};
  std::array<int64_t, kOriginWords.size()> firsts{};
  for (int64_t i = 0; i < actual.size(); ++i) {
    if (std::isnan(actual[i]) && counts[origin_of(i)]++ == 0) firsts[origin_of(i)] = i;
  }
  Names parts;
  for (size_t origin = 0; origin < counts.size(); ++origin) {
    if (counts[origin] == 0) continue;
    parts.push_back(fmt::format("{} {} (first {})", counts[origin], kOriginWords[origin],
                                element_name(name, actual, firsts[origin])));
  }
  return fmt::format("NaN in {}: {}", name, join(parts, "; "));
}

bool has_nan(const Tensor& tensor) {
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (std::isnan(tensor[i])) return true;
  }
  return false;
}

}  // namespace

Names explain_nans(const Case& c, const Tensors& inputs, const Expected& expected, const Tensors& outputs,
                   const Model& model) {
  Names lines;
  std::optional<Expected> on_finite_inputs;
  for (const auto& [name, actual] : outputs) {
    if (!has_nan(actual)) continue;
    if (lines.empty()) on_finite_inputs = expect_on_finite_inputs(c, inputs, model);
    lines.push_back(
        explain(name, actual, expected.at(name), on_finite_inputs ? &on_finite_inputs->at(name) : nullptr));
  }
  return lines;
}

}  // namespace karat
