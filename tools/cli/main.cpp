// Parses the command line into Options and calls one command.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstring>

#include "karat_version.h"
#include "reference/ops/catalogue.h"
#include "tools/cli/commands.h"
#include "tools/cli/own_ops.h"
#include "tools/cli/quantities.h"
#include "tools/cli/report_files.h"
#include "tools/cli/session.h"
#include "tools/harness/paths.h"
#include "tools/harness/python.h"
#include "tools/harness/sanitizer.h"
#include "tools/harness/signals.h"
#include "tools/harness/worker_process.h"
#include "tools/runner/python_ops.h"

namespace karat {
namespace {

/// Products of more multiply-adds than this are checked on a sample: about a second of reference on one core.
constexpr double kSamplingThreshold = 0x1p33;

/// Tasks are Python through and through, so `karat check --task` continues there, with all its arguments.
void hand_over_if_task(Names words) {
  const auto is_about_tasks = [](const std::string& word) { return word.starts_with("--task"); };
  if (words.empty() || words.front() != "check" || std::ranges::none_of(words, is_about_tasks)) return;
  words.front() = "tasks";
  Names command = python_command(words);
  std::vector<char*> pointers;
  for (std::string& word : command) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  execvp(pointers.front(), pointers.data());
  fail("cannot run {}: {}; KARAT_PYTHON names the interpreter", command.front(), std::strerror(errno));
}

/// The GPU that ctest has given to a test with the resource group `gpus:1`, as "id:3,slots:1".
std::string device_from_ctest() {
  const char* allocation = std::getenv("CTEST_RESOURCE_GROUP_0_GPUS");
  const Names words = split(allocation != nullptr ? allocation : "", ":,");
  return words.size() > 1 ? words[1] : "";
}

/// A Python backend may declare ops too, unless --strict says that it is not trusted.
void load_all_own_ops(const Options& options) {
  Names python_files;
  for (const std::string& file : options.own_ops) {
    if (file.ends_with(".py")) {
      python_files.push_back(file);
    } else {
      load_own_ops(file);
    }
  }
  if (options.backend.ends_with(".py") && !options.strict) python_files.push_back(options.backend);
  register_python_ops(python_files, options.device);
}

class CommandLine {
 public:
  CommandLine() {
    options_.model.sampling_threshold = kSamplingThreshold;
    options_.golden_dir = install_root() / "share/karat/goldens";
    options_.corpus_dir = install_root() / "share/karat/corpus";
    app_.set_version_flag("--version", "karat " KARAT_VERSION);
    app_.footer(
        "Exit status: 0 all passed, 1 a check failed, 2 bad input or not all was checked, 77 no GPU.");
    declare_checks();
    declare_mutate();
    declare_file_commands();
    declare_information();
  }

  int run(int argc, char** argv) {
    try {
      reject_unknown_command(Names(argv + 1, argv + argc));
      app_.require_subcommand(1)->parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kAllPassed : kBadUsage;
    }
    options_.device = parse_device(options_.device.empty() ? device_from_ctest() : options_.device);
    check_report_files(options_);
    const CLI::App& chosen = *app_.get_subcommands().front();
    // What writes reports outlives a closed pipe, and what runs kernels outlives Ctrl-C.
    if (chosen.get_option_no_throw("--json") != nullptr) std::signal(SIGPIPE, SIG_IGN);
    if (chosen.get_option_no_throw("--kernel") != nullptr) stop_on_signals();
    try {
      load_all_own_ops(options_);
      options_.ops = select_ops(options_.op_globs);
      return chosen_(options_);
    } catch (const Interrupted&) {
      Report nothing = {.backend = options_.backend};
      return finish(options_, nothing);
    }
  }

 private:
  using Command = ExitStatus (*)(const Options&);
  using Handler = std::function<void(const std::string&)>;

  void reject_unknown_command(const Names& arguments) {
    Names names;
    for (const CLI::App* each : app_.get_subcommands([](const CLI::App*) { return true; }))
      names.push_back(each->get_name());
    if (arguments.empty()) fail("no command was given\n\n{}", app_.help());
    if (!arguments[0].starts_with('-') && !contains(names, arguments[0]))
      fail("unknown command '{}'; {}", arguments[0], suggest(arguments[0], names));
  }

  CLI::App* command(CLI::App& parent, const char* name, const char* help, Command function) {
    CLI::App* app = parent.add_subcommand(name, help)->callback([this, function] { chosen_ = function; });
    option(app, "--own-ops", "FILE", "A library or Python file that declares ops of your own",
           append_to(options_.own_ops));
    return app;
  }

