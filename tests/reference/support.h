// What the tests of reference/ share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "reference/check/judge.h"
#include "reference/core/inputs.h"
#include "reference/ops/catalogue.h"

namespace karat {

using testing::ElementsAre;
using testing::HasSubstr;

/// The message of the Error that `action` throws.
template <class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

inline Tensor tensor_of(DType dtype, const std::vector<double>& values) {
  Tensor tensor(dtype, {std::ssize(values)});
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, values[i]);
  return tensor;
}

inline std::vector<double> values_in(const Tensor& tensor) {
  const Array<double> values = tensor.to_doubles();
  return {values.begin(), values.end()};
}

inline Model allowing(std::string_view names) { return {.allowances = Allowances::parse(names)}; }

/// A case with its inputs and what the reference says about them.
struct Problem {
  explicit Problem(std::string_view line, Model assumed = {})
      : model(std::move(assumed)),
        c(parse_case(line)),
        inputs(make_inputs(c)),
        expected(compute_expected(c, inputs, model)) {}

  [[nodiscard]] Tensors ideal() const { return ideal_outputs(expected); }
  [[nodiscard]] std::vector<double> ideal(const std::string& name) const {
    return values_in(ideal().at(name));
  }
  [[nodiscard]] Verdict verdict_on(const Tensors& outputs) const {
    return judge(c, inputs, expected, outputs, model);
  }

  Model model;
  Case c;
  Tensors inputs;
  Expected expected;
};

inline testing::AssertionResult passes(const Verdict& verdict) {
  if (verdict.passed())
    return testing::AssertionSuccess() << "it passes, using " << verdict.bound_use << " of the bound";
  return testing::AssertionFailure() << verdict.message;
}

}  // namespace karat
