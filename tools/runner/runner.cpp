#include "tools/runner/runner.h"

#include "reference/ops/later_options.h"
#include "tools/harness/signals.h"
#include "tools/runner/groups.h"
#include "tools/runner/ordered_pool.h"
#include "tools/runner/python_ops.h"

namespace karat {
namespace {

constexpr double kCheckpointSeconds = 2;

std::string describe_pass_or_skip(const Task& task, const KernelResult& result) {
  const Verdict& verdict = result.verdict;
  const std::string label = task.label.empty() ? "" : task.label + ": ";
  if (!verdict.passed())
    return fmt::format("SKIP  {} / {}   {}unsupported: {}\n", result.kernel->op->name, result.kernel->name,
                       label, verdict.message);
  Names lines = {fmt::format("PASS  {} / {}   {}{} of {} elements compared{}, {:.2f} of the bound used",
                             result.kernel->op->name, result.kernel->name, label, verdict.compared,
                             verdict.elements, verdict.sampled ? " (sampled)" : "", verdict.bound_use)};
  for (const OutputSummary& output : verdict.outputs) lines.push_back(describe_output(output));
  for (const std::string& line : split(verdict.message, "\n")) lines.push_back(line);
  return join(lines, "\n      ") + "\n";
}

/// Folds the kernels' verdicts into the case's.
template <class Results, class VerdictOf>
Verdict combine(const Results& results, const VerdictOf& verdict_of) {
  Verdict combined = Verdict::unsupported("");
  for (const auto& result : results) {
    const Verdict& verdict = std::invoke(verdict_of, result);
    if (verdict.failed()) return verdict;
    if (!verdict.passed()) continue;
    const Verdict before = std::exchange(combined, verdict);
    combined.bound_use = std::max(before.bound_use, verdict.bound_use);
    combined.noise_use = std::max(before.noise_use, verdict.noise_use);
    combined.outputs.insert(combined.outputs.end(), before.outputs.begin(), before.outputs.end());
  }
  return combined;
}

}  // namespace

Runner::Runner(Backend& backend, RunSettings settings)
    : backend_(backend),
      settings_(std::move(settings)),
      choice_(backend, settings_.kernels),
      report_{.backend = backend.name(),
              .device = backend.device_name(),
              .versions = backend.versions(),
              .allowances = settings_.model.allowances.names(),
              .tolerance_overrides = settings_.model.tolerances.overrides()} {
  report_.add_note(backend.note());
}

std::vector<const KernelInfo*> Runner::kernels_of(const Op& op) const {
  std::vector<const KernelInfo*> selected;
  for (const KernelInfo& kernel : backend_.kernels()) {
    if (kernel.op == &op && choice_.has(kernel)) selected.push_back(&kernel);
  }
  return selected;
}

void Runner::enlist(const std::vector<const Op*>& ops) {
  for (const auto& [word, kernels] : choice_.by_word()) {
    Names& titles = report_.required["--kernel " + shell_quote(word)] = {};
    for (const KernelInfo* kernel : kernels) {
      if (std::find(ops.begin(), ops.end(), kernel->op) != ops.end())
        titles.push_back(kernel_title(kernel->op->name, kernel->name));
    }
  }
  for (const Op* op : ops) {
    for (const KernelInfo* kernel : kernels_of(*op)) {
      report_.ops[op->name].kernels.try_emplace(kernel->name);
      const std::string title = kernel_title(op->name, kernel->name);
      if (settings_.check.strict) report_.required[title] = {title};
    }
  }
}

Filter Runner::generation_filter(const KernelInfo& kernel) const {
  if (!settings_.check.strict) return settings_.where & kernel.domain;
  Filter domain = settings_.where;
  keep_to_named_options(domain, *kernel.op);
  return domain;
}

Problem Runner::make_problem(const Case& c) const {
  check_memory(c, backend_.memory_limit_bytes());
  return {c, settings_.model};
}

void Runner::expect(std::vector<KnownFailure> entries, const std::vector<const Op*>& ops) {
  for (auto& [text, tally] : report_.known_failures) tally.is_stale = false;  // of a run that is resumed
  for (KnownFailure& entry : entries) {
    if (was_interrupted()) return;
    entry.kernels = kernel_globs(backend_, join(entry.kernels, ","), ", ");
    std::vector<const KernelInfo*> kernels = kernels_of(*entry.example.op);
    std::erase_if(kernels, [&](const KernelInfo* kernel) { return !entry.may_name(*kernel); });
    if (kernels.empty() || std::find(ops.begin(), ops.end(), entry.example.op) == ops.end() ||
        !entry.is_for_device(backend_.device_name()))
      continue;
    Problem problem = make_problem(entry.example);
    const std::vector<KernelResult> results = check_kernels(problem, kernels);
    for (const KernelResult& result : results) {
      if (result.verdict.failed() && entry.may_name(result.verdict.kind))
        entry.observed.emplace(result.kernel, result.verdict.kind);
    }
    const Verdict verdict = combine(results, &KernelResult::verdict);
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

std::vector<KernelResult> Runner::check_task(Task& task) {
  const std::vector<const KernelInfo*> kernels = kernels_of(*task.problem.c().op);
  if (task.objection.empty()) return check_kernels(task.problem, kernels);
  std::vector<KernelResult> results;
  results.reserve(kernels.size());
  for (const KernelInfo* kernel : kernels)
    results.push_back({.kernel = kernel, .verdict = Verdict::unsupported(task.objection)});
  return results;
}

Runner::Outcome Runner::examine(Task& task, std::vector<KernelResult> results) {
  Outcome outcome = {.c = task.problem.c(),
                     .replay_arguments = task.replay_arguments,
                     .cover = std::move(task.cover),
                     .note = task.objection};
  for (KernelResult& result : results) {
    Finding& finding = outcome.findings.emplace_back(std::move(result));
    const auto find_entry = [&](const Case& c) {
      const auto entry = std::find_if(known_.begin(), known_.end(), [&](const KnownFailure& each) {
        return finding.result.verdict.failed() && each.covers(c, finding.result);
      });
      return entry == known_.end() ? nullptr : &*entry;
    };
    finding.known = find_entry(outcome.c);
    if (finding.known == nullptr) place_among_limits(task, finding);
    if (finding.retried) finding.known = find_entry(finding.retried->problem.c());
    if (finding.has_failed()) {
      failed_cases_ += std::exchange(outcome.has_failed, true) ? 0 : 1;
    } else {
      finding.result.outputs.clear();
    }
  }
  return outcome;
}

void Runner::note_gaps(const KernelResult& result) {
  const KernelInfo& kernel = *result.kernel;
  const auto add = [&](const char* what, const Names& names) {
    if (!names.empty())
      report_.add_note(fmt::format("{} / {}: {}: {}", kernel.op->name, kernel.name, what, join(names)));
  };
  const Names never_varied = settings_.check.strict ? Names{} : kernel.never_varied;
  report_.ops[kernel.op->name].kernels[kernel.name].add_gaps(never_varied, result.omitted);
  add("attributes never varied", never_varied);
  if (result.verdict.message.starts_with(kTooLittleMemory)) {
    const std::string title = kernel_title(kernel.op->name, kernel.name);
    report_.add_note(title + ": cases that the device had too little memory for count as unsupported");
    report_.required[title] = {title};
  }
  if (result.verdict.message.starts_with(kNotExamined))
    report_.add_note(result.verdict.message.substr(0, result.verdict.message.find('\n')));
  if (!result.verdict.failed() && result.verdict.message.starts_with("torch.compile") &&
      !kernel.op->propose_dims)
    add("cases count as unsupported", {result.verdict.message});
  add("outputs never returned, and so not checked", result.omitted);
  if (kernel.op->propose_dims) {
    for (const std::string& line : split(kernel.op->summary, "\n"))
      report_.add_note(kernel.op->name + ": " + line);
  } else if (kernel.op->has_estimated_bound) {
    report_.add_note(kernel.op->name +
                     ": the bound is estimated, by rerunning the reference with rounding errors");
  }
}

void Runner::count(const Outcome& outcome) {
  const std::string& op = outcome.c.op->name;
  OpTally& tally = report_.ops[op];
  const Verdict verdict =
      combine(outcome.findings, [](const Finding& each) -> auto& { return each.result.verdict; });
  const bool is_known = std::ranges::any_of(outcome.findings, &Finding::known);
  tally.add(verdict, outcome.has_failed ? Excuse::none : is_known ? Excuse::known : Excuse::limit);
  report_.add_note(outcome.note);
  if (outcome.cover) outcome.cover(tally.coverage, verdict.passed() || verdict.failed());
  for (const Finding& finding : outcome.findings) {
    const KernelResult& result = finding.result;
    KernelTally& counts = tally.kernels[result.kernel->name];
    counts.count(result.verdict, main_dtype(outcome.c), finding.excuse());
    count_limits(outcome, finding, counts);
    counts.uses_default_stream = counts.uses_default_stream || result.uses_default_stream;
    for (const Configuration& configuration : result.configurations) {
      Sweep& sweep = counts.sweeps[configuration.autotuner];
      sweep.count = configuration.count;
      sweep.tried.insert(configuration.number);
    }
    if (finding.known != nullptr) ++report_.known_failures[finding.known->text].covered;
    note_gaps(result);
    if (outcome.c.op->propose_dims && outcome.note.empty())
      example_results_[result.kernel].push_back({outcome.c, result.verdict, !finding.limits.empty()});
    for (const std::string& allowance : result.allowances.names())
      report_.add_note(fmt::format("{} / {} declares the allowance {}", op, result.kernel->name, allowance));
  }
}

void Runner::describe(Task& task, Outcome& outcome) {
  for (Finding& finding : outcome.findings) {
    if (finding.has_failed()) {
      add_failure(finding.retried ? *finding.retried : task, std::move(finding.result));
    } else if (settings_.verbose && !finding.result.verdict.failed()) {
      progress_.print(describe_pass_or_skip(task, finding.result));
    }
  }
}

void Runner::record(Task& task, std::vector<KernelResult> results) {
  Outcome outcome = examine(task, std::move(results));
  count(outcome);
  describe(task, outcome);
}

void Runner::run(const TaskSource& source) {
  if (!report_.error.empty()) return;
  try {
    for (Failure& failure : report_.failures) {
      if (failure.is_unfinished) finish_shrinking(failure);
    }
    run_cases(source);
    conclude_examples();
  } catch (const std::bad_alloc&) {
    report_.error = kOutOfHostMemory;
  } catch (const std::exception& error) {
    report_.error = error.what();
  }
}

void Runner::run_cases(const TaskSource& source) {
  const double started = progress_.seconds();
  const double seconds_before = report_.seconds;
  double last_checkpoint = started;
  report_.cases_done = source.first;

  const auto check = [&](int64_t i) -> Completion {
    auto task = std::make_shared<Task>(source.make(i));
    auto outcome = std::make_shared<Outcome>(examine(*task, check_task(*task)));
    if (!outcome->has_failed && !settings_.verbose) task.reset();
    const auto complete = [this, task, outcome] {
      if (has_unfinished_failure_) return;
      count(*outcome);
      ++report_.cases_done;
      if (task) describe(*task, *outcome);
    };
    return {complete, task != nullptr};
  };
  const auto should_stop = [&] {
    return was_interrupted() || backend_.is_lost() || failed_cases_ >= settings_.max_failures ||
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
  // An example runs before the cases that are derived from it.
  const bool has_example = std::ranges::any_of(backend_.kernels(), [](const KernelInfo& kernel) {
    return static_cast<bool>(kernel.op->propose_dims);
  });
  const int64_t shared_from = std::max<int64_t>(source.first, has_example && source.count > 0 ? 1 : 0);
  if (source.first < shared_from) run_in_order(source.first, shared_from, 1, check, should_stop, tick);
  run_in_order(shared_from, source.count, source.is_large ? 1 : backend_.lanes(), check, should_stop, tick);
  if (backend_.is_lost()) {
    report_.complete = false;
    report_.add_note(fmt::format(
        "the run ended early, as a crash, hang or device fault spoils the process; to go on and shrink "
        "such failures, put the kernel in a file and use {}",
        has_example ? "karat.declare_check and karat check FILE.py" : "karat fuzz --backend FILE.py"));
  }
}

}  // namespace karat