  /// An option with one value, which may be repeated.
  static void option(CLI::App* app, const char* name, const char* type, const char* help,
                     const Handler& handle) {
    const auto handle_each = [handle](const Names& values) {
      std::for_each(values.begin(), values.end(), handle);
    };
    app->add_option_function<Names>(name, handle_each, help)->type_name(type)->allow_extra_args(false);
  }
  template <class Target>
  static void store(CLI::App* app, const char* name, const char* type, const char* help, Target& target) {
    option(app, name, type, help, [&target](const std::string& text) { target = text; });
  }
  static Handler append_to(Names& list, const char* separators = "") {
    return [&list, separators](const std::string& text) {
      for (const std::string& piece : split(text, separators)) list.push_back(piece);
    };
  }

  void add_arguments(CLI::App* app, const char* name, const char* help, bool required) {
    app->add_option(name, options_.arguments, help)->required(required);
  }
  void add_op(CLI::App* app) {
    option(app, "--op", "GLOB", "Only these ops, such as gemm or 'soft*,add'",
           append_to(options_.op_globs, ","));
  }
  void add_dir(CLI::App* app) { store(app, "--dir", "DIR", "The folder of goldens", options_.golden_dir); }
  void add_inputs(CLI::App* app) {
    option(app, "--inputs", "FILE",
           "Your tensors: .h5, .npz, .safetensors, NAME=FILE.npy, NAME=FILE.bin or NAME=FILE:TENSOR",
           append_to(options_.inputs));
  }

  void add_memory_limit(CLI::App* app) {
    option(app, "--memory-limit", "SIZE", "Refuse a case that needs more memory (default 16GiB)",
           [this](const std::string& text) {
             options_.memory_limit_bytes = parse_bytes("--memory-limit", text);
           });
  }

  void add_model(CLI::App* app) {
    Model& model = options_.model;
    option(app, "--allow", "NAMES", "Allowances, which `karat tolerances` lists; auto finds them; or none",
           [this, &model](std::string names) {
             options_.finds_allowances = take_auto(names) || options_.finds_allowances.value_or(false);
             if (names != "none") model.allowances = model.allowances | Allowances::parse(names);
           });
    option(app, "--tolerance", "ROW", "Override a dtype's row, such as bf16:atol=1e-2,rtol=1e-2",
           [&model](const std::string& text) { model.tolerances.override_row(text); });
  }

  void add_reports(CLI::App* app) {
    store(app, "--json", "FILE", "Write a JSON report", options_.json);
    store(app, "--junit", "FILE", "Write a JUnit report", options_.junit);
    store(app, "--html", "FILE", "Write an HTML report", options_.html);
  }

  void add_backend(CLI::App* app) {
    store(app, "--backend", "B",
          "cuda, emulator, vendor, torch, deepgemm, liger, flashinfer, fla, LIB.so or FILE.py (default: cuda "
          "with a GPU, else emulator)",
          options_.backend);
    store(app, "--device", "N|cpu", "Which GPU, such as 0 or cuda:0", options_.device);
  }

  void add_kernel_choice(CLI::App* app) {
    add_op(app);
    add_backend(app);
    option(app, "--kernel", "GLOB", "Only the kernels of these names", append_to(options_.kernels));
    add_model(app);
    option(app, "--timeout", "S", "Seconds without progress that count as a hang (default 30)",
           [this](const std::string& text) { options_.timeout_seconds = parse_seconds("--timeout", text); });
    add_memory_limit(app);
  }

  CLI::App* kernel_command(const char* name, const char* help, Command function) {
    CLI::App* app = command(app_, name, help, function);
    add_kernel_choice(app);
    option(app, "--sanitize", "TOOLS",
           "On a GPU, also run under memcheck, racecheck, synccheck, initcheck or all",
           [this](const std::string& text) { options_.sanitizers = parse_sanitizer_tools(text); });
    app->add_flag("--strict", options_.strict,
                  "Only you set the domain and the allowances; declining a case fails");
    app->add_flag_callback("--fail-fast", [this] { options_.max_failures = 1; }, "Stop at the first failure");
    app->add_option("--max-failures", options_.max_failures, "Stop once so many cases have failed")
        ->check(CLI::PositiveNumber);
    store(app, "--out", "DIR", "Save failures here", options_.out);
    add_reports(app);
    return app;
  }

  void add_where(CLI::App* app) {
    option(app, "--where", "FILTER", "Only such cases: 'dtype=f16,bf16 k%128=0 strides=dense'",
           [this](const std::string& text) { options_.where += text + " "; });
  }

