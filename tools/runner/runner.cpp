#include "tools/runner/runner.h"

#include <fnmatch.h>

#include <csignal>

#include "fuzz/shrink.h"
#include "golden/store.h"
#include "reference/check/diagnose.h"
#include "reference/check/judge.h"
#include "tools/report/heat_map.h"
#include "tools/runner/groups.h"
#include "tools/runner/ordered_pool.h"
#include "tools/runner/python_ops.h"

namespace karat {
namespace {

/// Of a kernel's duplicate failures of one kind, this many are listed in the report and the rest only
/// counted.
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

void add_heat_map(Failure& failure, Problem& problem, const KernelResult& result) {
  if (result.outputs.empty()) return;
  const Model model = problem.model(result.allowances);
  const Expected& expected = problem.expected(model, result.kernel->ignored_inputs);
  if (auto map = make_heat_map(problem.c(), expected, result.outputs, model))
    failure.heat_maps.push_back(std::move(*map));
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

void Runner::expect(std::vector<KnownFailure> entries, const std::vector<const Op*>& ops) {
  for (auto& [text, tally] : report_.known_failures) tally.is_stale = false;  // of a run that is resumed
  for (KnownFailure& entry : entries) {
    std::vector<const KernelInfo*> kernels = kernels_of(*entry.example.op);
    std::erase_if(kernels, [&](const KernelInfo* kernel) { return !entry.may_name(*kernel); });
    if (kernels.empty() || std::find(ops.begin(), ops.end(), entry.example.op) == ops.end() ||
        !entry.is_for_device(backend_.device_name()))
      continue;
    Problem problem = make_problem(entry.example);
    const std::vector<KernelResult> results = check_problem(backend_, problem, kernels, settings_.check);
    for (const KernelResult& result : results) {
      if (result.verdict.failed() && entry.may_name(result.verdict.kind))
        entry.observed.emplace(result.kernel, result.verdict.kind);
    }
    const Verdict verdict = combine(results);
    KnownTally& tally = report_.known_failures[entry.text];
    tally.place = entry.place;
    tally.is_stale = verdict.passed() && !entry.may_pass;
    if (entry.observed.empty() && !tally.is_stale) {
      report_.add_note(fmt::format("{}: the case of this known failure {}", entry.place,
                                   verdict.passed()   ? "passed"
                                   : verdict.failed() ? "fails with another kind, " + name_of(verdict.kind)
                                                      : "is unsupported"));
    }
    known_.push_back(std::move(entry));
  }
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

void Runner::fill_in(Failure& failure, const Task& task, const Case& c, const Verdict& verdict) const {
  failure.case_line = c.line();
  failure.message = task.label.empty() ? verdict.message : task.label + ": " + verdict.message;
  failure.replay =
      fmt::format("karat run {} {}", settings_.replay_options,
                  task.replay_arguments.empty() ? shell_quote(failure.case_line) : task.replay_arguments);
}

void Runner::explain(Task& task, KernelResult result, bool can_shrink, Failure& failure) {
  const Case& found = task.problem.c();
  const Names as_found = diagnose(task.problem, result);
  add_heat_map(failure, task.problem, result);
  std::optional<Problem> smaller;
  if (can_shrink) {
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
  }
  if (smaller) {
    failure.shrunk_from = found.line();
    add_heat_map(failure, *smaller, result);
  }

  const Problem& problem = smaller ? *smaller : task.problem;
  for (const std::string& line : smaller ? merge_diagnoses(diagnose(problem, result), as_found) : as_found)
    result.verdict.message += "\n" + line;
  fill_in(failure, task, problem.c(), result.verdict);
  if (!settings_.out_dir.empty()) failure.saved_as = save(problem, result);
}

void Runner::add_failure(Task& task, KernelResult result) {
  const Case& c = task.problem.c();
  std::vector<Failure>& listed = report_.failures;
  Failure failure = {.op = c.op->name,
                     .kernel = result.kernel->name,
                     .kind = name_of(result.verdict.kind),
                     .dtype = main_dtype(c)};
  const bool can_shrink = task.is_generated && !result.verdict.noise_only && !was_interrupted();
  if (Failure* group = settings_.verbose ? nullptr : find_group(listed, failure, c, can_shrink)) {
    ++group->duplicates;
    const auto is_alike = [&](const Failure& other) { return other.is_of_same_kind(failure); };
    if (std::count_if(listed.begin(), listed.end(), is_alike) >= kListedPerKind) return;
    failure.duplicate_of = group->case_line;
    fill_in(failure, task, c, result.verdict);
  } else {
    explain(task, std::move(result), can_shrink, failure);
    progress_.print(format_failure(failure));
    has_new_group_ = true;
  }
  listed.push_back(std::move(failure));
}

std::vector<KernelResult> Runner::check_task(Task& task) {
  const std::vector<const KernelInfo*> kernels = kernels_of(*task.problem.c().op);
  if (task.objection.empty()) return check_problem(backend_, task.problem, kernels, settings_.check);
  std::vector<KernelResult> results;
  results.reserve(kernels.size());
  for (const KernelInfo* kernel : kernels)
    results.push_back({.kernel = kernel, .verdict = Verdict::unsupported(task.objection)});
  return results;
}

Runner::Outcome Runner::examine(Task& task, std::vector<KernelResult> results) {
  const Case& c = task.problem.c();
  Outcome outcome = {
      .op = c.op->name, .dtype = main_dtype(c), .cover = std::move(task.cover), .note = task.objection};
  for (KernelResult& result : results) {
    const auto entry = std::find_if(known_.begin(), known_.end(), [&](const KnownFailure& each) {
      return result.verdict.failed() && each.covers(c, result);
    });
    outcome.known.push_back(entry == known_.end() ? nullptr : &*entry);
    if (entry != known_.end()) {
      result.outputs.clear();
    } else if (result.verdict.failed()) {
      has_failed_ = outcome.has_failed = true;
    }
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

void Runner::count(const Outcome& outcome) {
  OpTally& tally = report_.ops[outcome.op];
  const Verdict verdict = combine(outcome.results);
  tally.add(verdict, verdict.failed() && !outcome.has_failed);
  report_.add_note(outcome.note);
  if (outcome.cover) outcome.cover(tally.coverage, verdict.passed() || verdict.failed());
  for (size_t i = 0; i < outcome.results.size(); ++i) {
    const KernelResult& result = outcome.results[i];
    const KnownFailure* known = outcome.known[i];
    KernelTally& counts = tally.kernels[result.kernel->name];
    counts.add(result.verdict, known != nullptr);
    counts.dtypes[outcome.dtype].add(result.verdict, known != nullptr);
    if (known != nullptr) ++report_.known_failures[known->text].covered;
    note_gaps(result);
    for (const std::string& allowance : result.allowances.names()) {
      report_.add_note(
          fmt::format("{} / {} declares the allowance {}", outcome.op, result.kernel->name, allowance));
    }
  }
}

void Runner::describe(Task& task, Outcome& outcome) {
  for (size_t i = 0; i < outcome.results.size(); ++i) {
    KernelResult& result = outcome.results[i];
    if (!result.verdict.failed()) {
      if (settings_.verbose) progress_.print(describe_pass_or_skip(task, result));
    } else if (outcome.known[i] == nullptr) {
      add_failure(task, std::move(result));
    }
  }
}

void Runner::record(Task& task, std::vector<KernelResult> results) {
  Outcome outcome = examine(task, std::move(results));
  count(outcome);
  describe(task, outcome);
}

void Runner::run(const TaskSource& source) {
  const double started = progress_.seconds();
  const double seconds_before = report_.seconds;
  double last_checkpoint = started;
  report_.cases_done = source.first;

  const auto check = [&](int64_t i) -> Completion {
    auto task = std::make_shared<Task>(source.make(i));
    auto outcome = std::make_shared<Outcome>(examine(*task, check_task(*task)));
    if (!outcome->has_failed && !settings_.verbose) task.reset();
    const auto complete = [this, task, outcome] {
      count(*outcome);
      if (task) describe(*task, *outcome);
      ++report_.cases_done;
    };
    return {complete, task != nullptr};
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
    const bool is_due = std::exchange(has_new_group_, false) || now - last_checkpoint >= kCheckpointSeconds;
    if (!source.checkpoint || !is_due) return;
    last_checkpoint = now;
    source.checkpoint();
  };
  run_in_order(source.first, source.count, source.is_large ? 1 : backend_.lanes(), check, should_stop, tick);
  if (backend_.is_lost()) {
    report_.complete = false;
    report_.add_note(
        "the run ended early, as a crash, hang or device fault spoils the process; to go on and shrink "
        "such failures, put the kernel in a file and use karat fuzz --backend FILE.py");
  }
}

}  // namespace karat
