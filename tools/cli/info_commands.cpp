// list, tolerances, env and report.
#include <fnmatch.h>

#include <set>
#include <thread>

#include "karat_version.h"
#include "reference/core/probe.h"
#include "tools/cli/commands.h"
#include "tools/cli/session.h"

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

/// The files named, and in each folder named the reports that fuzz runs keep there.
Names find_reports(const Names& arguments) {
  Names files;
  for (const std::string& argument : arguments) {
    if (!std::filesystem::is_directory(argument)) {
      files.push_back(argument);
      continue;
    }
    std::set<std::string> found;
    for (const auto& entry : std::filesystem::directory_iterator(argument)) {
      if (fnmatch("report-*-of-*.json", entry.path().filename().c_str(), 0) == 0) found.insert(entry.path());
    }
    if (found.empty()) found.insert(std::filesystem::path(argument) / "report.json");
    files.insert(files.end(), found.begin(), found.end());
  }
  return files;
}

/// Names the shards that the reports' campaigns have and that are missing or unfinished. Throws Error for one
/// given twice.
void check_shards(const std::vector<Report>& reports, Report& merged) {
  std::map<std::pair<std::string, int64_t>, std::map<int64_t, bool>> campaigns;
  for (const Report& report : reports) {
    if (report.campaign.empty() ||
        campaigns[{report.campaign, report.shard_count}].emplace(report.shard_index, report.complete).second)
      continue;
    fail("shard {}/{} of one fuzz run is given twice", report.shard_index, report.shard_count);
  }
  for (const auto& [campaign, is_complete] : campaigns) {
    const std::string which = campaigns.size() > 1 ? " of the run with " + campaign.first : "";
    Names missing;
    Names unfinished;
    for (int64_t index = 0; index < campaign.second && missing.size() < 100; ++index) {
      const auto found = is_complete.find(index);
      if (found != is_complete.end() && found->second) continue;
      (found == is_complete.end() ? missing : unfinished)
          .push_back(fmt::format("{}/{}", index, campaign.second));
    }
    if (!missing.empty()) merged.add_note("missing shards: " + join(missing) + which);
    if (!unfinished.empty()) merged.add_note("unfinished shards: " + join(unfinished) + which);
    merged.complete = merged.complete && missing.empty();
  }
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
  for (const std::string& name :
       options.backend.empty() ? Names{"cuda", "vendor", "emulator"} : Names{options.backend}) {
    BackendOptions wanted = backend_options(options, 1);
    wanted.name = name;
    try {
      const Backend backend(wanted);
      fmt::print("{:<9} {}; {}\n", name, backend.device_name(), backend.versions());
    } catch (const Error& error) {
      if (!options.backend.empty()) throw;
      fmt::print("{:<9} absent: {}\n", name, error.what());
    }
  }
  return kAllPassed;
}

ExitStatus report_command(const Options& options) {
  std::vector<Report> reports;
  Report merged;
  for (const std::string& file : find_reports(options.arguments))
    merged.merge(reports.emplace_back(read_report(file)));
  check_shards(reports, merged);
  for (const Failure& failure : merged.failures) {
    if (!failure.is_duplicate()) fmt::print("{}", format_failure(failure));
  }
  return finish(options, merged);
}

}  // namespace karat
