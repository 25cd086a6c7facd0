#include "tools/runner/bench.h"

#include <list>
#include <set>

#include "reference/ops/catalogue.h"
#include "tools/runner/traffic.h"

namespace karat {
namespace {

/// A hot card slows whichever side comes second, so the sides alternate.
constexpr int kRounds = 4;
/// Below this, the few microseconds of a lone launch hide the kernel's own time.
constexpr double kSmallMicroseconds = 30;
/// A backend lists its fastest kernels first, and its last may be a slow composition.
constexpr size_t kPeerKernels = 2;

/// A kernel or the copy, ready to be timed.
struct Contender {
  StagedCase* staged;
  const KernelInfo* kernel = nullptr;
  std::string name = "copy";
  double bytes = 0;  ///< of the copy

  [[nodiscard]] std::vector<double> time(Timing timing) const {
    return kernel != nullptr ? staged->time_kernel(*kernel, timing) : staged->time_copy(bytes, timing);
  }
};

/// One backend's side of a benchmark: the case, left on the device by the runs that checked it.
class Side {
 public:
  /// Checks kernels until `wanted` have passed, or one fails.
  Side(Runner& runner, Problem& problem, size_t wanted)
      : staged_(runner.backend(), problem.c(), problem.inputs(), 1,
                std::max<int64_t>(base_alignment(problem.c(), runner.kernels_of(*problem.c().op)), 256)) {
    for (const KernelInfo* kernel : runner.kernels_of(*problem.c().op)) {
      if (!kernel->domain.admits(problem.c())) continue;
      const KernelResult& result =
          results.emplace_back(check_staged(staged_, problem, *kernel, runner.settings().check));
      if (result.verdict.failed()) failed = kernel;
      if (result.verdict.passed()) {
        // Such a kernel does less work than the one before it.
        const bool is_coarser = !passed.empty() && runner.settings().kernels.empty() &&
                                result.allowances.has(Allowance::fp8_fast_accum);
        if (!is_coarser) passed.push_back({&staged_, kernel, runner.backend().name() + "/" + kernel->name});
      }
      if (failed != nullptr || passed.size() == wanted) break;
    }
    // A crash takes the case off the device.
    if (failed != nullptr && !passed.empty()) staged_.execute(*passed.front().kernel, false);
  }

  [[nodiscard]] Contender copy(double bytes) { return {.staged = &staged_, .bytes = bytes}; }

  std::vector<KernelResult> results;
  std::vector<Contender> passed;
  const KernelInfo* failed = nullptr;

