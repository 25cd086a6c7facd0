// The checker's handle on a worker process.
#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <deque>
#include <filesystem>
#include <mutex>
#include <optional>

#include "reference/check/verdict.h"
#include "reference/core/error.h"
#include "reference/core/text.h"
#include "tools/harness/protocol.h"

namespace karat {

/// The backend needs a GPU and there is none. The program exits with status 77.
class NoGpuError : public Error {
 public:
  using Error::Error;
};

struct WorkerSettings {
  std::string backend;  ///< for messages
  Names command;        ///< empty if the worker is the Python process that started this program
  /// Whether an error that a kernel reports leaves the worker fit for the next case.
  bool outlives_errors = false;
  int memory_file = -1;
  double timeout_seconds = 30;
};

/// Starts on first use, and again after a crash or a hang. Threads queue their requests, so that the worker
/// never waits for one to wake; it takes them in order, so a crash or hang belongs to the oldest that has no
/// answer.
class WorkerProcess {
 public:
  explicit WorkerProcess(WorkerSettings settings) : settings_(std::move(settings)) {}
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  ~WorkerProcess();

  /// Returns the fields that describe the backend (protocol.h). Throws Error, NoGpuError or
  /// MachineError. Only the first start of a run can be Interrupted.
  Names start(bool is_first = true);

  /// Has the request at `lane_offset` carried out. Returns a verdict if the process died or hung over it.
  /// Throws MachineError.
  std::optional<Verdict> execute(protocol::Request& request, int64_t lane_offset);
  /// Whether it has ended and cannot be started again.
  [[nodiscard]] bool is_lost() const { return is_lost_; }

 private:
  void spawn();
  /// Whether the worker has sent something or has ended, so that reading the socket does not wait.
  [[nodiscard]] bool has_news(int milliseconds) const;
  void send_request(int64_t lane_offset) const;
  /// For the request at the head of the queue.
  std::optional<Verdict> await_answer(const protocol::Request& request, std::unique_lock<std::mutex>& lock);
  [[nodiscard]] bool answers_in_time(const protocol::Request& request) const;
  /// Returns how the process ended.
  std::string stop(bool by_force);

  WorkerSettings settings_;
  std::mutex mutex_;
  std::deque<int64_t> queue_;  ///< lane offsets; all have been sent if the process is running
  std::condition_variable queue_moved_;
  pid_t pid_ = -1;
  int socket_ = -1;
  std::atomic<bool> is_lost_ = false;
};

}  // namespace karat
