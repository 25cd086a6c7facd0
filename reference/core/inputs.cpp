#include "reference/core/inputs.h"

namespace karat {
namespace {

void check_tf32(const Case& c, const std::string& name, const Tensor& tensor) {
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if ((tensor.code(i) & 0x1FFF) == 0 || (std::isnan(tensor[i]) && (tensor.code(i) & 0x7FE000) != 0))
      continue;
    const char* remedy = c.params.contains("dtype") ? "for any f32 values use dtype=f32 and --allow tf32"
                                                    : "clear them before the kernel runs";
    c.require(false, "a tf32 value has 13 low zero bits, got {}{} = {}; {}", name,
              format_shape(unravel(i, tensor.shape())), tensor[i], remedy);
  }
}

}  // namespace

void fill_from_class(Tensor& tensor, const InputContext& making, const Magnitudes& magnitudes) {
  // An op's own class shapes the tensors whose `make` knows it; the others are normal.
  const bool is_common = contains(all_value_classes(), making.values.name);
  fill_values(tensor, is_common ? making.values : Values{.seed = making.values.seed}, making.random,
              magnitudes);
}

Tensor make_input(const Case& c, const TensorSpec& spec, const Tensors& earlier) {
  Tensor tensor(spec.dtype, spec.shape);
  if (const TensorOptions& options = c.options_of(spec.name); options.data) {
    for (int64_t i = 0; i < tensor.size(); ++i) {
      const std::optional<int64_t> exact = spec.dtype == DType::i64 ? options.large_integer(i) : std::nullopt;
      exact ? tensor.set_code(i, *exact) : tensor.set(i, (*options.data)[i]);
    }
    return tensor;
  }
  const Values& values = c.values_of(spec.name);
  c.require(values.name != kGivenValues,
            "values=given means that {} comes from a file; pass it with --inputs", spec.name);
  const InputContext context{
      .c = c, .values = values, .random = Random(values.seed).fork(spec.name), .earlier = earlier};
  if (spec.make) {
    spec.make(tensor, context);
  } else {
    fill_from_class(tensor, context, spec.magnitudes);
  }
  return tensor;
}

Tensors make_inputs(const Case& c) {
  Tensors inputs;
  for (const TensorSpec& spec : c.tensors()) {
    if (!spec.is_output()) inputs.emplace(spec.name, make_input(c, spec, inputs));
  }
  if (c.op->check_inputs) c.op->check_inputs(c, inputs);
  return inputs;
}

Tensors make_other_inputs(Case c, const Tensors& inputs) {
  ++c.values.seed;
  for (auto& [name, options] : c.options) {
    if (options.values) ++options.values->seed;
  }
  try {
    return make_inputs(c);
  } catch (const Error&) {
    return inputs;
  }
}

void validate_inputs(const Case& c, const Tensors& inputs) {
  size_t count = 0;
  for (const TensorSpec& spec : c.tensors()) {
    if (spec.is_output()) continue;
    const auto found = inputs.find(spec.name);
    c.require(found != inputs.end(), "the input {} is missing", spec.name);
    const Tensor& tensor = found->second;
    c.require(tensor.dtype() == spec.dtype && tensor.shape() == spec.shape, "{} must be {} {}, got {} {}",
              spec.name, name_of(spec.dtype), format_shape(spec.shape), name_of(tensor.dtype()),
              format_shape(tensor.shape()));
    if (spec.dtype == DType::tf32 && !spec.may_hold_f32) check_tf32(c, spec.name, tensor);
    ++count;
  }
  c.require(count == inputs.size(), "this case has {} inputs, got {}", count, inputs.size());
  if (c.op->check_inputs) c.op->check_inputs(c, inputs);
}

}  // namespace karat
