// The checker's handle on a worker process.
#pragma once

#include <sys/types.h>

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
  std::filesystem::path library;
  int device = 0;
  int memory_file = -1;
  double timeout_seconds = 30;
};

/// Starts on first use, and again after a crash or a hang. Threads take turns.
class WorkerProcess {
 public:
  explicit WorkerProcess(WorkerSettings settings) : settings_(std::move(settings)) {}
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  ~WorkerProcess();

  /// Returns the fields that describe the backend (protocol.h). Throws Error or NoGpuError.
  Names start();

  /// Has the request at `lane_offset` carried out. Returns a verdict if the process died or hung over it.
  std::optional<Verdict> execute(protocol::Request& request, int64_t lane_offset);

 private:
  void spawn();
  [[nodiscard]] bool answers_in_time(const protocol::Request& request) const;
  /// Returns how the process ended.
  std::string stop(bool by_force);

  WorkerSettings settings_;
  std::mutex mutex_;
  pid_t pid_ = -1;
  int socket_ = -1;
};

}  // namespace karat
