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
      results = {check_staged(*staged_, task.problem, *kernel, runner.settings().check)};
      has_failed_ = results[0].verdict.failed();
      if (results[0].verdict.passed()) kernel_ = kernel;
      if (kernel_ != nullptr || has_failed_) break;
    }
    runner.record(task, std::move(results));
  }

  [[nodiscard]] const KernelInfo* kernel() const { return kernel_; }
  [[nodiscard]] bool has_failed() const { return has_failed_; }
  std::vector<double> time_kernel() { return staged_->time_kernel(*kernel_); }
  std::vector<double> time_copy() { return staged_->time_copy(); }

 private:
  std::optional<StagedCase> staged_;
  const KernelInfo* kernel_ = nullptr;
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

std::optional<BenchRow> bench_case(const Case& c, Runner& ours, Runner* peer) {
  Task task = {.problem = ours.make_problem(c)};
  Side mine(ours, task);
  if (mine.kernel() == nullptr) return std::nullopt;
  std::optional<Side> theirs;
  if (peer != nullptr && !peer->kernels_of(*c.op).empty()) theirs.emplace(*peer, task);
  if (theirs && theirs->has_failed()) return std::nullopt;
  const bool has_peer = theirs && theirs->kernel() != nullptr;

  std::vector<double> times;
  std::vector<double> peer_times;
  for (int round = 0; round < kRounds; ++round) {
    if (round % 2 == 0) append(times, mine.time_kernel());
    append(peer_times, has_peer ? theirs->time_kernel() : mine.time_copy());
    if (round % 2 == 1) append(times, mine.time_kernel());
  }
  return BenchRow{.case_line = c.line(),
                  .kernel = mine.kernel()->name,
                  .us = median(times),
                  .peer = has_peer ? peer->backend().name() + "/" + theirs->kernel()->name : "copy",
                  .peer_us = median(peer_times),
                  .bytes = c.bytes(),
                  .flops = c.flops()};
}

}  // namespace karat
