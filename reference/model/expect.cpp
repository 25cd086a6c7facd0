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

}  // namespace karat
