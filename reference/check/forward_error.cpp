#include "reference/check/forward_error.h"

#include "reference/check/judge.h"
#include "reference/ops/catalogue.h"

namespace karat {
namespace {

/// The first moves every element up, and the others move each one up or down at random.
constexpr int kPatterns = 3;

/// The forward results, from the params and inputs that the two ops share. Inputs of the forward op alone,
/// such as a bias that is added last, are zero.
Expected forward_results(const Op& forward, const Case& c, const Tensors& inputs, Model model) {
  Case partial = {.op = &forward};
  for (const auto& [key, value] : c.params) {
    if (forward.find_param(key) != nullptr) partial.params[key] = value;
  }
  Case forward_case = complete(partial);
  Tensors shared;
  for (const TensorSpec& spec : forward.tensors(forward_case)) {
    const bool is_shared = inputs.contains(spec.name);
    if (spec.is_output() || (spec.optional && !is_shared)) continue;
    forward_case.options[spec.name].present = spec.optional;
    shared[spec.name] = is_shared ? inputs.at(spec.name) : Tensor(spec.dtype, spec.shape);
  }
  model.sampling_threshold = kInfinity;
  return compute_expected(forward_case, shared, model);
}

/// How far a kernel's own result may be from a saved one: its bound, and the rounding of both.
double step_at(const Tensor& saved, const Expectation& result, double unit, int64_t i) {
  return result.bound[i] + 2 * unit * std::abs(saved[i]);
}

Tensor steps(const Tensor& saved, const Expectation& result, double unit) {
  Tensor all(DType::f64, saved.shape());
  for (int64_t i = 0; i < saved.size(); ++i)
    all.set(i, result.state_at(i) == State::checked ? step_at(saved, result, unit, i) : kInfinity);
  return all;
}

Tensor moved(Tensor saved, const Expectation& result, double unit, int pattern) {
  const Random random(pattern);
  for (int64_t i = 0; i < saved.size(); ++i) {
    if (result.state_at(i) != State::checked || !std::isfinite(saved[i])) continue;
    const double step = step_at(saved, result, unit, i);
    saved.set(i, saved[i] + (pattern == 0 || random.below(i, 2) == 0 ? step : -step));
  }
  return saved;
}

void widen(Expectation& output, const Expectation& rerun) {
  if (output.kind != Expectation::Kind::bounded) return;
  if (output.state.empty() && !output.is_sampled()) output.add_states();
  for (int64_t i = 0; i < output.size(); ++i) {
    if (output.state_at(i) != State::checked || !std::isfinite(output.value[i])) continue;
    const double change = std::abs(rerun.value[i] - output.value[i]);
    if (rerun.state_at(i) == State::checked && std::isfinite(change)) {
      output.bound[i] += change;
    } else if (!output.is_sampled()) {
      output.state[i] = State::unspecified;
    }
  }
  // The noise model knows nothing of this error.
  output.sigma.clear();
  output.drift.clear();
}

/// Offers the reference the errors as inputs. Returns whether it made use of them.
bool carry_in_reference(const Case& c, Tensors inputs, const Model& model, const Expected& results,
                        Expected& expected) {
  for (const auto& [name, result] : results)
    inputs[name + "_error"] = steps(inputs.at(name), result, model.tolerances[result.dtype].unit);
  Expected carried = compute_expected(c, inputs, model);
  const auto is_unchanged = [&](const auto& entry) {
    const Expectation& before = expected.at(entry.first);
    for (int64_t i = 0; i < std::ssize(before.bound); ++i) {
      if (before.state_at(i) == State::checked && entry.second.bound[i] > before.bound[i]) return false;
    }
    return true;
  };
  if (std::all_of(carried.begin(), carried.end(), is_unchanged)) return false;
  expected = std::move(carried);
  return true;
}

}  // namespace

const Op* forward_of(const Op& backward) {
  return backward.forward.empty() ? nullptr : &find_op(backward.forward);
}

void add_forward_error(const Case& c, const Tensors& inputs, const Model& model, const Names& ignored,
                       Expected& expected) {
  const auto is_ignored = [&](const auto& entry) { return contains(ignored, entry.first); };
  if (std::none_of(inputs.begin(), inputs.end(), is_ignored)) return;
  Expected results = forward_results(*forward_of(*c.op), c, inputs, model);
  std::erase_if(results, [&](const auto& entry) {
    return !is_ignored(entry) || !inputs.contains(entry.first) ||
           entry.second.kind != Expectation::Kind::bounded;
  });
  if (carry_in_reference(c, inputs, model, results, expected)) return;
  for (const auto& [name, result] : results) {
    Tensors changed = inputs;
    for (int pattern = 0; pattern < kPatterns; ++pattern) {
      changed[name] = moved(inputs.at(name), result, model.tolerances[result.dtype].unit, pattern);
      for (const auto& [output, rerun] : compute_expected(c, changed, model))
        widen(expected.at(output), rerun);
    }
  }
}

}  // namespace karat
