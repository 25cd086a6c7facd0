#include <future>

#include "reference/ops/catalogue.h"
#include "tools/cli/commands.h"
#include "tools/cli/session.h"
#include "tools/harness/signals.h"
#include "tools/runner/bench_shapes.h"

namespace karat {
namespace {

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
  return benchmarks;
}

/// Of --random or --suite models.
std::vector<Benchmark> layer_benchmarks(Runner& runner, const Options& options) {
  std::vector<Benchmark> benchmarks =
      options.cases ? random_benchmarks(*options.cases, options.seed) : model_benchmarks();
  Ops ops = options.ops;
  std::erase_if(ops, [&](const Op* op) {
    return std::none_of(benchmarks.begin(), benchmarks.end(),
                        [&](const Benchmark& each) { return each.c.op == op; });
  });
  if (ops.empty()) fail("no op that --op selects is a layer of --suite models or --random");
  ops = enlist_ops(runner, options, ops);
  std::erase_if(benchmarks, [&](const Benchmark& each) {
    return std::find(ops.begin(), ops.end(), each.c.op) == ops.end();
  });
  return benchmarks;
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

/// Starts each peer once, when a benchmark first wants it.
class PeerPool {
 public:
  PeerPool(const Options& options, Runner& ours) : options_(options), ours_(ours) {}

  /// Those of --peer. Without it: the one that the line names, if it is installed; our own backend for
  /// another case; for the golden kernels on a GPU, the vendor's libraries and PyTorch where they are
  /// installed; and a copy for ops that only move bytes.
  Peers peers_for(const Benchmark& benchmark) {
    Names names = split(options_.peer, ",");
    if (names.empty() && benchmark.is_against_self) names = {ours_.backend().name()};
    Peers peers = {.has_copy = names.empty() ? benchmark.c.flops() == 0 : contains(names, "copy"),
                   .are_named = !names.empty()};
    if (names.empty() && !benchmark.peer.empty()) {
      names = {benchmark.peer};
      peers.has_copy = benchmark.peer == "copy";
    }
    if (names.empty() && ours_.backend().name() == "cuda") names = {"vendor", "torch"};
    for (const std::string& name : names) {
      if (name != "copy" && start(name, peers.are_named)) peers.runners.push_back(&started_.at(name).runner);
    }
    return peers;
  }

  /// Adds their versions and failures.
  void add_to(Report& report) {
    for (auto& [name, peer] : started_) {
      if (name != ours_.backend().name()) report.versions += "; " + peer.runner.report().versions;
      for (Failure failure : peer.runner.report().failures) {
        failure.kernel = peer.backend.name() + "/" + failure.kernel;
        ++report.ops[failure.op].failed;
        ++report.ops[failure.op].kernels[failure.kernel].failed;
        report.failures.push_back(failure);
      }
    }
  }

 private:
  bool start(const std::string& name, bool is_required) {
    if (contains(absent_, name)) return false;
    try {
      started_.try_emplace(name, name, options_);
      return true;
    } catch (const Error& error) {
      if (is_required) throw;
      absent_.push_back(name);
      ours_.report().add_note(fmt::format("{} is no peer here: {}", name, error.what()));
      return false;
    }
  }

  const Options& options_;
  Runner& ours_;
  std::map<std::string, Peer> started_;
  Names absent_;
};

constexpr auto kRow = "{:>6}{:>10}{:>10}{:>9}{:>15}  {:<14} {:<18} {}\n";

std::string format_row(const BenchRow& row) {
  const std::string rate = row.flops > 0 ? fmt::format("{:.1f} TFLOP/s", row.flops / row.us / 1e6)
                                         : fmt::format("{:.0f} GB/s", row.bytes / row.us / 1e3);
  const std::string in_graph =
      row.graph_us > 0 ? fmt::format("{:.2f}", row.peer_graph_us / row.graph_us) : "";
  return fmt::format(kRow, fmt::format("{:.2f}", row.ratio()), fmt::format("{:.1f}", row.us),
                     fmt::format("{:.1f}", row.peer_us), in_graph, rate, row.kernel, row.peer, row.title());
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
  if (benchmarks.empty()) {
    const bool wants_layers = options.cases || options.suite == "models";
    benchmarks = wants_layers ? layer_benchmarks(runner, options) : default_benchmarks(runner, options);
    std::erase_if(benchmarks, [&](const Benchmark& each) { return !settings.where.admits(each.c); });
  }
  PeerPool pool(options, runner);
  for (const Benchmark& each : benchmarks) pool.peers_for(each);  // a bad --peer is refused before any work

  runner.progress().print(
      fmt::format(kRow, "ratio", "us", "peer us", "in graph", "rate", "kernel", "peer", "case"));
  std::vector<BenchRow> rows;
  Report& report = runner.report();
  // A benchmark's tasks are made while the one before it runs, unless that is timed on the same cores.
  const auto make_tasks = [&](size_t i) {
    return std::async(backend.is_gpu() && i < benchmarks.size() ? std::launch::async : std::launch::deferred,
                      [&, i] { return BenchTasks(benchmarks[i], runner); });
  };
  std::future<BenchTasks> next = make_tasks(0);
  for (size_t i = 0; i < benchmarks.size(); ++i) {
    if (was_interrupted() || report.summary().failed >= options.max_failures) break;
    BenchTasks tasks = next.get();
    next = make_tasks(i + 1);
    for (const BenchRow& row :
         bench_case(benchmarks[i], std::move(tasks), runner, pool.peers_for(benchmarks[i])))
      runner.progress().print(format_row(rows.emplace_back(row)));
  }
  print_result(format_groups(rows));

  report.seconds = runner.progress().seconds();
  pool.add_to(report);
  report.rows = std::move(rows);
  return finish(options, report);
}

}  // namespace karat