  void add_stream(CLI::App* app) {
    app->add_option("--stream", options_.stream, "The stream that kernels may launch on")
        ->check(CLI::IsMember({"given", "default", "either"}));
  }

  void add_seed(CLI::App* app) {
    option(app, "--seed", "N", "Chooses the cases (default 0)",
           [this](const std::string& text) { options_.seed = parse_count("--seed", text, 0, INT64_MAX); });
  }

  void add_jobs(CLI::App* app) {
    option(app, "--jobs", "N", "Cases in flight (default: one per core)", [this](const std::string& text) {
      options_.jobs = static_cast<int>(parse_count("--jobs", text, 1, 256));
    });
  }

  void add_generation(CLI::App* app) {
    add_where(app);
    option(app, "--cases", "N", "Fuzz cases per op", [this](const std::string& text) {
      options_.cases = parse_count("--cases", text, 0, int64_t{1} << 48);
    });
    add_seed(app);
    app->add_option(
           "--limits", options_.limits,
           "Whether extreme values, empty sequences and the like fail the run, or are reported apart")
        ->check(CLI::IsMember({"report", "fail"}));
    option(app, "--ordinary", "FILTER", "Cases outside it are at a limit too: 'm=64 k=4096', or example",
           [this](const std::string& text) { options_.ordinary += text + " "; });
    option(
        app, "--shapes", "N",
        "At most N shapes, with several value sets each; autotuners are swept, not timed",
        [this](const std::string& text) { options_.shapes = parse_count("--shapes", text, 1, kMostShapes); });
    add_stream(app);
    option(app, "--known-failures", "FILE", "Failures that do not fail the run, until they stop failing",
           append_to(options_.known_failures));
    add_jobs(app);
  }

  void parse_shard(const std::string& text) {
    const Names parts = split(text, "/");
    if (parts.size() != 2) fail("--shard must be I/N, such as 0/4, got '{}'", text);
    options_.shard_count = parse_count("the N of --shard I/N", parts[1], 1, 1 << 20);
    options_.shard_index = parse_count("the I of --shard I/N", parts[0], 0, options_.shard_count - 1);
  }

  void add_campaign(CLI::App* app) {
    add_generation(app);
    option(app, "--time", "T", "Run this long, such as 10m",
           [this](const std::string& text) { options_.seconds = parse_seconds("--time", text); });
    option(app, "--shard", "I/N", "Run part I of N, counted from 0",
           [this](const std::string& text) { parse_shard(text); });
    app->add_flag("--resume", options_.resume, "Continue the run in --out");
  }

  void declare_checks() {
    CLI::App* check = kernel_command("check", "Check your kernels; start here", check_command);
    add_campaign(check);
    check->add_option("FILE", options_.backend, "The same as --backend FILE")->excludes("--backend");
    check->footer(
        "It is fuzz with other defaults: --cases 200 per kernel, --allow auto --limits report --stream "
        "either, and for a "
        "Python file several value sets per shape.\n`karat check SOLUTION --task FILE` checks a solution to "
        "a "
        "task; see docs/tasks.md.");

    CLI::App* verify =
        kernel_command("verify", "Check goldens, the corpus and a short fuzz for every op", verify_command);
    verify->add_option("--suite", options_.suite, "One part of the default, or real model shapes")
        ->check(CLI::IsMember({"default", "goldens", "corpus", "fuzz", "models"}));
    add_generation(verify);
    add_dir(verify);
    store(verify, "--corpus", "DIR", "The folder of past failures", options_.corpus_dir);

    add_campaign(kernel_command("fuzz", "Check generated cases and shrink those that fail", fuzz_command));

    CLI::App* run = kernel_command("run", "Check one case line or a saved failure", run_command);
    add_arguments(run, "CASE", "Such as 'gemm m=130 n=64 k=257 dtype=bf16', or FILE.h5", true);
    add_inputs(run);
    add_stream(run);

    CLI::App* bench = kernel_command("bench", "Time verified kernels beside a peer", bench_command);
    add_arguments(bench, "CASE", "Case lines (default: each op's benchmark shapes)", false);
    add_where(bench);
    store(bench, "--peer", "B", "Backends or copy, separated by commas (default: the fastest present)",
          options_.peer);
    CLI::Option* suite =
        bench->add_option("--suite", options_.suite, "models: real models' layers at 1 to 4096 tokens")
            ->check(CLI::IsMember({"default", "models"}))
            ->excludes("CASE");
    option(bench, "--random", "N", "Draw N realistic shapes of each kind of layer",
           [this](const std::string& text) { options_.cases = parse_count("--random", text, 1, 1000); });
    bench->get_option("--random")->excludes(suite)->excludes("CASE");
    option(bench, "--seed", "N", "Chooses the shapes of --random (default 0)",
           [this](const std::string& text) { options_.seed = parse_count("--seed", text, 0, INT64_MAX); });
  }

