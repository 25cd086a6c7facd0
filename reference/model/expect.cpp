#include "reference/model/expect.h"

namespace karat {
namespace {

/// `inputs` with each tf32 tensor that may and does hold more bits as f32. Nothing if there is none.
std::optional<Tensors> with_f32_operands(const Case& c, const Tensors& inputs) {
  std::optional<Tensors> changed;
  for (const TensorSpec& spec : c.tensors()) {
    if (!spec.may_hold_f32) continue;
    const Tensor& given = inputs.at(spec.name);
    uint64_t low_bits = 0;
    for (int64_t i = 0; i < given.size(); ++i) low_bits |= std::isnan(given[i]) ? 0 : given.code(i) & 0x1FFF;
    if (given.dtype() != DType::tf32 || low_bits == 0) continue;
    if (!changed) changed = inputs;
    Tensor& wide = changed->at(spec.name) = Tensor(DType::f32, given.shape());
    std::copy_n(given.data(), given.size_bytes(), wide.data());
  }
  return changed;
}

}  // namespace

Expected compute_expected(const Case& c, const Tensors& inputs, const Model& model) {
  if (const std::optional<Tensors> wide = with_f32_operands(c, inputs)) {
    Model with_tf32 = model;
    with_tf32.allowances = model.allowances.with(Allowance::tf32);
    return compute_expected(c, *wide, with_tf32);
  }
  Expected expected;
  for (const TensorSpec& spec : c.tensors()) {
    if (spec.is_output()) expected[spec.name] = {.dtype = spec.dtype, .shape = spec.shape};
  }
  c.op->reference(c, inputs, model, expected);
  return expected;
}

}  // namespace karat
