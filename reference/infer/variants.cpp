#include "reference/infer/variants.h"

#include "reference/infer/infer.h"

namespace karat {

std::vector<Case> dtype_variants(const Case& partial) {
  std::vector<Case> variants = {partial};
  for (const Param& param : partial.op->params) {
    if (param.kind != Param::Kind::dtype || partial.params.contains(param.name)) continue;
    for (const Case& variant : std::exchange(variants, {})) {
      const Case probe = with_placeholders(variant);
      ValueList values =
          param.allowed ? param.allowed(probe) : ValueList(param.words.begin(), param.words.end());
      if (!param.applies(probe) || values.empty()) values = {probe.value(param.name)};
      // The default goes first, and so wins a tie.
      std::stable_partition(values.begin(), values.end(),
                            [&](const Value& v) { return v == probe.value(param.name); });
      for (const Value& value : values) variants.emplace_back(variant).params[param.name] = value;
    }
  }
  for (Case& variant : variants) variant = with_placeholders(std::move(variant));
  return variants;
}

std::map<std::string, Case> attribute_variants(const Case& partial) {
  const Case probe = with_placeholders(partial);
  std::map<std::string, Case> variants;
  for (const Param& param : partial.op->params) {
    if ((param.kind != Param::Kind::flag && param.kind != Param::Kind::choice) ||
        partial.params.contains(param.name))
      continue;
    for (const Value& value : param.candidates(probe)) {
      if (value == probe.value(param.name)) continue;
      Case& variant = variants[fmt::format("{}={}", param.name, param.format(value))] = partial;
      variant.params[param.name] = value;
    }
  }
  return variants;
}

Names tensor_names(const Case& partial, TensorSpec::Role role) {
  Names names;
  for (const TensorSpec& spec : partial.op->tensors(with_placeholders(partial))) {
    if (spec.role == role) names.push_back(spec.name);
  }
  return names;
}

Names words_that_add(const Case& partial, const std::string& name, TensorSpec::Role role) {
  Names words;
  for (const auto& [word, variant] : attribute_variants(partial)) {
    if (contains(tensor_names(variant, role), name)) words.push_back(word);
  }
  return words;
}

Case infer_attributes(Case partial, const GivenTensors& given) {
  constexpr auto kInput = TensorSpec::Role::input;
  for (const GivenTensor& tensor : given) {
    if (contains(tensor_names(partial, kInput), tensor.name)) continue;
    const Names words = words_that_add(partial, tensor.name, kInput);
    if (words.size() == 1) partial = attribute_variants(partial).at(words[0]);
  }
  return partial;
}

}  // namespace karat
