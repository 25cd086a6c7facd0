#include "tools/runner/runner.h"

#include <fnmatch.h>

#include <csignal>

#include "fuzz/shrink.h"
#include "golden/store.h"
#include "reference/check/diagnose.h"
#include "reference/check/judge.h"
#include "tools/runner/ordered_pool.h"
#include "tools/runner/python_ops.h"

namespace karat {
namespace {

/// Of each kernel's failures of one kind, the first few are shrunk, saved and printed, and some more are
/// listed in the report. The rest are only counted, so that a long run of a broken kernel does not grow.
constexpr int kExplainedPerKind = 3;
constexpr int kListedPerKind = 100;
constexpr double kShrinkSeconds = 15;
constexpr double kCheckpointSeconds = 2;

volatile std::sig_atomic_t interrupted = 0;

bool matches(const std::string& glob, const KernelInfo& kernel) {
  return fnmatch(glob.c_str(), kernel.name.c_str(), 0) == 0;
}

std::string describe_pass_or_skip(const Task& task, const KernelResult& result) {
  const Verdict& verdict = result.verdict;
  const std::string label = task.label.empty() ? "" : task.label + ": ";
  if (!verdict.passed())
    return fmt::format("SKIP  {} / {}   {}unsupported: {}\n", result.kernel->op->name, result.kernel->name,
                       label, verdict.message);
  return fmt::format("PASS  {} / {}   {}{} of {} elements compared{}, {:.2f} of the bound used\n{}",
                     result.kernel->op->name, result.kernel->name, label, verdict.compared, verdict.elements,
                     verdict.sampled ? " (sampled)" : "", verdict.bound_use,
                     verdict.message.empty() ? "" : "      " + verdict.message + "\n");
}

/// Folds the kernels' verdicts into the case's.
Verdict combine(const std::vector<KernelResult>& results) {
  Verdict combined = Verdict::unsupported("");
  for (const KernelResult& result : results) {
    const Verdict& verdict = result.verdict;
    if (verdict.failed()) return verdict;
    if (!verdict.passed()) continue;
    const Verdict before = std::exchange(combined, verdict);
    combined.bound_use = std::max(before.bound_use, verdict.bound_use);
    combined.noise_use = std::max(before.noise_use, verdict.noise_use);
  }
  return combined;
}

}  // namespace

Runner::Runner(Backend& backend, RunSettings settings)
    : backend_(backend),
      settings_(std::move(settings)),
      report_{.backend = backend.name(),
              .device = backend.device_name(),
              .versions = backend.versions(),
              .allowances = settings_.model.allowances.names(),
              .tolerance_overrides = settings_.model.tolerances.overrides()} {
  report_.add_note(backend.note());
  Names names;
  for (const KernelInfo& kernel : backend.kernels()) {
    if (!contains(names, kernel.name)) names.push_back(kernel.name);
  }
  for (const std::string& glob : settings_.kernels) {
    const auto& kernels = backend.kernels();
    if (std::none_of(kernels.begin(), kernels.end(),
                     [&](const KernelInfo& kernel) { return matches(glob, kernel); })) {
      fail("no kernel of backend {} matches '{}'; {}", backend.name(), glob, suggest(glob, names));
    }
  }
}

void Runner::stop_on_signals() {
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupted = 1; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

bool Runner::was_interrupted() { return interrupted != 0; }

std::vector<const KernelInfo*> Runner::kernels_of(const Op& op) const {
  std::vector<const KernelInfo*> selected;
  const Names& globs = settings_.kernels;
  for (const KernelInfo& kernel : backend_.kernels()) {
    const bool is_selected = globs.empty() || std::any_of(globs.begin(), globs.end(), [&](const auto& glob) {
                               return matches(glob, kernel);
                             });
    if (kernel.op == &op && is_selected) selected.push_back(&kernel);
  }
  return selected;
}

Filter Runner::generation_filter(const KernelInfo& kernel) const {
  return settings_.check.strict ? settings_.where : settings_.where & kernel.domain;
}

Problem Runner::make_problem(const Case& c) const {
  check_memory(c, backend_.memory_limit_bytes());
  return {c, settings_.model};
}

int Runner::count_failure(const KernelResult& result) {
  const std::scoped_lock lock(mutex_);
  return failure_counts_[{result.kernel, result.verdict.kind}]++;
}

std::string Runner::save(const Problem& problem, const KernelResult& result) const {
  const Case& c = problem.c();
  const uint64_t hash = Random(0).fork(c.line()).fork(result.kernel->name).bits(0);
  const auto file = settings_.out_dir /
                    fmt::format("{}-{}-{:08x}.h5", c.op->name, name_of(result.verdict.kind), hash >> 32);
  const SavedFailure failure = {backend_.name(), result.kernel->name, name_of(result.verdict.kind),
                                result.verdict.message, result.outputs};
  const Model model = {.sampling_threshold = settings_.model.sampling_threshold};
  write_goldens(file, {{c, problem.inputs(), compute_expected(c, problem.inputs(), model), failure}});
  return file;
}

Failure Runner::explain(const Task& task, KernelResult result, bool in_full) {
  const Case& found = task.problem.c();
  Failure failure = {
      .op = found.op->name, .kernel = result.kernel->name, .kind = name_of(result.verdict.kind)};
  const Names as_found = in_full ? diagnose(task.problem, result) : Names{};
  std::optional<Problem> smaller;
  if (in_full && task.is_generated && !result.verdict.noise_only) {
    const auto fails_alike = [&](const Case& c) {
      if (was_interrupted() || memory_needed(c) > static_cast<double>(backend_.memory_limit_bytes()))
        return false;
      Problem problem = make_problem(c);
      KernelResult retry =
          std::move(check_problem(backend_, problem, {result.kernel}, settings_.check).front());
      if (!retry.verdict.failed() || retry.verdict.kind != result.verdict.kind) return false;
      smaller = std::move(problem);
      result = std::move(retry);
      return true;
    };
    failure.shrink_runs =
        shrink_case(found, generation_filter(*result.kernel), fails_alike, kShrinkSeconds).runs;
    if (smaller) failure.shrunk_from = found.line();
  }

  const Problem& problem = smaller ? *smaller : task.problem;
  for (const std::string& line : smaller ? merge_diagnoses(diagnose(problem, result), as_found) : as_found)
    result.verdict.message += "\n" + line;
  failure.case_line = problem.c().line();
  failure.message = task.label.empty() ? result.verdict.message : task.label + ": " + result.verdict.message;
  failure.replay =
      fmt::format("karat run {} {}", settings_.replay_options,
                  task.replay_arguments.empty() ? shell_quote(failure.case_line) : task.replay_arguments);
  if (in_full && !settings_.out_dir.empty()) failure.saved_as = save(problem, result);
  return failure;
}

Runner::Outcome Runner::examine(const Task& task, std::vector<KernelResult> results) {
  Outcome outcome = {.op = task.problem.c().op->name};
  for (KernelResult& result : results) {
    if (result.verdict.failed()) {
      has_failed_ = true;
      const int number = count_failure(result);
      const bool in_full = number < kExplainedPerKind || settings_.verbose;
      if (in_full || number < kListedPerKind) outcome.failures.push_back(explain(task, result, in_full));
      if (in_full) outcome.printed += format_failure(outcome.failures.back());
    } else if (settings_.verbose) {
      outcome.printed += describe_pass_or_skip(task, result);
    }
    result.outputs.clear();
  }
  outcome.results = std::move(results);
  return outcome;
}

void Runner::note_gaps(const KernelResult& result) {
  const KernelInfo& kernel = *result.kernel;
  const auto add = [&](const char* what, const Names& names) {
    if (!names.empty())
      report_.add_note(fmt::format("{} / {}: {}: {}", kernel.op->name, kernel.name, what, join(names)));
  };
  if (!settings_.check.strict) add("attributes never varied", kernel.never_varied);
  add("outputs never returned, and so not checked", result.omitted);
  if (has_estimated_bound(*kernel.op))
    report_.add_note(kernel.op->name +
                     ": the bound is estimated, by rerunning the reference on perturbed inputs");
}

void Runner::apply(const Outcome& outcome) {
  OpTally& tally = report_.ops[outcome.op];
  tally.add(combine(outcome.results));
  for (const KernelResult& result : outcome.results) {
    tally.kernels[result.kernel->name].add(result.verdict);
    note_gaps(result);
    for (const std::string& allowance : result.allowances.names()) {
      report_.add_note(
          fmt::format("{} / {} declares the allowance {}", outcome.op, result.kernel->name, allowance));
    }
  }
  report_.failures.insert(report_.failures.end(), outcome.failures.begin(), outcome.failures.end());
  if (!outcome.printed.empty()) progress_.print(outcome.printed);
}

void Runner::record(const Task& task, std::vector<KernelResult> results) {
  apply(examine(task, std::move(results)));
}

void Runner::run(const TaskSource& source) {
  const double started = progress_.seconds();
  const double seconds_before = report_.seconds;
  double last_checkpoint = started;
  report_.cases_done = source.first;

  const auto check = [&](int64_t i) -> Completion {
    Task task = source.make(i);
    auto results = check_problem(backend_, task.problem, kernels_of(*task.problem.c().op), settings_.check);
    return [this, outcome = examine(task, std::move(results))] {
      apply(outcome);
      ++report_.cases_done;
    };
  };
  const auto should_stop = [&] {
    return was_interrupted() || backend_.is_lost() || (settings_.fail_fast && has_failed_) ||
           progress_.seconds() - started > source.seconds;
  };
  const auto tick = [&] {
    const double now = progress_.seconds();
    report_.seconds = seconds_before + now - started;
    const std::string total = source.count < INT64_MAX ? fmt::format(" of {}", source.count) : "";
    progress_.update(
        fmt::format("{}{} cases, {} failed", report_.cases_done, total, report_.summary().failed));
    if (!source.checkpoint || now - last_checkpoint < kCheckpointSeconds) return;
    last_checkpoint = now;
    source.checkpoint();
  };
  run_in_order(source.first, source.count, source.is_large ? 1 : backend_.lanes(), check, should_stop, tick);
  if (backend_.is_lost()) {
    report_.add_note(
        "the run ended early, as a crash, hang or device fault spoils the process; to go on and shrink "
        "such failures, put the kernel in a file and use karat fuzz --backend FILE.py");
  }
}

}  // namespace karat
