// What the commands that run kernels share: opening a backend, and finishing with a summary and report files.
#pragma once

#include "tools/cli/options.h"
#include "tools/runner/runner.h"

namespace karat {

inline constexpr const char* kInterruptedNote = "the run was interrupted";

/// `lanes` is how many cases will be in flight; 0 for --jobs.
BackendOptions backend_options(const Options& options, int lanes = 0);
/// Throws Error for a bad --where.
RunSettings run_settings(const Options& options);
/// Once the backend is known: the options that a replay command has to repeat.
RunSettings with_replay_options(RunSettings settings, const Options& options, const Backend& backend);

/// Writes the files that --json, --junit and --html name.
void write_reports(const Options& options, const Report& report);
/// Prints the summary, writes the reports, and gives the exit status. Throws Error if nothing ran, or not
/// everything.
ExitStatus finish(const Options& options, Report& report);

}  // namespace karat
