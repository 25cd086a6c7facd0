#include "tools/harness/python.h"

#include <cstdlib>

#include "reference/check/forward_error.h"
#include "reference/core/guards.h"
#include "reference/core/probe.h"
#include "tools/harness/paths.h"

namespace karat {
namespace {

std::map<std::string, TensorSpec> tensors_of(const Op& op) {
  std::map<std::string, TensorSpec> tensors;
  for (const Case& c : cases_with_every_tensor(op)) {
    for (const TensorSpec& spec : op.tensors(c)) tensors.emplace(spec.name, spec);
  }
  return tensors;
}

void check_arguments(const KernelInfo& kernel, const Names& arguments,
                     const std::map<std::string, TensorSpec>& tensors) {
  if (tensors.empty()) return;
  Names known;
  for (const auto& entry : tensors) known.push_back(entry.first);
  for (const Param& param : kernel.op->params) {
    if (!param.is_hint()) known.push_back(param.name);
  }
  for (const std::string& argument : arguments) {
    if (argument == "()" || argument.starts_with('*') || argument.ends_with('=') || contains(known, argument))
      continue;
    fail("{} takes '{}', but arguments are passed by name and {} has no such tensor, dim or attribute; {}",
         kernel.name, argument, kernel.op->name, suggest(argument, known));
  }
}

}  // namespace

const PythonHost& python_host() {
  static const PythonHost kHost = [] {
    const char* text = std::getenv("KARAT_HOST");
    std::vector<int> files;
    for (const std::string& word : split(text != nullptr ? text : "", ","))
      files.push_back(static_cast<int>(parse_integer(word).value_or(-1)));
    files.resize(4, -1);
    return PythonHost{files[0], files[1], files[2], files[3]};
  }();
  return kHost;
}

bool is_python_peer(const std::string& name) {
  return contains(Names{"torch", "deepgemm", "liger", "flashinfer", "fla"}, name);
}

bool is_python_backend(const std::string& name) { return is_python_peer(name) || name.ends_with(".py"); }

Names python_command(const Names& arguments) {
  const char* chosen = std::getenv("KARAT_PYTHON");
  // The package that came with this program is preferred, as the two have to agree on the protocol.
  constexpr const char* kStart = R"(import sys
sys.path.insert(0, sys.argv[1] + '/share/karat/python')
try:
    import karat._child
except ModuleNotFoundError as error:
    print(f'karat: {sys.executable} cannot import {error.name}; pip install numpy ml_dtypes pyyaml,',
          'or set KARAT_PYTHON to a Python that has them', file=sys.stderr)
    sys.exit(2)
karat._child.main(*sys.argv[1:]))";
  Names command = {chosen != nullptr && *chosen != '\0' ? chosen : "python3", "-u", "-c", kStart,
                   install_root()};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

Names attributes_named(const Filter& filter) {
  Names keys;
  for (const Term& term : filter.terms()) {
    keys.push_back(term.key);
    if (term.key == "options") keys.insert(keys.end(), term.operands.begin(), term.operands.end());
  }
  return keys;
}

void fit_to_arguments(KernelInfo& kernel, const Names& arguments, const std::optional<Names>& named) {
  const auto tensors = tensors_of(*kernel.op);
  check_arguments(kernel, arguments, tensors);
  const auto takes = [&](const std::string& name) {
    return contains(arguments, name) || contains(arguments, name + "=");
  };
  for (const auto& [name, spec] : tensors) {
    if (forward_of(*kernel.op) != nullptr && !spec.is_output() && !takes(name) && !contains(arguments, "**"))
      kernel.ignored_inputs.push_back(name);
  }
  if (!named || contains(arguments, "*")) return;
  const Names in_domain = attributes_named(kernel.domain);
  const auto may_vary = [&](const std::string& name) {
    return takes(name) || contains(in_domain, name) || contains(*named, name);
  };
  for (const Param& param : kernel.op->params) {
    if (param.kind == Param::Kind::dim || is_guard(param) || may_vary(param.name)) continue;
    kernel.domain.keep_default(param.name);
    if (!param.is_hint()) kernel.never_varied.push_back(param.name);
  }
  for (const auto& [name, spec] : tensors) {
    if (!spec.optional || spec.is_output() || may_vary(name)) continue;
    kernel.domain.keep_absent(name);
    kernel.never_varied.push_back(name + ".present");
  }
}

}  // namespace karat
