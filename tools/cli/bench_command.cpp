#include "reference/ops/catalogue.h"
#include "tools/cli/commands.h"
#include "tools/cli/session.h"
#include "tools/harness/signals.h"
#include "tools/runner/bench.h"

namespace karat {
namespace {

/// `CASE`, or `CASE vs PEER_CASE` where the peer does equal work with another op.
struct Benchmark {
  Case c;
  std::optional<Case> peer_case;

  static Benchmark parse(const std::string& line) {
    const Names words = split_words(line);
    const auto vs = std::find(words.begin(), words.end(), "vs");
    Benchmark benchmark = {.c = parse_case(join(Names(words.begin(), vs), " "))};
    if (vs != words.end()) benchmark.peer_case = parse_case(join(Names(vs + 1, words.end()), " "));
    return benchmark;
  }
};

/// An argument without an op's name in front continues the case before it, so a line need not be quoted.
std::vector<Benchmark> parse_benchmarks(const Names& arguments) {
  Names lines;
  for (const std::string& argument : arguments) {
    const bool names_op = argument.find('=') == std::string::npos || argument.find(' ') < argument.find('=');
    if (lines.empty() ||
        (names_op && !(argument + " ").starts_with("vs ") && !lines.back().ends_with(" vs ")))
      lines.emplace_back();
    lines.back() += argument + " ";
  }
  std::vector<Benchmark> benchmarks;
  for (const std::string& line : lines) benchmarks.push_back(Benchmark::parse(line));
  return benchmarks;
}

std::vector<Benchmark> default_benchmarks(Runner& runner, const Options& options) {
  std::vector<Benchmark> benchmarks;
  for (const Op* op : enlist_ops(runner, options, options.ops)) {
    for (const std::string& line : op->bench_cases)
      benchmarks.push_back(Benchmark::parse(op->name + " " + line));
  }
  std::erase_if(benchmarks, [&](const Benchmark& each) { return !runner.settings().where.admits(each.c); });
  return benchmarks;
}

/// --peer. Without it, our own backend for another case, and the vendor's libraries for golden kernels on a
/// GPU.
std::string peer_name(const Benchmark& benchmark, const Options& options, const Backend& ours) {
  if (!options.peer.empty()) return options.peer;
  if (benchmark.peer_case) return ours.name();
  return ours.name() == "cuda" ? "vendor" : "copy";
}

struct Peer {
  Peer(const std::string& name, const Options& options)
      : backend([&] {
          BackendOptions chosen = backend_options(options, 1);
          chosen.name = name;
          return chosen;
        }()),
        runner(backend, [&] {
          RunSettings settings = run_settings(options);
          settings.kernels.clear();
          return with_replay_options(settings, options, backend);
        }()) {}

  Backend backend;
  Runner runner;
};

std::string format_row(const BenchRow& row) {
  const std::string rate = row.flops > 0 ? fmt::format("{:.1f} TFLOP/s", row.flops / row.us / 1e6)
                                         : fmt::format("{:.0f} GB/s", row.bytes / row.us / 1e3);
  return fmt::format("{:>6.2f}{:>11.1f}{:>11.1f}{:>15}  {:<14} {:<16} {}\n", row.ratio(), row.us, row.peer_us,
                     rate, row.kernel, row.peer, row.title());
}

void print_means(const std::vector<BenchRow>& rows) {
  std::map<std::string, std::pair<double, int>> logs;
  for (const BenchRow& row : rows) {
    auto& [sum, count] = logs[split_words(row.case_line).front() + " against " + row.peer];
    sum += std::log(row.ratio());
    ++count;
  }
  for (const auto& [name, log] : logs)
    print_result(fmt::format("{:>6.2f}  geometric mean of {} for {}\n", std::exp(log.first / log.second),
                             log.second, name));
}

}  // namespace

ExitStatus bench_command(const Options& options) {
  std::vector<Benchmark> benchmarks = parse_benchmarks(options.arguments);
  for (const Benchmark& each : benchmarks) {
    check_memory(each.c, options.memory_limit_bytes);
    if (each.peer_case) check_memory(*each.peer_case, options.memory_limit_bytes);
  }
  const RunSettings settings = run_settings(options);
  Backend backend(backend_options(options, 1));
  Runner runner(backend, with_replay_options(settings, options, backend));
  for (const Benchmark& each : benchmarks) require_one_of(runner, each.c.op->name, {each.c.op});
  if (benchmarks.empty()) benchmarks = default_benchmarks(runner, options);

  std::map<std::string, Peer> peers;
  for (const Benchmark& each : benchmarks) {
    const std::string name = peer_name(each, options, backend);
    if (name != "copy") peers.try_emplace(name, name, options);
  }

  runner.progress().print(fmt::format("{:>6}{:>11}{:>11}{:>15}  {:<14} {:<16} case\n", "ratio", "us",
                                      "peer us", "rate", "kernel", "peer"));
  std::vector<BenchRow> rows;
  Report& report = runner.report();
  for (const Benchmark& each : benchmarks) {
    if (was_interrupted() || (options.fail_fast && report.summary().failed > 0)) break;
    const auto peer = peers.find(peer_name(each, options, backend));
    for (const BenchRow& row :
         bench_case(each.c, runner, peer != peers.end() ? &peer->second.runner : nullptr,
                    each.peer_case ? &*each.peer_case : nullptr))
      runner.progress().print(format_row(rows.emplace_back(row)));
  }
  print_means(rows);

  report.seconds = runner.progress().seconds();
  for (auto& [name, peer] : peers) {
    if (name != backend.name()) report.versions += "; " + peer.runner.report().versions;
    for (Failure failure : peer.runner.report().failures) {
      failure.kernel = peer.backend.name() + "/" + failure.kernel;
      ++report.ops[failure.op].failed;
      ++report.ops[failure.op].kernels[failure.kernel].failed;
      report.failures.push_back(failure);
    }
  }
  report.rows = std::move(rows);
  return finish(options, report);
}

}  // namespace karat
