#include <mutex>

#include "reference/infer/infer.h"
#include "reference/infer/variants.h"
#include "tools/frameworks/binding.h"

namespace karat {
namespace {

constexpr auto kInput = TensorSpec::Role::input;

/// A framework's tensor is never converted. It has the dtype, or is what carries it: f32 for tf32, and bytes
/// for e2m1.
GivenTensor describe(const Argument& argument) {
  const auto reading_as = [&held = argument.dtype](DType dtype) {
    const DType carrier = dtype == DType::tf32 ? DType::f32 : dtype == DType::e2m1 ? DType::u8 : dtype;
    return held == name_of(dtype)     ? Reading::same
           : held == name_of(carrier) ? Reading::bits
                                      : Reading::impossible;
  };
  return {.name = argument.name,
          .shape = argument.shape,
          .type = argument.dtype,
          .origin = "this call",
          .reading_as = reading_as,
          .packing = [] { return Packing::two; }};
}

GivenTensors describe(const Arguments& arguments) {
  GivenTensors given;
  for (const Argument& argument : arguments) given.push_back(describe(argument));
  return given;
}

[[noreturn]] void reject_unused(const Case& partial, const std::string& name) {
  Names words = words_that_add(partial, name, kInput);
  for (const Param& param : partial.op->params) {
    if (param.kind != Param::Kind::dtype) continue;
    for (const std::string& dtype : param.words) {
      Case variant = partial;
      variant.params[param.name] = dtype;
      if (contains(tensor_names(variant, kInput), name)) words.push_back(param.name + "=" + dtype);
    }
  }
  partial.reject(words.empty() ? fmt::format("{} is no input with these attributes", name)
                               : fmt::format("{} is an input only with {}", name, join(words, " or ")));
}

/// The attributes, dtypes and optional inputs that follow from which tensors are given, whatever their
/// shapes.
Case find_form(Case partial, const GivenTensors& given) {
  partial = infer_dtypes(infer_attributes(std::move(partial), given), given);
  const Names inputs = tensor_names(partial, kInput);
  for (const GivenTensor& tensor : given) {
    if (!contains(inputs, tensor.name)) reject_unused(partial, tensor.name);
  }
  for (const TensorSpec& spec : partial.op->tensors(with_placeholders(partial))) {
    const bool is_given = find_given(given, spec.name) != nullptr;
    partial.require(spec.is_output() || spec.optional || is_given, "the input {} is missing", spec.name);
    if (spec.optional && is_given) partial.options[spec.name].present = true;
  }
  return partial;
}

/// find_form tries every combination of dtypes, and a program calls an op in few forms but at many sizes.
Case remembered_form(const Case& partial, const GivenTensors& given) {
  constexpr size_t kMostKept = 4096;
  static std::mutex mutex;
  static std::map<std::string, Case> forms;
  Case without_sizes = {.op = partial.op, .params = partial.params};
  std::erase_if(without_sizes.params,
                [&](const auto& each) { return partial.op->param(each.first).is_whole_number(); });
  std::string key = partial.op->name;
  for (const auto& [name, value] : without_sizes.params)
    key += fmt::format(" {}={}", name, partial.op->param(name).format(value));
  for (const GivenTensor& tensor : given) key += fmt::format(" {}:{}", tensor.name, tensor.type);

  const std::scoped_lock lock(mutex);
  if (const auto found = forms.find(key); found != forms.end()) return found->second;
  if (forms.size() == kMostKept) forms.clear();
  return forms.emplace(key, find_form(std::move(without_sizes), given)).first->second;
}

}  // namespace

Case infer_form(Case partial, const Arguments& arguments) {
  Case form = remembered_form(partial, describe(arguments));
  partial.params.merge(form.params);
  for (const auto& optional : form.options) partial.options[optional.first].present = true;
  return partial;
}

Case infer_case(Case partial, const Arguments& arguments) {
  return infer_dims(infer_form(std::move(partial), arguments), describe(arguments));
}

}  // namespace karat
