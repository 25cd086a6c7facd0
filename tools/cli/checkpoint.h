// The report that a fuzz run keeps in its --out folder.
#pragma once

#include "tools/cli/options.h"
#include "tools/runner/runner.h"

namespace karat {

/// It holds a lock on its shard of the folder while it lives.
class Checkpoint {
 public:
  /// Throws an Error if another run has the shard.
  explicit Checkpoint(const Options& options);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  ~Checkpoint();

  /// Has `source` keep the file up to date, and with --resume starts it from what the file holds. Throws an
  /// Error if that is of other options or other kernels.
  void keep(Runner& runner, TaskSource& source);
  /// Writes the file for the last time. If that fails, the report has the error.
  void finish(Report& report);

 private:
  void resume(Report& report, TaskSource& source) const;
  /// Returns the error, if there is one.
  std::string write(const Report& report) const;

  const Options& options_;
  std::filesystem::path file_;
  int lock_;
};

}  // namespace karat
