// karat report: merges the reports of shards and of separate runs.
#include <fnmatch.h>

#include <set>

#include "tools/cli/commands.h"
#include "tools/cli/report_files.h"
#include "tools/cli/session.h"

namespace karat {
namespace {

namespace fs = std::filesystem;

/// The reports that one fuzz run has kept in `folder`. Throws an Error if several runs have.
std::vector<Report> read_folder(const fs::path& folder, const Options& options) {
  std::map<fs::path, Report> found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (fnmatch("report-*-of-*.json", entry.path().filename().c_str(), 0) == 0)
      found[entry.path()] = read_report(entry.path());
  }
  if (const fs::path whole = folder / "report.json"; found.empty() || exists(whole)) {
    if (Report report = read_report(whole); found.empty() || !report.is_merged)
      found[whole] = std::move(report);
  }
  std::vector<Report> reports;
  for (auto& [file, report] : found) {
    check_not_an_input("--json", options.json, {.arguments = {file}});
    if (!reports.empty() &&
        (report.campaign != reports[0].campaign || report.shard_count != reports[0].shard_count)) {
      fail(
          "{} mixes runs: {} and {} differ in their options or in the number of shards. Remove the stale "
          "reports, or name the files to merge",
          folder.string(), found.begin()->first.filename().string(), file.filename().string());
    }
    reports.push_back(std::move(report));
  }
  return reports;
}

/// In `karat report --json *.json`, the first run's report would make way for the merge of the others.
void check_keeps_runs(const Options& options) {
  if (!is_regular_file(options.json) || fs::is_directory(options.arguments.front())) return;
  try {
    if (read_report(options.json).is_merged) return;
  } catch (const Error&) {
    return;
  }
  fail("--json {} would overwrite the report of a run; give --json a file of its own", options.json.string());
}

/// Names the shards that the reports' campaigns have and that are missing or unfinished. Throws Error for one
/// given twice.
void check_shards(const std::vector<Report>& reports, Report& merged) {
  std::map<std::pair<std::string, int64_t>, std::map<int64_t, bool>> campaigns;
  std::map<std::string, std::set<std::string>> fingerprints;
  for (const Report& report : reports) {
    if (report.campaign.empty()) continue;
    if (!campaigns[{report.campaign, report.shard_count}].emplace(report.shard_index, report.complete).second)
      fail("shard {}/{} of one fuzz run is given twice", report.shard_index, report.shard_count);
    if (!report.fingerprint.empty()) fingerprints[report.campaign].insert(report.fingerprint);
    // No error, since two builds of the same source need not be the same bytes.
    if (fingerprints[report.campaign].size() > 1)
      merged.add_note("the shards ran different builds of the backend");
  }
  for (const auto& [campaign, is_complete] : campaigns) {
    const std::string which = campaigns.size() > 1 ? " of the run with " + campaign.first : "";
    Names missing;
    Names unfinished;
    for (int64_t index = 0; index < campaign.second && missing.size() < 100; ++index) {
      const auto found = is_complete.find(index);
      if (found != is_complete.end() && found->second) continue;
      (found == is_complete.end() ? missing : unfinished)
          .push_back(fmt::format("{}/{}", index, campaign.second));
    }
    if (!missing.empty()) merged.add_note("missing shards: " + join(missing) + which);
    if (!unfinished.empty()) merged.add_note("unfinished shards: " + join(unfinished) + which);
    merged.complete = merged.complete && missing.empty();
  }
}

}  // namespace

ExitStatus report_command(const Options& options) {
  check_keeps_runs(options);
  std::vector<Report> reports;
  for (const std::string& argument : options.arguments) {
    for (Report& report :
         fs::is_directory(argument) ? read_folder(argument, options) : std::vector{read_report(argument)})
      reports.push_back(std::move(report));
  }
  Report merged = {.is_merged = true};
  for (const Report& report : reports) merged.merge(report);
  check_shards(reports, merged);
  for (const Failure& failure : merged.failures) {
    if (!failure.is_duplicate()) print_result(format_failure(failure));
  }
  return finish(options, merged);
}

}  // namespace karat
