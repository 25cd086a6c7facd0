#include "tools/cli/report_files.h"

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <set>

#include "golden/files/atomic_file.h"
#include "tools/harness/signals.h"
#include "tools/runner/progress.h"

namespace karat {
namespace {

namespace fs = std::filesystem;

struct Form {
  const char* option;
  fs::path Options::* file;
  std::string (*render)(const Report&);
};

constexpr std::array<Form, 3> kForms = {{{"--json", &Options::json, to_json},
                                         {"--junit", &Options::junit, to_junit},
                                         {"--html", &Options::html, to_html}}};

void check_writable(const fs::path& file, const fs::path& out) {
  const fs::path folder = absolute(file).parent_path();
  const bool will_be_made =
      !out.empty() && weakly_canonical(folder / "") == weakly_canonical(absolute(out) / "");
  if (is_directory(file)) fail("cannot write {}: it is a folder", file.string());
  if (!will_be_made && access(is_other(file) ? file.c_str() : folder.c_str(), W_OK) != 0)
    fail("cannot write {}: {}", file.string(), std::strerror(errno));
}

/// After an option that lacks its own file, the shell's `*.json` or `*.npz` supplies one.
void check_replaceable(const Form& form, const fs::path& file) {
  if (!is_regular_file(file)) return;
  std::string start(512, '\0');
  start.resize(std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start)).gcount());
  const bool is_binary = start.find('\0') != std::string::npos;
  const bool is_json_report = start.starts_with('{') && start.find("\"format_version\"") != std::string::npos;
  if (is_binary || (is_json_report && form.file != &Options::json)) {
    fail("{} {} would overwrite {}; give {} a file of its own", form.option, file.string(),
         is_binary ? "a file that is no report" : "a JSON report", form.option);
  }
}

/// Why the run did not do all that was asked, or nothing.
std::string describe_shortfall(const Report& report) {
  const Tally total = report.summary();
  if (!report.error.empty()) return report.error;
  if (was_interrupted()) return "interrupted before every case had run";
  if (report.has_failed()) return "";
  if (!report.complete) return "not every case has run; the notes say why";
  if (total.ran() == 0)
    return total.unsupported > 0 ? "nothing ran: no kernel supports any of the cases"
                                 : "nothing ran: no case fits the selection";
  const Names unchecked = report.unchecked();
  return unchecked.empty() ? "" : "not checked: " + join(unchecked, "; ");
}

}  // namespace

void check_not_an_input(const char* option, const fs::path& file, const Options& options) {
  for (const Names& sources : {options.arguments, options.inputs, options.outputs, options.known_failures,
                               options.own_ops, Names{options.backend, options.peer}}) {
    for (const std::string& source : sources) {
      const std::string location = source.substr(source.find('=') + 1);
      for (const std::string& path : {source, location, location.substr(0, location.rfind(':'))}) {
        std::error_code ignored;
        if (fs::equivalent(file, path, ignored))
          fail("{} {} would overwrite a file that the command reads", option, file.string());
      }
    }
  }
}

void check_report_files(const Options& options) {
  std::set<fs::path> taken;
  for (const Form& form : kForms) {
    const fs::path& file = options.*form.file;
    if (file.empty()) continue;
    check_writable(file, options.out);
    if (is_other(file) || file == "/dev/stdout" || file == "/dev/stderr") continue;
    check_not_an_input(form.option, file, options);
    check_replaceable(form, file);
    if (!taken.insert(weakly_canonical(absolute(file))).second)
      fail("{} {} would overwrite another of this command's reports", form.option, file.string());
  }
}

ExitStatus conclude(const Options& options, const Report& report) {
  Names problems;
  if (std::string shortfall = describe_shortfall(report); !shortfall.empty())
    problems.push_back(std::move(shortfall));
  for (const Form& form : kForms) {
    try {
      if (!(options.*form.file).empty()) write_atomically(options.*form.file, form.render(report));
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
  }
  if (!problems.empty() && !report.has_failed()) throw Error(join(problems, "\nkarat: "));
  for (const std::string& problem : problems) print_message("karat: " + problem + "\n");
  return report.has_failed() ? kCheckFailed : kAllPassed;
}

}  // namespace karat
