#include "golden/inference.h"
#include "reference/core/probe.h"
#include "tools/frameworks/binding.h"

namespace karat {
namespace {

std::optional<TensorSpec> find_input(const Case& c, const std::string& name) {
  for (TensorSpec& spec : c.op->tensors(c)) {
    if (spec.name == name && !spec.is_output()) return std::move(spec);
  }
  return std::nullopt;
}

/// The cases that have the input because they differ from `partial` in one flag or choice, by that word.
std::map<std::string, Case> variants_with(const Case& partial, const std::string& name) {
  std::map<std::string, Case> variants = attribute_variants(partial);
  std::erase_if(variants,
                [&](const auto& each) { return !find_input(with_placeholders(each.second), name); });
  return variants;
}

/// An input that only one attribute's value brings, as `c` needs accumulate=true, sets that value.
Case infer_attributes(Case partial, const Arguments& arguments) {
  for (const Argument& argument : arguments) {
    if (find_input(with_placeholders(partial), argument.name)) continue;
    const auto variants = variants_with(partial, argument.name);
    if (variants.size() == 1) partial = variants.begin()->second;
  }
  return partial;
}

/// The dtype in which a framework holds `dtype`.
DType carrier_of(DType dtype) {
  return dtype == DType::tf32 ? DType::f32 : dtype == DType::e2m1 ? DType::u8 : dtype;
}

/// Keeps the variants in which the argument has its dtype, or else one that its dtype carries.
void keep_fitting(std::vector<Case>& variants, const Argument& argument) {
  std::vector<Case> exact;
  std::vector<Case> carried;
  Names wanted;
  for (const Case& variant : variants) {
    const auto spec = find_input(variant, argument.name);
    if (!spec || name_of(spec->dtype) == argument.dtype) {
      exact.push_back(variant);
    } else if (name_of(carrier_of(spec->dtype)) == argument.dtype) {
      carried.push_back(variant);
    } else if (!contains(wanted, name_of(spec->dtype))) {
      wanted.push_back(name_of(spec->dtype));
    }
  }
  variants.front().require(!exact.empty() || !carried.empty(), "{} must be {}, got {}", argument.name,
                           join(wanted, " or "), argument.dtype);
  variants = std::move(exact.empty() ? carried : exact);
}

[[noreturn]] void reject_unused(const Case& partial, const std::string& name) {
  Names words;
  for (const auto& [word, variant] : variants_with(partial, name)) words.push_back(word);
  for (const Param& param : partial.op->params) {
    if (param.kind != Param::Kind::dtype) continue;
    for (const std::string& dtype : param.words) {
      Case variant = partial;
      variant.params[param.name] = dtype;
      if (find_input(with_placeholders(variant), name)) words.push_back(param.name + "=" + dtype);
    }
  }
  partial.reject(words.empty() ? fmt::format("{} is no input with these attributes", name)
                               : fmt::format("{} is an input only with {}", name, join(words, " or ")));
}

/// The shape in elements. A row of e2m1 fills its bytes, unless the call names an odd length.
Shape shape_in_elements(const Case& partial, const TensorSpec& spec, Shape shape) {
  if (spec.dtype != DType::e2m1 || shape.empty()) return shape;
  const std::string key = find_axis_sources(with_placeholders(partial)).at(spec.name).back().key;
  const bool is_named = partial.params.contains(key) && ceil_div(spec.shape.back(), 2) == shape.back();
  shape.back() = is_named ? spec.shape.back() : 2 * shape.back();
  return shape;
}

}  // namespace

Case infer_case(Case partial, const Arguments& arguments) {
  partial = infer_attributes(std::move(partial), arguments);
  std::vector<Case> variants = dtype_variants(partial);
  for (const Argument& argument : arguments) keep_fitting(variants, argument);
  for (const Param& param : partial.op->params) {
    if (param.kind == Param::Kind::dtype) partial.params[param.name] = variants.front().value(param.name);
  }

  const Case probe = with_placeholders(partial);
  SuppliedTensors supplied;
  for (const Argument& argument : arguments) {
    const auto spec = find_input(probe, argument.name);
    if (!spec) reject_unused(partial, argument.name);
    if (spec->optional) partial.options[spec->name].present = true;
    StoredTensor described = {.type = StoredType::of(spec->dtype),
                              .shape = shape_in_elements(partial, *spec, argument.shape)};
    supplied.emplace(spec->name, SuppliedTensor(std::move(described), "this call"));
  }
  for (const TensorSpec& spec : probe.op->tensors(probe)) {
    partial.require(spec.is_output() || spec.optional || supplied.contains(spec.name),
                    "the input {} is missing", spec.name);
  }
  return infer_dims(partial, supplied);
}

}  // namespace karat
