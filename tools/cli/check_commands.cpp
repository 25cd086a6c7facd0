// check, verify, fuzz and run.
#include "golden/store.h"
#include "golden/user_tensors.h"
#include "reference/ops/catalogue.h"
#include "tools/cli/checkpoint.h"
#include "tools/cli/commands.h"
#include "tools/cli/session.h"
#include "tools/harness/paths.h"
#include "tools/harness/python.h"
#include "tools/harness/signals.h"

namespace karat {
namespace {

constexpr int64_t kCheckCasesPerOp = 200;
constexpr int64_t kVerifyCasesPerOp = 100;
constexpr int64_t kFuzzCasesPerOp = 1000;

bool is_stored_file(const std::string& argument) {
  const std::string extension = lowercase(std::filesystem::path(argument).extension().string());
  return extension == ".h5" || extension == ".hdf5";
}

/// Everything that decides a fuzz run's cases and verdicts, apart from its shard and length.
std::string describe_campaign(const Options& options, const Runner& runner, const Ops& ops) {
  Names names;
  for (const Op* op : ops) names.push_back(op->name);
  const RunSettings& settings = runner.settings();
  std::string mix = settings.reports_limits ? " --limits report" : "";
  if (!settings.own_shapes.empty()) mix += " --ordinary " + shell_quote(settings.own_shapes);
  if (options.shapes) mix += fmt::format(" --shapes {}", *options.shapes);
  return fmt::format("{} --seed {} --op {} --kernel {} --where {}{}", settings.replay_options, options.seed,
                     join(names, ","),
                     shell_quote(options.kernels.empty() ? "*" : join(options.kernels, ",")),
                     shell_quote(join(split_words(options.where), " ")), mix);
}

std::vector<KnownFailure> read_all_known_failures(const Names& files) {
  std::vector<KnownFailure> entries;
  for (const std::string& file : files) {
    for (KnownFailure& entry : read_known_failures(file)) entries.push_back(std::move(entry));
  }
  return entries;
}

/// The user's entries, and those that come with karat for a backend that is someone else's work.
void expect_known_failures(Runner& runner, std::vector<KnownFailure> entries, const Ops& ops) {
  const std::string& backend = runner.backend().name();
  const auto bundled = install_root() / "share/karat/corpus/known" / (backend + ".txt");
  if (backend.find('/') == std::string::npos && exists(bundled)) {
    for (KnownFailure& entry : read_known_failures(bundled, Author::karat))
      entries.push_back(std::move(entry));
  }
  runner.expect(std::move(entries), ops);
}

TaskSource task_from_files(const Options& options, const Runner& runner, BoundCase bound) {
  std::string arguments = shell_quote(bound.c.line());
  for (const std::string& input : options.inputs) arguments += " --inputs " + shell_quote(input);
  auto task = std::make_shared<Task>(Task{
      .problem = {bound.c, runner.settings().model, std::move(bound.inputs)}, .replay_arguments = arguments});
  return {.count = 1, .make = [task](int64_t) { return std::move(*task); }};
}

ExitStatus run_campaign(const Options& options, bool is_check) {
  if (options.resume && options.out.empty()) fail("--resume needs the --out folder of the run to continue");
  const RunSettings settings = run_settings(options);
  std::optional<Checkpoint> checkpoint;
  if (!options.out.empty()) checkpoint.emplace(options);
  std::vector<KnownFailure> known = read_all_known_failures(options.known_failures);
  Backend backend(backend_options(options));
  Runner runner(backend, with_replay_options(settings, options, backend));
  // Nobody expects a file of their own kernels to have one for every op.
  Ops wanted = options.ops;
  if (is_check && options.op_globs.empty())
    std::erase_if(wanted, [&](const Op* op) { return runner.kernels_of(*op).empty(); });
  const Ops ops = covered_ops(runner, wanted);

  TaskSource source =
      fuzz_tasks(runner, ops,
                 {.seed = options.seed,
                  .cases = options.seconds ? options.cases : options.cases.value_or(kFuzzCasesPerOp),
                  .shard_index = options.shard_index,
                  .shard_count = options.shard_count,
                  .shapes = options.shapes,
                  .is_per_domain = is_check,
                  .keeps_coverage = !is_check});
  source.seconds = options.seconds.value_or(kInfinity);
  Report& report = runner.report();
  report.campaign = (is_check ? "check " : "") + describe_campaign(options, runner, ops);
  report.shard_index = options.shard_index;
  report.shard_count = options.shard_count;
  if (checkpoint) checkpoint->keep(runner, source);
  enlist_ops(runner, options, wanted);  // after a resumed report has replaced the new one

  expect_known_failures(runner, std::move(known), ops);
  report.complete = false;
  runner.run(source);
  report.complete = !was_interrupted() && !backend.is_lost() && report.error.empty();
  if (checkpoint) checkpoint->finish(report);
  return finish(options, report);
}

}  // namespace

ExitStatus verify_command(const Options& options) {
  RunSettings settings = run_settings(options);
  settings.verbose = options.suite == "models";
  std::vector<KnownFailure> known = read_all_known_failures(options.known_failures);
  Backend backend(backend_options(options, options.suite == "models" ? 1 : 0));
  Runner runner(backend, with_replay_options(settings, options, backend));
  const Ops ops = enlist_ops(runner, options, options.ops);
  const auto includes = [&](const char* suite) {
    return options.suite == suite || options.suite == "default";
  };

  std::vector<TaskSource> sources;
  if (includes("goldens")) {
    sources.push_back(golden_tasks(runner, options.golden_dir, ops));
    sources.push_back(verify_tasks(runner, ops));
  }
  if (includes("corpus")) sources.push_back(corpus_tasks(runner, options.corpus_dir, ops));
  if (includes("fuzz"))
    sources.push_back(fuzz_tasks(runner, ops,
                                 {.seed = options.seed,
                                  .cases = options.cases.value_or(kVerifyCasesPerOp),
                                  .shapes = options.shapes}));
  if (options.suite == "models") sources.push_back(model_tasks(runner, ops));

  expect_known_failures(runner, std::move(known), ops);
  for (const TaskSource& source : sources) runner.run(source);
  return finish(options, runner.report());
}

ExitStatus fuzz_command(const Options& options) { return run_campaign(options, /*is_check=*/false); }

ExitStatus check_command(const Options& options) {
  Options filled = options;
  if (!options.finds_allowances) filled.finds_allowances = !options.strict;
  if (options.limits.empty()) filled.limits = "report";
  if (options.stream.empty()) filled.stream = "either";
  if (!options.cases && !options.seconds) filled.cases = kCheckCasesPerOp;
  // Only a Python function may compile for each shape.
  if (!options.shapes && (is_python_backend(options.backend) || python_host().is_worker()))
    filled.shapes = kMostShapes;
  return run_campaign(filled, /*is_check=*/true);
}

ExitStatus run_command(const Options& options) {
  // A case line may arrive as one argument or, unquoted, as several.
  const std::string line = join(options.arguments, " ");
  const bool is_stored = std::all_of(options.arguments.begin(), options.arguments.end(), is_stored_file);
  if (is_stored && !options.inputs.empty())
    fail("--inputs goes with a case line, but {} holds its own inputs", line);
  std::optional<BoundCase> bound;
  if (!is_stored) {
    bound = options.inputs.empty()
                ? BoundCase{.c = parse_case(line)}
                : bind_files(parse_partial_case(line), options.inputs, {}, options.memory_limit_bytes);
    check_memory(bound->c, options.memory_limit_bytes);
  }

  RunSettings settings = run_settings(options);
  settings.verbose = true;
  settings.where = Filter::parse("options=all");
  Backend backend(backend_options(options, 1));
  Runner runner(backend, with_replay_options(settings, options, backend));
  if (!bound) {
    runner.run(stored_tasks(runner, {options.arguments.begin(), options.arguments.end()}, options.ops));
    for (const auto& entry : runner.report().ops)
      require_one_of(runner, entry.first, {&find_op(entry.first)});
    return finish(options, runner.report());
  }
  enlist_ops(runner, options, {bound->c.op});
  for (const std::string& note : bound->notes) runner.report().add_note(note);
  runner.progress().print(bound->c.line() + "\n");
  runner.run(options.inputs.empty() ? listed_tasks(runner, {bound->c})
                                    : task_from_files(options, runner, *bound));
  return finish(options, runner.report());
}

}  // namespace karat