 private:
  StagedCase staged_;
};

double median(std::vector<double> times) {
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

const Contender& fastest(const std::vector<Contender>& contenders) {
  std::vector<double> times;
  times.reserve(contenders.size());
  for (const Contender& each : contenders)
    times.push_back(contenders.size() > 1 ? median(each.time(Timing::cold)) : 0);
  return contenders[std::min_element(times.begin(), times.end()) - times.begin()];
}

/// The median of each.
std::array<double, 2> time_in_turns(const std::array<const Contender*, 2>& sides, Timing timing) {
  std::array<std::vector<double>, 2> times;
  for (int turn = 0; turn < 2 * kRounds; ++turn) {
    const int side = (turn + 1) / 2 % 2;
    const std::vector<double> more = sides.at(side)->time(timing);
    if (more.front() == 0) return {};
    times.at(side).insert(times.at(side).end(), more.begin(), more.end());
  }
  return {median(times[0]), median(times[1])};
}

BenchRow time_row(const Benchmark& benchmark, double bytes, const Contender& ours, const Contender& rival) {
  const auto [us, peer_us] = time_in_turns({&ours, &rival}, Timing::cold);
  const auto [graph_us, peer_graph_us] =
      us < kSmallMicroseconds ? time_in_turns({&ours, &rival}, Timing::in_graph) : std::array<double, 2>{};
  return {.case_line = benchmark.c.line(),
          .kernel = ours.kernel->name,
          .us = us,
          .peer = rival.name,
          .peer_case_line = rival.kernel != nullptr && benchmark.peer_case ? benchmark.peer_case->line() : "",
          .peer_us = peer_us,
          .bytes = bytes,
          .flops = benchmark.c.flops(),
          .group = benchmark.group,
          .graph_us = graph_us,
          .peer_graph_us = peer_graph_us};
}

Task task_with_reference(const Case& c, const Runner& runner) {
  Task task = {.problem = runner.make_problem(c)};
  if (!task.problem.refusal()) task.problem.expected(task.problem.model({}));
  return task;
}

}  // namespace

BenchTasks::BenchTasks(const Benchmark& benchmark, const Runner& runner)
    : ours(task_with_reference(benchmark.c, runner)) {
  if (benchmark.peer_case) peer = task_with_reference(*benchmark.peer_case, runner);
}

Benchmark Benchmark::parse(const std::string& line, const std::string& group) {
  const Names words = split_words(line);
  const auto vs = std::find(words.begin(), words.end(), "vs");
  Benchmark benchmark = {.c = parse_case(join(Names(words.begin(), vs), " "))};
  if (words.end() - vs == 2) {
    benchmark.peer = words.back();
  } else if (vs != words.end()) {
    benchmark.peer_case = parse_case(join(Names(vs + 1, words.end()), " "));
  }
  benchmark.group = group.empty() ? benchmark.c.op->name : group;
  benchmark.is_against_self = benchmark.peer_case.has_value();
  return benchmark;
}

std::vector<BenchRow> bench_case(const Benchmark& benchmark, BenchTasks tasks, Runner& ours,
                                 const Peers& peers) {
  Task& task = tasks.ours;
  Side mine(ours, task.problem, ours.settings().kernels.empty() ? 1 : SIZE_MAX);
  const Model model =
      task.problem.model(mine.results.empty() ? Allowances() : mine.results.back().allowances);
  ours.record(task, std::move(mine.results));
  if (mine.passed.empty() || mine.failed != nullptr) return {};

  const double bytes = bytes_moved(benchmark.c, task.problem.inputs(), task.problem.expected(model));

  Task& peer_task = tasks.peer ? *tasks.peer : task;
  std::list<Side> sides;
  std::vector<Contender> rivals;
  for (Runner* peer : peers.runners) {
    if (peer->kernels_of(*peer_task.problem.c().op).empty()) continue;
    const bool is_ours = peer->backend().name() == ours.backend().name();
    Side& side = sides.emplace_back(*peer, peer_task.problem, is_ours ? 1 : kPeerKernels);
    rivals.insert(rivals.end(), side.passed.begin(), side.passed.end());
    if (side.failed == nullptr) continue;
    if (peers.are_named && side.passed.empty()) {
      peer->record(peer_task, std::move(side.results));
      return {};
    }
    ours.report().add_note(fmt::format("the peer {}/{} fails {}, and was left out", peer->backend().name(),
                                       side.failed->name, peer_task.problem.c().line()));
  }
  if (peers.has_copy || rivals.empty()) rivals.push_back(mine.copy(bytes));

  const Contender& rival = fastest(rivals);
  std::vector<BenchRow> rows;
  rows.reserve(mine.passed.size());
  for (const Contender& kernel : mine.passed) rows.push_back(time_row(benchmark, bytes, kernel, rival));
  return rows;
}

std::string format_groups(const std::vector<BenchRow>& rows) {
  struct Group {
    std::vector<double> ratios, graph_ratios;
    std::set<std::string> peers;
    const BenchRow* worst = nullptr;
  };
  const auto mean = [](const std::vector<double>& ratios) {
    double logs = 0;
    for (const double ratio : ratios) logs += std::log(ratio);
    return ratios.empty() ? "" : fmt::format("{:.2f}", std::exp(logs / static_cast<double>(ratios.size())));
  };
  std::map<std::string, Group> groups;
  for (const BenchRow& row : rows) {
    // A copy is no measure of arithmetic, so such rows would spoil their group's mean.
    Group& group = groups[row.group + (row.flops > 0 && row.peer == "copy" ? ", against a copy" : "")];
    group.ratios.push_back(row.ratio());
    group.peers.insert(row.peer);
    if (row.graph_us > 0) group.graph_ratios.push_back(row.peer_graph_us / row.graph_us);
    if (group.worst == nullptr || row.ratio() < group.worst->ratio()) group.worst = &row;
  }
  if (groups.empty()) return "";
  constexpr auto kLine = "{:>6}{:>9}{:>7}{:>7}  {:<30} {:<30} {}\n";
  std::string text =
      "\n" + fmt::format(kLine, "mean", "in graph", "worst", "cases", "group", "peers", "worst case");
  for (const auto& [name, group] : groups) {
    text += fmt::format(kLine, mean(group.ratios), mean(group.graph_ratios), mean({group.worst->ratio()}),
                        group.ratios.size(), name, join(Names(group.peers.begin(), group.peers.end()), ","),
                        group.worst->title());
  }
  return text;
}

}  // namespace karat
