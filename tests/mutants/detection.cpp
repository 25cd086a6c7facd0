// Measures the checker on the mutants and prints the table of docs/detection.md.
//
//   karat-detection emulator|cuda [OP_GLOB [SEEDS [TWIN_CASES]]]
//
// Exits with 1 if a twin fails or a mutant is missed.
#include <cstdio>

#include "fuzz/schedule.h"
#include "reference/check/compare.h"
#include "reference/ops/catalogue.h"
#include "tests/mutants/conventional.h"
#include "tools/harness/paths.h"
#include "tools/runner/suites.h"

namespace karat {
namespace {

/// As many as `karat fuzz` runs by default.
constexpr int64_t kCases = 1000;

/// Races and misuse of shared memory, which the emulator is sure to show and a GPU is not.
const Names kUncertainOnGpu = {"F01", "F06", "F07", "F08", "F09", "F30", "F31"};

struct Settings {
  std::string backend;
  std::string op_glob = "*";
  int64_t seeds = 1;
  /// A twin runs this many cases, and each one that catches a mutant of it.
  int64_t twin_cases = 16;
};

/// allclose at 1e-2, and the defaults of torch.testing.assert_close.
std::array<Tolerances, 2> conventional_tolerances() {
  std::array<Tolerances, 2> both;
  for (const char* dtype : {"f32", "f16", "bf16", "e4m3"})
    both[0].override_row(fmt::format("{}:atol=1e-2,rtol=1e-2", dtype));
  for (const char* row : {"f32:atol=1e-5,rtol=1.3e-6", "f16:atol=1e-5,rtol=1e-3",
                          "bf16:atol=1e-5,rtol=1.6e-2", "e4m3:atol=0,rtol=0"})
    both[1].override_row(row);
  return both;
}

struct Row {
  const KernelInfo* kernel;
  /// Per seed, the cases up to and including the first failure; 0 if there was none.
  std::vector<int64_t> cases_needed;
  std::string verdict;
  std::array<bool, 2> fails_conventionally{};
};

/// The mutants of one op, and their twin.
class Family {
 public:
  Family(Backend& backend, const Op& op) : backend_(backend), op_(op) {
    for (const KernelInfo& kernel : backend.kernels()) {
      if (kernel.op == &op) (kernel.name == "twin" ? twin_ : mutants_.emplace_back()) = {.kernel = &kernel};
    }
  }

  [[nodiscard]] const Row& twin() const { return twin_; }
  [[nodiscard]] const std::vector<Row>& mutants() const { return mutants_; }
  [[nodiscard]] bool twin_has_failed() const { return twin_has_failed_; }

  /// The mutants share their twin's domain, so `karat fuzz` gives them all the same cases.
  void fuzz(uint64_t seed, int64_t twin_cases) {
    Runner runner(backend_, {.kernels = {"twin"}});
    const TaskSource source = fuzz_tasks(runner, {&op_}, {.seed = seed, .cases = kCases});
    std::vector<Row*> left;
    for (Row& row : mutants_) {
      row.cases_needed.push_back(0);
      left.push_back(&row);
    }
    for (int64_t i = 0; i < source.count && (i < twin_cases || !left.empty()); ++i) {
      // The twins are written to be short, and one warp of theirs takes minutes over a large case.
      const Schedule::Kind kind = schedule_of(op_, i, backend_.is_gpu()).kind;
      if (kind == Schedule::Kind::model_sized || kind == Schedule::Kind::fills_gpu) continue;
      Task task = source.make(i);
      const size_t caught = std::erase_if(left, [&](Row* row) { return catches(task.problem, *row, i); });
      if (i >= twin_cases && caught == 0) continue;
      const Verdict verdict = check(task.problem, twin_);
      if (verdict.passed()) continue;
      twin_has_failed_ = true;
      fmt::print(stderr, "the twin fails '{}': {}\n", task.problem.c().line(), verdict.message);
    }
  }