  void declare_mutate() {
    CLI::App* app =
        command(app_, "mutate", "Count the faults in a kernel's PTX that fuzzing finds", mutate_command);
    add_kernel_choice(app);
    add_where(app);
    add_seed(app);
    add_stream(app);
    add_jobs(app);
    const auto add_count = [&](const char* name, const char* help, auto& target, int64_t most) {
      option(app, name, "N", help,
             [name, &target, most](const std::string& text) { target = parse_count(name, text, 1, most); });
    };
    add_count("--mutants", "Mutants per kernel (default 100)", options_.mutants, KARAT_PTX_MOST_MUTANTS);
    add_count("--cases", "The length of the run to measure (default 1000)", options_.cases, INT32_MAX);
    add_count("--long-cases",
              "The length of the run that tells which mutants are wrong (default: ten times that)",
              options_.long_cases, INT32_MAX);
    app->add_flag("--barriers", options_.drops_barriers, "Leave out each barrier, wait and fence instead");
  }

  void declare_file_commands() {
    CLI::App* reference = command(app_, "reference", "Write a case's unrounded results", reference_command);
    CLI::App* compare =
        command(app_, "compare", "Judge results that were computed elsewhere", compare_command);
    for (CLI::App* app : {reference, compare}) {
      add_arguments(app, "CASE", "Dims and dtypes left out come from the files", true);
      add_inputs(app);
      add_memory_limit(app);
    }
    store(reference, "--out", "FILE", ".h5, .npz or .safetensors", options_.out);
    option(compare, "--outputs", "FILE", "The results to judge, named like --inputs",
           append_to(options_.outputs));
    add_model(compare);
    compare->add_flag("--no-diagnosis", options_.no_diagnosis,
                      "Do not look for the cause of a failure, which takes many more references");
    add_reports(compare);

    CLI::App& golden = *app_.add_subcommand("golden", "Maintain the stored goldens")->require_subcommand(1);
    CLI::App* regen =
        command(golden, "regen", "Write the goldens that are missing or stale", golden_regen_command);
    CLI::App* check =
        command(golden, "check", "Fail on a stale, damaged or missing golden", golden_check_command);
    CLI::App* diff = command(golden, "diff", "Show what regen would change, or compare two files or folders",
                             golden_diff_command);
    CLI::App* add = command(golden, "add", "Add a case line or a saved failure", golden_add_command);
    for (CLI::App* app : {regen, check, diff, add}) {
      add_op(app);
      add_dir(app);
      add_memory_limit(app);
    }
    add_arguments(diff, "PATH", "Two golden files or folders", false);
    add_arguments(add, "CASE", "A case line or FILE.h5", true);
    add_inputs(add);
  }

  void declare_information() {
    CLI::App* list = command(app_, "list", "List ops, attributes and kernels", list_command);
    add_op(list);
    add_backend(list);
    add_model(
        command(app_, "tolerances", "Print the per-dtype table and the allowances", tolerances_command));
    add_backend(command(app_, "env", "Print versions and the device", env_command));
    CLI::App* report = command(app_, "report", "Merge JSON reports and render them", report_command);
    add_arguments(report, "FILE", "JSON reports, or the --out folders of fuzz runs", true);
    add_reports(report);
  }

  CLI::App app_{"karat tells you whether a GPU kernel is right, and where it is wrong.", "karat"};
  Options options_;
  Command chosen_ = nullptr;
};

int complain(const char* message, ExitStatus status) {
  std::fflush(stdout);
  std::fprintf(stderr, "karat: %s\n", message);
  return status;
}

}  // namespace
}  // namespace karat

int main(int argc, char** argv) {
  karat::reuse_freed_memory();
  std::signal(SIGXFSZ, SIG_IGN);  // the write then fails with a message
  try {
    karat::hand_over_if_task({argv + 1, argv + argc});
    return karat::CommandLine().run(argc, argv);
  } catch (const karat::NoGpuError& error) {
    return karat::complain(error.what(), karat::kNoGpu);
  } catch (const std::bad_alloc&) {
    return karat::complain(karat::kOutOfHostMemory, karat::kBadUsage);
  } catch (const std::exception& error) {
    return karat::complain(error.what(), karat::kBadUsage);
  }
}
