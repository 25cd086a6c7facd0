#include "tools/runner/bench.h"

#include "tools/runner/runner.h"

namespace karat {
namespace {

/// A hot card slows whichever side comes second, so the sides alternate.
constexpr int kRounds = 4;

/// One side of a benchmark: the case, left on the device by the run that checked it.
class Side {
 public:
  Side(Runner& runner, Task& task) {
    const Case& c = task.problem.c();
    const auto kernels = runner.kernels_of(*c.op);
    staged_.emplace(runner.backend(), c, task.problem.inputs(), 1,
                    std::max<int64_t>(base_alignment(c, kernels), 256));
    std::vector<KernelResult> results;
    for (const KernelInfo* kernel : kernels) {
      if (!kernel->domain.admits(c)) continue;
      const Verdict& verdict =
          results.emplace_back(check_staged(*staged_, task.problem, *kernel, runner.settings().check))
              .verdict;
      has_failed_ = verdict.failed();
      if (verdict.passed()) kernels_.push_back(kernel);
      if (has_failed_ || (verdict.passed() && runner.settings().kernels.empty())) break;
    }
    runner.record(task, std::move(results));
  }

  [[nodiscard]] const std::vector<const KernelInfo*>& kernels() const { return kernels_; }
  [[nodiscard]] bool has_failed() const { return has_failed_; }
  std::vector<double> time(const KernelInfo& kernel) { return staged_->time_kernel(kernel); }
  std::vector<double> time_copy() { return staged_->time_copy(); }

 private:
  std::optional<StagedCase> staged_;
  std::vector<const KernelInfo*> kernels_;
  bool has_failed_ = false;
};

double median(std::vector<double> times) {
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

void append(std::vector<double>& times, const std::vector<double>& more) {
  times.insert(times.end(), more.begin(), more.end());
}

}  // namespace

std::vector<BenchRow> bench_case(const Case& c, Runner& ours, Runner* peer, const Case* peer_case) {
  Task task = {.problem = ours.make_problem(c)};
  Side mine(ours, task);
  if (mine.kernels().empty() || mine.has_failed()) return {};
  std::optional<Task> other_task;
  std::optional<Side> theirs;
  if (peer != nullptr && !peer->kernels_of(*(peer_case != nullptr ? *peer_case : c).op).empty()) {
    if (peer_case != nullptr) other_task.emplace(Task{.problem = peer->make_problem(*peer_case)});
    theirs.emplace(*peer, other_task ? *other_task : task);
  }
  if (theirs && theirs->has_failed()) return {};
  const KernelInfo* rival = theirs && !theirs->kernels().empty() ? theirs->kernels().front() : nullptr;

  std::vector<BenchRow> rows;
  for (const KernelInfo* kernel : mine.kernels()) {
    std::vector<double> times;
    std::vector<double> peer_times;
    for (int round = 0; round < kRounds; ++round) {
      if (round % 2 == 0) append(times, mine.time(*kernel));
      append(peer_times, rival != nullptr ? theirs->time(*rival) : mine.time_copy());
      if (round % 2 == 1) append(times, mine.time(*kernel));
    }
    rows.push_back({.case_line = c.line(),
                    .kernel = kernel->name,
                    .us = median(times),
                    .peer = rival != nullptr ? peer->backend().name() + "/" + rival->name : "copy",
                    .peer_case_line = rival != nullptr && peer_case != nullptr ? peer_case->line() : "",
                    .peer_us = median(peer_times),
                    .bytes = c.bytes(),
                    .flops = c.flops()});
  }
  return rows;
}

}  // namespace karat
