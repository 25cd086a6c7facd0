#include "tools/cli/session.h"

#include <omp.h>

#include "golden/files/atomic_file.h"
#include "tools/harness/python.h"

namespace karat {

BackendOptions backend_options(const Options& options, int lanes) {
  std::optional<Names> named;
  if (options.arguments.empty()) named = attributes_named(Filter::parse(options.where));
  return {.name = options.backend,
          .device = options.device,
          .lanes = lanes > 0          ? lanes
                   : options.jobs > 0 ? options.jobs
                                      : std::min(omp_get_max_threads(), 32),
          .timeout_seconds = options.timeout_seconds,
          .memory_limit_bytes = options.memory_limit_bytes,
          .named_attributes = named};
}

RunSettings run_settings(const Options& options) {
  RunSettings settings = {
      .model = options.model,
      .check = {.strict = options.strict},
      .kernels = options.kernels,
      .where = options.strict ? Filter::parse_domain(options.where) : Filter::parse(options.where),
      .fail_fast = options.fail_fast,
      .out_dir = options.out};
  settings.where.check_keys(options.ops);
  if (!options.out.empty()) create_directories(options.out);
  return settings;
}

RunSettings with_replay_options(RunSettings settings, const Options& options, const Backend& backend) {
  Names words = {"--backend", shell_quote(backend.name())};
  for (const std::string& library : options.own_ops)
    words.insert(words.end(), {"--own-ops", shell_quote(library)});
  if (!options.model.allowances.empty())
    words.insert(words.end(), {"--allow", join(options.model.allowances.names(), ",")});
  for (const std::string& row : options.model.tolerances.overrides())
    words.insert(words.end(), {"--tolerance", shell_quote(row)});
  if (options.timeout_seconds != Options().timeout_seconds)
    words.insert(words.end(), {"--timeout", fmt::format("{}", options.timeout_seconds)});
  if (options.memory_limit_bytes > kDefaultMemoryLimit)
    words.insert(words.end(), {"--memory-limit", std::to_string(options.memory_limit_bytes)});
  if (options.strict) words.emplace_back("--strict");
  settings.replay_options = join(words, " ");
  return settings;
}

void write_reports(const Options& options, const Report& report) {
  if (!options.json.empty()) write_atomically(options.json, to_json(report));
  if (!options.junit.empty()) write_atomically(options.junit, to_junit(report));
  if (!options.html.empty()) write_atomically(options.html, to_html(report));
}

ExitStatus finish(const Options& options, Report& report) {
  if (Runner::was_interrupted()) {
    report.add_note(kInterruptedNote);
    report.complete = false;
  }
  fmt::print("{}", format_summary(report));
  write_reports(options, report);
  const Tally total = report.summary();
  if (report.has_failed()) return kCheckFailed;
  if (Runner::was_interrupted()) fail("interrupted before every case had run");
  if (!report.complete) fail("not every case has run; the notes say why");
  if (total.ran() == 0)
    fail("nothing ran: {}",
         total.unsupported > 0 ? "no kernel supports any of the cases" : "no case fits the selection");
  return kAllPassed;
}

}  // namespace karat
