#include "tools/runner/suites.h"

#include "fuzz/corpus.h"
#include "fuzz/mix.h"
#include "golden/difference.h"
#include "reference/check/judge.h"
#include "reference/ops/later_options.h"
#include "tools/runner/example_cases.h"
#include "tools/runner/own_goldens.h"

namespace karat {
namespace {

bool is_wanted(const Runner& runner, const Case& c) {
  Filter where = runner.settings().where;
  if (runner.settings().check.strict) keep_to_named_options(where, *c.op);
  return where.admits(c);
}

bool is_selected(const Runner& runner, const Ops& ops, const Case& c) {
  return std::find(ops.begin(), ops.end(), c.op) != ops.end() && is_wanted(runner, c);
}

TaskSource concatenate(const TaskSource& first, const TaskSource& second) {
  return {.count = first.count + second.count,
          .make = [=](int64_t i) { return i < first.count ? first.make(i) : second.make(i - first.count); }};
}

/// The first generated case within the memory limit. If a few are all over it, the last of those.
std::optional<Case> sample_case(const Op& op, const Filter& filter, int64_t limit_bytes) {
  constexpr uint64_t kSamples = 16;
  std::optional<Case> c = generate_case(op, filter, 0, 0);
  for (uint64_t seed = 1; seed < kSamples && c && memory_needed(*c) > static_cast<double>(limit_bytes);
       ++seed)
    c = generate_case(op, filter, seed, 0).value_or(*c);
  return c;
}

/// The domains of the op's kernels that admit any case together with --where: in one group, or in one for
/// each that differs.
std::map<std::string, std::vector<Mix::Domain>> find_domains(Runner& runner, const Op& op, bool are_apart) {
  std::map<std::string, std::vector<Mix::Domain>> domains;
  for (const KernelInfo* kernel : runner.kernels_of(op)) {
    Filter filter = runner.generation_filter(*kernel);
    const Names& untried = (runner.settings().check.strict ? filter : kernel->domain).untried();
    const Limits& limits = runner.limits_of(*kernel);
    const std::optional<Case> sample =
        op.propose_dims ? case_with_dims(op, op.propose_dims(0, 0))
                        : sample_case(op, ordinary_part(filter, limits), runner.memory_limit_bytes());
    if (!sample) {
      runner.report().add_note(fmt::format(
          "{} / {} was not fuzzed: no case fits both {} and its domain '{}'", op.name, kernel->name,
          runner.settings().own_shapes.empty() ? "--where" : "--where, --ordinary", kernel->where));
      continue;
    }
    check_memory(*sample, runner.memory_limit_bytes());
    if (!untried.empty())
      runner.report().add_note(
          fmt::format("{} / {} was not tried on {}", op.name, kernel->name, join(untried)));
    const bool is_apart = are_apart && !runner.settings().check.strict;
    domains[is_apart ? kernel->where + " " + join(kernel->never_varied) : ""].push_back(
        {std::move(filter), limits});
  }
  return domains;
}

Task over_memory_limit(const Case& c) {
  return {.problem = {c, {}, {}},
          .objection = c.op->name + ": cases over --memory-limit were left out, and count as unsupported"};
}

/// The first of `cases` whose inputs the reference takes.
Task example_task(const Runner& runner, const std::vector<Case>& cases) {
  if (memory_needed(cases[0]) > static_cast<double>(runner.memory_limit_bytes()))
    return over_memory_limit(cases[0]);
  for (const Case& c : cases) {
    Problem problem = runner.make_problem(c);
    if (!problem.refusal()) return {.problem = std::move(problem), .is_generated = true};
  }
  return {.problem = {cases[0], {}, {}},
          .objection =
              cases[0].op->name + ": cases whose values the reference does not take count as unsupported"};
}

Task fuzz_task(const Runner& runner, Mix& mix, uint64_t number, bool keeps_coverage) {
  const Steering::Generated generated = mix.generate(number);
  if (memory_needed(generated.c) > static_cast<double>(runner.memory_limit_bytes()))
    return over_memory_limit(generated.c);
  Task task = {.problem = runner.make_problem(generated.c), .is_generated = true};
  if (!keeps_coverage) return task;
  Steering& steering = mix.steering();
  task.cover = [&blank = steering.blank_coverage(), traits = steering.traits_of(generated.c),
                missed = generated.missed](Coverage& coverage, bool has_run) {
    if (coverage.traits != blank.traits) coverage = blank;
    coverage.mark(missed, Coverage::kNoCase);
    if (has_run) coverage.mark(traits, Coverage::kReached);
  };
  return task;
}

}  // namespace

Ops covered_ops(Runner& runner, const Ops& ops) {
  Ops covered;
  Names missing;
  for (const Op* op : ops) {
    if (runner.kernels_of(*op).empty()) {
      missing.push_back(op->name);
    } else {
      covered.push_back(op);
    }
  }
  if (covered.empty())
    fail("nothing ran: backend {} has no kernel for {}", runner.report().backend, join(missing));
  if (!missing.empty())
    runner.report().add_note(missing.size() > 5 ? fmt::format("no kernel for {} other ops", missing.size())
                                                : "no kernel for " + join(missing));
  return covered;
}

TaskSource stored_tasks(const Runner& runner, const std::vector<std::filesystem::path>& files,
                        const Ops& ops) {
  auto stored = std::make_shared<std::vector<std::pair<Golden, std::string>>>();
  for (const std::filesystem::path& file : files) {
    for (Golden& golden : read_goldens(file, runner.memory_limit_bytes())) {
      if (!is_selected(runner, ops, golden.c)) continue;
      const bool needs_file = golden.c.line().find(kGivenValues) != std::string::npos;
      stored->emplace_back(std::move(golden), needs_file ? shell_quote(file.string()) : "");
    }
  }
  return {.count = std::ssize(*stored), .make = [&runner, stored](int64_t i) {
            auto [golden, replay_arguments] = std::move((*stored)[i]);
            const Model& model = runner.settings().model;
            std::optional<Expected> expected;
            if (model.is_default())
              expected =
                  with_stored_results(compute_expected(golden.c, golden.inputs, model), golden.expected);
            return Task{.problem = {golden.c, model, std::move(golden.inputs), std::move(expected)},
                        .replay_arguments = replay_arguments};
          }};
}

TaskSource listed_tasks(const Runner& runner, const std::vector<Case>& cases, const Names& labels) {
  std::vector<std::pair<Case, std::string>> selected;
  for (size_t i = 0; i < cases.size(); ++i) {
    if (!is_wanted(runner, cases[i])) continue;
    check_memory(cases[i], runner.memory_limit_bytes());
    selected.emplace_back(cases[i], i < labels.size() ? labels[i] : "");
  }
  return {.count = std::ssize(selected), .make = [&runner, selected](int64_t i) {
            return Task{.problem = runner.make_problem(selected[i].first), .label = selected[i].second};
          }};
}

TaskSource golden_tasks(const Runner& runner, const std::filesystem::path& dir, const Ops& ops) {
  std::vector<std::filesystem::path> files;
  std::vector<Case> unstored;
  for (const Op* op : ops) {
    const std::filesystem::path file = golden_file(dir, *op);
    if (!op->is_own || (exists(file) && !has_goldens_of_another(dir, *op))) {
      files.push_back(file);
    } else {
      for (const std::string& line : op->golden_cases) unstored.push_back(parse_case(*op, line));
    }
  }
  return concatenate(stored_tasks(runner, files, ops), listed_tasks(runner, unstored));
}

TaskSource corpus_tasks(const Runner& runner, const std::filesystem::path& dir, const Ops& ops) {
  std::error_code ignored;
  const bool is_bundled = equivalent(dir, install_root() / "share/karat/corpus", ignored);
  Corpus corpus = read_corpus(dir, is_bundled ? Author::karat : Author::user);
  std::erase_if(corpus.cases, [&](const Case& c) { return !is_selected(runner, ops, c); });
  return concatenate(listed_tasks(runner, corpus.cases), stored_tasks(runner, corpus.saved_failures, ops));
}

TaskSource verify_tasks(const Runner& runner, const Ops& ops) {
  std::vector<Case> cases;
  for (const Op* op : ops) {
    for (const std::string& line : op->verify_cases) cases.push_back(parse_case(*op, line));
  }
  return listed_tasks(runner, cases);
}

TaskSource model_tasks(const Runner& runner, const Ops& ops) {
  std::vector<Case> cases;
  Names labels;
  for (const Op* op : ops) {
    for (const NamedCase& named : op->model_cases) {
      cases.push_back(parse_case(*op, named.line));
      labels.push_back(named.name);
    }
  }
  TaskSource source = listed_tasks(runner, cases, labels);
  source.is_large = true;
  return source;
}

TaskSource fuzz_tasks(Runner& runner, const Ops& ops, const Campaign& campaign) {
  const Hardware hardware = {.is_gpu = runner.backend().is_gpu()};
  std::vector<std::function<Task(uint64_t)>> targets;
  for (const Op* op : ops) {
    for (auto& [key, domains] : find_domains(runner, *op, campaign.is_per_domain)) {
      if (op->propose_dims) {
        auto cases = std::make_shared<ExampleCases>(*op, domains.front(), campaign.seed, campaign.shapes);
        targets.emplace_back(
            [&runner, cases](uint64_t number) { return example_task(runner, cases->generate(number)); });
      } else {
        auto mix = std::make_shared<Mix>(*op, std::move(domains), campaign.seed, hardware, campaign.shapes);
        targets.emplace_back([&runner, mix, campaign](uint64_t number) {
          return fuzz_task(runner, *mix, number, campaign.keeps_coverage);
        });
      }
    }
  }
  const int64_t turns = std::ssize(targets);
  if (turns == 0) return {};
  return {.count = campaign.cases
                       ? turns * ceil_div(*campaign.cases - campaign.shard_index, campaign.shard_count)
                       : INT64_MAX,
          .make = [targets, turns, campaign](int64_t i) {
            const int64_t number = i / turns * campaign.shard_count + campaign.shard_index;
            return targets[i % turns](number);
          }};
}

}  // namespace karat
