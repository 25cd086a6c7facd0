// What the commands that run kernels share: opening a backend, and finishing with a summary and report files.
#pragma once

#include "tools/cli/options.h"
#include "tools/runner/suites.h"

namespace karat {

inline constexpr const char* kInterruptedNote = "the run was interrupted";

/// `lanes` is how many cases will be in flight; 0 for --jobs.
BackendOptions backend_options(const Options& options, int lanes = 0);
/// Throws Error for a bad --where.
RunSettings run_settings(const Options& options);
/// Once the backend is known: the options that a replay command has to repeat.
RunSettings with_replay_options(RunSettings settings, const Options& options, const Backend& backend);

/// Those of `ops` that the runner has a kernel for. From then on the report accounts for each of their
/// kernels, and for each op and kernel that the command line names. Throws Error if there is none.
Ops enlist_ops(Runner& runner, const Options& options, const Ops& ops);
/// The run cannot pass unless a kernel of one of `ops` is checked.
void require_one_of(Runner& runner, const std::string& request, const Ops& ops);

/// Prints the summary, writes the reports, and gives the exit status. Throws Error if nothing failed but not
/// everything was checked.
ExitStatus finish(const Options& options, Report& report);

}  // namespace karat
