#include "reference/model/expect.h"

namespace karat {

Expected compute_expected(const Case& c, const Tensors& inputs, const Model& model) {
  Expected expected;
  for (const TensorSpec& spec : c.tensors()) {
    if (spec.is_output()) expected[spec.name] = {.dtype = spec.dtype, .shape = spec.shape};
  }
  c.op->reference(c, inputs, model, expected);
  return expected;
}

NoisePolicy noise_policy(const Case& c) {
  NoisePolicy policy = NoisePolicy::enforce;
  for (const TensorSpec& spec : c.tensors()) {
    if (spec.is_output() || is_integer(spec.dtype)) continue;
    const std::string& name = c.values_of(spec.name).name;
    if (name == kGivenValues || c.options_of(spec.name).data) {
      policy = NoisePolicy::warn;
    } else if (name != "normal" && name != "outliers") {
      return NoisePolicy::off;
    }
  }
  return policy;
}

}  // namespace karat
