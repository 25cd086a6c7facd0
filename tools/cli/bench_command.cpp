#include "reference/ops/catalogue.h"
#include "tools/cli/commands.h"
#include "tools/cli/session.h"
#include "tools/runner/bench.h"
#include "tools/runner/suites.h"

namespace karat {
namespace {

/// An argument without an op's name in front continues the case before it, so a line need not be quoted.
std::vector<Case> parse_cases(const Names& arguments) {
  Names lines;
  for (const std::string& argument : arguments) {
    if (lines.empty() || argument.find('=') == std::string::npos || argument.find(' ') < argument.find('='))
      lines.emplace_back();
    lines.back() += argument + " ";
  }
  std::vector<Case> cases;
  for (const std::string& line : lines) cases.push_back(parse_case(line));
  return cases;
}

std::vector<Case> default_cases(Runner& runner, const Ops& ops) {
  std::vector<Case> cases;
  for (const Op* op : covered_ops(runner, ops)) {
    for (const std::string& line : op->bench_cases) cases.push_back(parse_case(*op, line));
  }
  std::erase_if(cases, [&](const Case& c) { return !runner.settings().where.admits(c); });
  return cases;
}

/// --peer; without it, the vendor's libraries for golden kernels on a GPU.
std::unique_ptr<Backend> open_peer(const Options& options, const Backend& ours) {
  if (options.peer == "copy" || (options.peer.empty() && ours.name() != "cuda")) return nullptr;
  BackendOptions peer = backend_options(options, 1);
  peer.name = options.peer.empty() ? "vendor" : options.peer;
  return std::make_unique<Backend>(peer);
}

std::string format_row(const BenchRow& row) {
  const std::string rate = row.flops > 0 ? fmt::format("{:.1f} TFLOP/s", row.flops / row.us / 1e6)
                                         : fmt::format("{:.0f} GB/s", row.bytes / row.us / 1e3);
  return fmt::format("{:>6.2f}{:>11.1f}{:>11.1f}{:>15}  {:<10}{:<17}{}\n", row.ratio(), row.us, row.peer_us,
                     rate, row.kernel, row.peer, row.case_line);
}

void print_means(const std::vector<BenchRow>& rows) {
  std::map<std::string, std::pair<double, int>> logs;
  for (const BenchRow& row : rows) {
    auto& [sum, count] = logs[split_words(row.case_line).front() + " against " + row.peer];
    sum += std::log(row.ratio());
    ++count;
  }
  for (const auto& [name, log] : logs)
    fmt::print("{:>6.2f}  geometric mean of {} for {}\n", std::exp(log.first / log.second), log.second, name);
}

}  // namespace

ExitStatus bench_command(const Options& options) {
  std::vector<Case> cases = parse_cases(options.arguments);
  for (const Case& c : cases) check_memory(c, options.memory_limit_bytes);
  RunSettings settings = run_settings(options);
  Backend backend(backend_options(options, 1));
  Runner runner(backend, with_replay_options(settings, options, backend));
  if (cases.empty()) cases = default_cases(runner, options.ops);

  const std::unique_ptr<Backend> peer_backend = open_peer(options, backend);
  std::optional<Runner> peer;
  settings.kernels.clear();
  if (peer_backend) peer.emplace(*peer_backend, with_replay_options(settings, options, *peer_backend));

  Runner::stop_on_signals();
  runner.progress().print(fmt::format("{:>6}{:>11}{:>11}{:>15}  {:<10}{:<17}case\n", "ratio", "us", "peer us",
                                      "rate", "kernel", "peer"));
  std::vector<BenchRow> rows;
  Report& report = runner.report();
  for (const Case& c : cases) {
    if (Runner::was_interrupted() || (options.fail_fast && report.summary().failed > 0)) break;
    for (const BenchRow& row : bench_case(c, runner, peer ? &*peer : nullptr))
      runner.progress().print(format_row(rows.emplace_back(row)));
  }
  print_means(rows);

  report.seconds = runner.progress().seconds();
  if (peer) {
    report.versions += "; " + peer->report().versions;
    for (Failure failure : peer->report().failures) {
      failure.kernel = peer_backend->name() + "/" + failure.kernel;
      ++report.ops[failure.op].failed;
      ++report.ops[failure.op].kernels[failure.kernel].failed;
      report.failures.push_back(failure);
    }
  }
  report.rows = std::move(rows);
  return finish(options, report);
}

}  // namespace karat
