// list, tolerances and env.
#include <thread>

#include "karat_version.h"
#include "reference/core/probe.h"
#include "tools/cli/commands.h"
#include "tools/cli/session.h"
#include "tools/harness/machine.h"

namespace karat {
namespace {

std::string describe_values(const Param& param, const Case& example) {
  std::string text = param.kind == Param::Kind::flag ? "true false" : join(param.words, " ");
  if (text.empty())
    text = param.kind == Param::Kind::real   ? "a number"
           : param.kind == Param::Kind::text ? "text"
                                             : "a whole number";
  if (param.fallback) text += "; default " + param.format(param.fallback(example));
  if (!param.condition_key.empty())
    text += fmt::format("; with {}={}", param.condition_key, join(param.condition_values, ","));
  return text;
}

void print_op(const Op& op, const Backend* backend) {
  Case example = {.op = &op};
  Names dims;
  for (const Param& param : op.params) {
    example.params[param.name] = param.fallback ? param.fallback(example) : Value(int64_t{1});
    if (param.kind == Param::Kind::dim) dims.push_back(param.name);
  }
  Names inputs;
  Names outputs;
  std::vector<Case> cases = cases_with_every_tensor(op);
  if (cases.empty()) cases.push_back(example);  // an own op may have no golden cases
  for (const Case& c : cases) {
    for (const TensorSpec& spec : op.tensors(c)) {
      Names& names = spec.is_output() ? outputs : inputs;
      if (!contains(names, spec.name)) names.push_back(spec.name);
    }
  }
  fmt::print("{}: {}\n  {:<21}{}\n  {:<21}{} -> {}\n", op.name, op.summary, "dims", join(dims, " "),
             "tensors", join(inputs, " "), join(outputs, " "));
  for (const Param& param : op.params) {
    if (param.kind != Param::Kind::dim)
      fmt::print("  {:<21}{}\n", param.name, describe_values(param, example));
  }
  if (backend == nullptr) return;
  for (const KernelInfo& kernel : backend->kernels()) {
    if (kernel.op == &op)
      fmt::print("  {:<21}{} / {}, where {}\n", "kernel", backend->name(), kernel.name,
                 shell_quote(kernel.where));
  }
}

/// The default backend may be missing in a build without CUDA; one that the user names may not.
std::unique_ptr<Backend> open_if_possible(const Options& options) {
  try {
    return std::make_unique<Backend>(backend_options(options, 1));
  } catch (const Error& error) {
    if (!options.backend.empty() || !options.device.empty()) throw;
    fmt::print(stderr, "note: {}\n", error.what());
    return nullptr;
  }
}

std::string power(double x) {
  if (x == 0) return "0";
  int exponent = 0;
  const double fraction = std::frexp(x, &exponent);
  return fraction == 0.5 ? fmt::format("2^{}", exponent - 1) : fmt::format("{:.4g}", x);
}

}  // namespace

ExitStatus list_command(const Options& options) {
  const std::unique_ptr<Backend> backend = open_if_possible(options);
  for (const Op* op : options.ops) print_op(*op, backend.get());
  return kAllPassed;
}

ExitStatus tolerances_command(const Options& options) {
  constexpr std::string_view kRow = "{:<6}{:<8}{:<11}{:<12}{:<12}{:<10}{:<14}{:<12}{:<16}{}\n";
  fmt::print(kRow, "dtype", "unit", "underflow", "largest", "extra_ulps", "sum_base", "sum_per_term",
             "drift_base", "drift_per_term", "exact_bits");
  std::string reasons;
  for (const Format& format : kFormats) {
    const Tolerance& row = options.model.tolerances[format.dtype];
    fmt::print(kRow, format.name, power(row.unit), power(row.underflow), fmt::format("{:.5g}", row.largest),
               row.extra_ulps, power(row.sum_base), power(row.sum_per_term), power(row.drift_base),
               power(row.drift_per_term), row.exact_bits);
    reasons += fmt::format("{:<6}{}\n", format.name,
                           row.is_plain() ? fmt::format("overridden: atol {}, rtol {}", row.atol.value_or(0),
                                                        row.rtol.value_or(0))
                                          : row.reason);
  }
  fmt::print(
      "\nA sum of k products is off by at most (sum_base + k * sum_per_term) * sum "
      "|terms|.\n{}\nAllowances:\n",
      reasons);
  for (const AllowanceInfo& info : kAllowances) fmt::print("{:<22}{}\n", info.name, info.meaning);
  if (!options.model.tolerances.overrides().empty())
    fmt::print("\nOverridden: {}\n", join(options.model.tolerances.overrides(), " "));
  return kAllPassed;
}

ExitStatus env_command(const Options& options) {
  fmt::print("{:<10}{}\n{:<10}{}\n{:<10}{}\n{:<10}{}\n", "karat", KARAT_VERSION, "compiler", __VERSION__,
             "cores", std::thread::hardware_concurrency(), "goldens", options.golden_dir.string());
  std::optional<MachineError> fault;
  for (const std::string& name :
       options.backend.empty() ? Names{"cuda", "vendor", "emulator"} : Names{options.backend}) {
    BackendOptions wanted = backend_options(options, 1);
    wanted.name = name;
    try {
      const Backend backend(wanted);
      fmt::print("{:<9} {}; {}\n", name, backend.device_name(), backend.versions());
    } catch (const MachineError& error) {
      fmt::print("{:<9} unusable\n", name);
      if (!fault) fault = error;
    } catch (const Error& error) {
      if (!options.backend.empty()) throw;
      fmt::print("{:<9} absent: {}\n", name, error.what());
    }
  }
  if (fault) throw MachineError(*fault);
  return kAllPassed;
}

}  // namespace karat
