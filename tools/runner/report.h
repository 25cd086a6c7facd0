// What a run found. The terminal summary, JSON, JUnit and HTML are all views of it.
#pragma once

#include <filesystem>
#include <map>

#include "reference/check/verdict.h"
#include "reference/core/text.h"

namespace karat {

inline constexpr int kReportFormatVersion = 1;

struct Tally {
  int64_t passed = 0;
  int64_t failed = 0;
  int64_t unsupported = 0;
  /// Of the passed: an all-zero output would have passed too; the reference was sampled.
  int64_t weak = 0;
  int64_t sampled = 0;
  /// The largest shares of the bound and of the noise limit that a pass used.
  double bound_use = 0;
  double noise_use = 0;

  void add(const Verdict& verdict);
  Tally& operator+=(const Tally& other);
};

/// A case fails if any kernel fails it, and passes if at least one kernel ran and none failed.
struct OpTally : Tally {
  std::map<std::string, Tally> kernels;
};

struct Failure {
  std::string op;
  std::string case_line;
  std::string kernel;
  std::string kind;
  std::string message;
  std::string shrunk_from;  ///< the case as it was found, if it was shrunk
  int shrink_runs = 0;
  std::string replay;  ///< a shell command
  std::string saved_as;
};

struct Report {
  std::string backend;
  std::string device;
  std::string versions;
  Names allowances;
  Names tolerance_overrides;
  /// What the reader should know: what did not run, and what was not tried.
  Names notes;

  /// Of a fuzz run: what decides its cases, which shard it is, and how many of its cases are done.
  std::string campaign;
  int64_t shard_index = 0;
  int64_t shard_count = 1;
  int64_t cases_done = 0;
  double seconds = 0;

  std::map<std::string, OpTally> ops;
  std::vector<Failure> failures;

  [[nodiscard]] Tally summary() const;
  void add_note(const std::string& note);
  /// Adds the counts and failures of another run.
  void merge(const Report& other);
};

/// For the terminal.
std::string format_failure(const Failure& failure);
std::string format_summary(const Report& report);

std::string to_json(const Report& report);
std::string to_junit(const Report& report);
std::string to_html(const Report& report);
/// Throws an Error that names the file and the cause.
Report read_report(const std::filesystem::path& file);

}  // namespace karat
