#include "reference/check/forward_error.h"

#include "reference/model/expect.h"
#include "reference/ops/catalogue.h"

namespace karat {
namespace {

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

/// How far a kernel's own result may be from a saved one: its limit, and the rounding of both.
Tensor errors_of(const Tensor& saved, const Expectation& result, const Tolerance& stored) {
  Tensor errors(DType::f64, saved.shape());
  parallel_for(saved.size(), [&](int64_t i) {
    const double rounding = stored.unit * std::abs(saved[i]) + (result.bound[i] > 0 ? stored.underflow : 0);
    // One that only has to be written is in the kernel's own convention, within which it is as accurate.
    const bool is_bounded = result.state_at(i) == State::checked || result.state_at(i) == State::written;
    errors.set(i, is_bounded ? result.bound[i] + 2 * rounding : kInfinity);
  });
  return errors;
}

}  // namespace

const Op* forward_of(const Op& backward) {
  return backward.forward.empty() ? nullptr : &find_op(backward.forward);
}

Expected expected_after_forward(const Case& c, const Tensors& inputs, Model model, const Names& ignored) {
  const auto is_ignored = [&](const auto& entry) { return contains(ignored, entry.first); };
  Tensors errors;
  if (std::any_of(inputs.begin(), inputs.end(), is_ignored)) {
    for (const auto& [name, result] : forward_results(*forward_of(*c.op), c, inputs, model)) {
      if (contains(ignored, name) && inputs.contains(name) && result.kind == Expectation::Kind::bounded)
        errors[name] = errors_of(inputs.at(name), result, model.tolerances[result.dtype]);
    }
    model.input_errors = &errors;
  }
  return compute_expected(c, inputs, model);
}

}  // namespace karat