  /// No guard counts, and outputs start as finite numbers, as recycled memory mostly does. A crash counts.
  void test_conventionally() {
    const std::array<Tolerances, 2> tolerances = conventional_tolerances();
    for (const std::string& line : conventional_cases(op_.name)) {
      Problem problem(parse_case(op_, line), {});
      StagedCase staged(backend_, problem.c(), problem.inputs(), protocol::kRuns, 256);
      const auto test = [&](Row& row) {
        const Execution execution = staged.execute(*row.kernel, false);
        for (size_t t = 0; t < tolerances.size(); ++t) {
          bool& fails = row.fails_conventionally[t];
          fails = fails || (execution.verdict && execution.verdict->failed());
          if (execution.verdict) continue;
          for (const auto& [name, actual] : execution.outputs.back())
            fails = fails ||
                    compare(problem.expected({}).at(name), actual, tolerances[t][actual.dtype()]).wrong > 0;
        }
      };
      test(twin_);
      std::for_each(mutants_.begin(), mutants_.end(), test);
    }
  }

 private:
  /// Under --strict, which changes nothing here except that declining a case fails.
  Verdict check(Problem& problem, const Row& row) {
    return check_problem(backend_, problem, {row.kernel}, {.strict = true}).front().verdict;
  }

  bool catches(Problem& problem, Row& row, int64_t index) {
    const Verdict verdict = check(problem, row);
    if (!verdict.failed()) return false;
    row.cases_needed.back() = index + 1;
    if (row.verdict.empty()) row.verdict = name_of(verdict.kind);
    return true;
  }

  Backend& backend_;
  const Op& op_;
  Row twin_;
  std::vector<Row> mutants_;
  bool twin_has_failed_ = false;
};

std::string format_row(const Row& row, const Row& twin) {
  Names needed;
  for (const int64_t cases : row.cases_needed) needed.push_back(cases > 0 ? std::to_string(cases) : "missed");
  const auto conventional = [&](size_t t) {
    return twin.fails_conventionally[t] ? "twin fails" : row.fails_conventionally[t] ? "caught" : "missed";
  };
  return fmt::format("| `{}` | `{}` | {} | {} | {} | {} |", row.kernel->name, row.kernel->op->name,
                     join(needed), row.verdict, conventional(0), conventional(1));
}

int measure(const Settings& settings) {
  Backend backend({.name = install_root() / "lib" / ("libmutants_" + settings.backend + ".so"),
                   .timeout_seconds = settings.backend == "cuda" ? 1.5 : 3});
  fmt::print(
      "| Mutant | Op | Cases needed | Verdict | allclose at 1e-2 | PyTorch's defaults |\n"
      "|---|---|---|---|---|---|\n");
  bool is_sound = true;
  for (const Op* op : select_ops(split(settings.op_glob, ","))) {
    Family family(backend, *op);
    if (family.mutants().empty()) continue;
    for (int64_t seed = 0; seed < settings.seeds; ++seed) family.fuzz(seed, settings.twin_cases);
    family.test_conventionally();
    is_sound = is_sound && !family.twin_has_failed();
    for (const Row& row : family.mutants()) {
      fmt::print("{}\n", format_row(row, family.twin()));
      const bool may_be_missed =
          settings.backend == "cuda" && contains(kUncertainOnGpu, row.kernel->name.substr(0, 3));
      is_sound =
          is_sound && (may_be_missed || std::count(row.cases_needed.begin(), row.cases_needed.end(), 0) == 0);
    }
    std::fflush(stdout);
  }
  return is_sound ? 0 : 1;
}

Settings parse_settings(const Names& words) {
  if (words.empty() || words.size() > 4 || !contains({"emulator", "cuda"}, words[0]))
    fail("usage: karat-detection emulator|cuda [OP_GLOB [SEEDS [TWIN_CASES]]]");
  const auto count = [&](size_t place, const char* name) {
    const int64_t number = parse_integer(words[place]).value_or(0);
    if (number < 1) fail("{} must be a whole number of at least 1, got '{}'", name, words[place]);
    return number;
  };
  Settings settings = {.backend = words[0]};
  if (words.size() > 1) settings.op_glob = words[1];
  if (words.size() > 2) settings.seeds = count(2, "SEEDS");
  if (words.size() > 3) settings.twin_cases = count(3, "TWIN_CASES");
  return settings;
}

}  // namespace
}  // namespace karat

int main(int argc, char** argv) {
  try {
    return karat::measure(karat::parse_settings({argv + 1, argv + argc}));
  } catch (const karat::NoGpuError& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 77;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 2;
  }
}
