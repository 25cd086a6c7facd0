#include "tools/frameworks/signature.h"

#include "reference/core/probe.h"
#include "reference/infer/variants.h"
#include "reference/ops/later_options.h"
#include "tools/frameworks/binding.h"

namespace karat {
namespace {

/// After Op::signature come the default case's inputs, with its indices after its data, and then the others.
void list_tensors(const std::vector<Case>& cases, Signature& signature) {
  std::map<std::string, size_t> needed_by;
  for (const Case& c : cases) {
    TensorSpecs specs = c.op->tensors(c);
    if (&c == &cases.front()) {
      std::stable_partition(specs.begin(), specs.end(),
                            [](const TensorSpec& spec) { return spec.is_output() || !holds_indices(spec); });
    }
    for (const TensorSpec& spec : specs) {
      Names& names = spec.is_output() ? signature.outputs : signature.inputs;
      if (!contains(names, spec.name)) names.push_back(spec.name);
      needed_by[spec.name] += spec.optional ? 0 : 1;
      for (const std::string& input : spec.may_alias) {
        if (spec.name == input + "_out" && !contains(signature.updated, input))
          signature.updated.push_back(input);
      }
    }
  }
  for (const auto& [name, count] : needed_by) {
    if (count == cases.size()) signature.always.push_back(name);
  }
}

/// The later attributes without which some case would lose an output.
Names attributes_that_add_outputs(const std::vector<Case>& cases) {
  constexpr auto kOutput = TensorSpec::Role::output;
  Names names;
  for (const Case& c : cases) {
    const size_t outputs = tensor_names(c, kOutput).size();
    if (outputs == 1) continue;
    for (const std::string& option : later_options(*c.op)) {
      Case without = c;
      if (!contains(names, option) && without.params.erase(option) > 0 &&
          tensor_names(without, kOutput).size() < outputs)
        names.push_back(option);
    }
  }
  return names;
}

}  // namespace

Signature signature_of(const Op& op) {
  const std::vector<Case> cases = cases_with_every_tensor(op);
  Signature signature = {.inputs = op.signature};
  list_tensors(cases, signature);

  const Names first = first_options(op);
  const auto is_released = [&](const std::string& name) { return first.empty() || contains(first, name); };
  std::stable_partition(signature.inputs.begin(), signature.inputs.end(), is_released);
  signature.returns_list = std::ranges::count_if(signature.outputs, is_released) > 1;
  if (!signature.returns_list) signature.list_with = attributes_that_add_outputs(cases);

  const auto is_certain = [&](const std::string& output) {
    return contains(signature.always, output) ||
           std::ranges::any_of(signature.updated,
                               [&](const auto& input) { return output == input + "_out"; });
  };
  if (!std::ranges::all_of(signature.outputs, is_certain)) signature.updated.clear();
  return signature;
}

}  // namespace karat
