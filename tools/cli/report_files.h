// The files that --json, --junit and --html name, and the exit status that goes with a report.
#pragma once

#include "tools/cli/options.h"
#include "tools/report/report.h"

namespace karat {

/// Throws an Error if `file`, which `option` names, is one that the command reads.
void check_not_an_input(const char* option, const std::filesystem::path& file, const Options& options);
/// Says at once, not after a long run, that a report could not be written or would destroy something.
void check_report_files(const Options& options);

/// Writes each report that can be written. Returns kAllPassed only if all that was asked for was checked and
/// written, and throws an Error if it was not and nothing failed.
ExitStatus conclude(const Options& options, const Report& report);

}  // namespace karat
